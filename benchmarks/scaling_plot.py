"""How a training step's time and memory grow with the graph."""

from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure

AXES = {"seconds": "Seconds per training step", "GB": "Growth of the peak memory, GB"}


def scaling_plot(steps: pd.DataFrame) -> Figure:
    """A line per model. The legend follows the order of the lines in the first panel."""
    figure = Figure((11, 5.5), dpi=120, layout="constrained")
    nodes, colours = np.sort(steps.nodes.unique()), colormaps["tab10"].colors
    styles = [{"color": colour, "marker": marker} for marker in "os^" for colour in colours]
    models = steps.sort_values(["nodes", "seconds"], ascending=[True, False]).groupby("model", sort=False)
    for axes, (column, label) in zip(figure.subplots(1, 2), AXES.items(), strict=True):
        for (model, rows), style in zip(models, cycle(styles)):
            axes.loglog(rows.nodes, rows[column], label=model, linewidth=1, markersize=4, **style)
        axes.loglog(nodes, steps[column].min() / 2 * nodes / nodes[0], "k--", label="linear growth")
        axes.set(xlabel="Nodes", ylabel=label)
        axes.xaxis.set_major_formatter("{x:,.0f}")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize="small")
    return figure
