"""Plots on the network: at the nodes' coordinates if they are known, and otherwise laid out by the graph."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from pyg_st_ext.data import GraphSeries
from pyg_st_ext.data.ids import positions
from pyg_st_ext.data.series import check_series
from pyg_st_ext.plots.canvas import axes_or_new, literal
from pyg_st_ext.plots.layout import layout
from pyg_st_ext.training.forecaster import Forecaster

MAX_LINES = 50_000
NODES_NAMED = 3


def error_by_node(
    forecaster: Forecaster,
    data: GraphSeries,
    metric: str = "mae",
    places: np.ndarray | None = None,
    axes: Axes | None = None,
) -> Figure:
    """Each node coloured by its error, with the worst three named. `places` is `[N, 2]`, in the order of `data`."""
    check_series(data)
    errors, (figure, axes) = forecaster.evaluate(data, by_node=True)[metric], axes_or_new(axes, (6, 5))
    points = _draw_network(forecaster, data, places, axes)[_places_in(data, errors.index)]
    order = errors.fillna(-1).to_numpy().argsort()
    (x, y), colours = points[order].T, colormaps["viridis"].with_extremes(bad="0.8")
    dots = axes.scatter(x, y, _dot_size(points), errors.to_numpy()[order], cmap=colours, plotnonfinite=True, zorder=2)
    worst = errors.nlargest(NODES_NAMED).index
    (x, y), names = points[errors.index.get_indexer(worst)].T, ", ".join(map(literal, worst))
    axes.scatter(x, y, 3 * _dot_size(points) + 30, "none", edgecolors="C3", zorder=3)
    figure.colorbar(dots, ax=axes, label=metric.upper())
    axes.set_title(f"Error by node; the largest, ringed, at {names}", fontsize="medium", wrap=True)
    return figure


def edge_attention(
    forecaster: Forecaster, data: GraphSeries, places: np.ndarray | None = None, axes: Axes | None = None
) -> Figure:
    """For each node, an arrow from the other node that it attends to most, coloured by that attention."""
    table, (figure, axes) = forecaster.edge_attention(data), axes_or_new(axes, (6, 5))
    points = _draw_network(forecaster, data, places, axes)
    table = table[table["source"] != table["target"]].sort_values("attention").drop_duplicates("target", keep="last")
    start, end = (points[_places_in(data, table[side])] for side in ("source", "target"))
    axes.scatter(points[:, 0], points[:, 1], _dot_size(points) / 5, "0.45", zorder=2)
    if len(table):
        style: Any = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.004, "cmap": "viridis", "zorder": 3}
        arrows = axes.quiver(*start.T, *(end - start).T, table["attention"].to_numpy(), **style)
        figure.colorbar(arrows, ax=axes, label="mean attention")
    axes.set_title("The neighbour that each node attends to most", fontsize="medium")
    return figure


def _draw_network(forecaster: Forecaster, data: GraphSeries, places: np.ndarray | None, axes: Axes) -> np.ndarray:
    """Draws the edges, and returns the places of the nodes of `data`."""
    graph, degrees, facts = data.graphs[-1] if data.graphs else data.graph, data.coordinates, forecaster.facts
    edges = np.empty((2, 0), dtype=int) if graph is None else graph.edge_index.numpy(force=True)
    # Data without a graph has the nodes of the training data, perhaps in another order.
    own = _places_in(data, facts.node_ids) if facts.node_ids and data.node_ids else np.arange(facts.num_nodes)
    if len(own) == data.num_nodes and (own >= 0).all():
        if graph is None and forecaster.model.graph is not None:
            edges = own[forecaster.model.graph.edge_index.numpy(force=True)]
        if degrees is None and facts.coordinates is not None:
            degrees = facts.coordinates[own.argsort()]
    if places is not None:
        points = np.asarray(places, dtype=float)
        if points.shape != (data.num_nodes, 2):
            raise ValueError(f"Expected places of shape [{data.num_nodes}, 2], got {list(points.shape)}.")
    elif degrees is not None:
        points = degrees[:, ::-1] * (np.cos(np.radians(degrees[:, 0].mean())), 1)
    else:
        points = layout(edges, data.num_nodes)
    lines = points[edges[:, :: edges.shape[1] // MAX_LINES + 1].T]
    axes.add_collection(LineCollection(list(lines), colors="0.85", linewidths=0.5, zorder=1))
    axes.set_aspect("equal", "datalim")
    axes.set_axis_off()
    return points


def _places_in(data: GraphSeries, nodes: Iterable[Any]) -> np.ndarray:
    return positions(nodes, data.node_ids or range(data.num_nodes))


def _dot_size(points: np.ndarray) -> float:
    return float(np.clip(6000 / len(points), 2, 80))
