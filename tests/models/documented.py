"""The manual's examples of new models. Once registered, they go through every test that the others do."""

from tests.pages import ROOT, code_blocks

for language, code in code_blocks(ROOT / "docs" / "architecture.md"):
    if language == "python":
        exec(code)
