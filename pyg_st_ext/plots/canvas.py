"""What the plots share."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from pyg_st_ext._validation import check_choice
from pyg_st_ext.data.files import PathLike, check_writable, write_atomically


def axes_or_new(axes: Axes | None, size: tuple[float, float] = (7, 4)) -> tuple[Figure, Axes]:
    axes = Figure(figsize=size, layout="constrained").subplots() if axes is None else axes
    figure = axes.get_figure(root=True)
    assert figure is not None
    return figure, axes


def literal(name: Any) -> str:
    """Between two dollar signs, matplotlib would read a user's text as a formula."""
    return str(name).replace("$", r"\$")


def check_plot_file(path: PathLike) -> str:
    """Its format."""
    check_choice("the plot's format", Path(path).suffix[1:].lower(), FigureCanvasBase.get_supported_filetypes())
    return check_writable(path).suffix[1:].lower()


def save(figure: Figure, path: PathLike) -> None:
    with write_atomically(path) as partial:
        figure.savefig(partial, format=check_plot_file(path), dpi=120)
