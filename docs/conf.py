"""Sphinx's settings. `make docs` builds the manual."""

import re

project = "pyg_st_ext"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_title, html_show_copyright = "furo", project, False
myst_heading_anchors = 3
default_role = "literal"
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_custom_sections = ["Shapes"]
napoleon_use_ivar = True


def mark_up(app, kind, name, subject, options, lines):
    """Docstrings set an equation off by indenting it, and name other classes without their package."""
    text = re.sub(r"(?<=[^:\n])\n\n(?=    \S)", "\n\n.. code-block:: text\n\n", "\n".join(lines))
    lines[:] = re.sub(r"(:class:|:func:)`(?!pyg_st_ext)", r"\1`.", text).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", mark_up, priority=400)
