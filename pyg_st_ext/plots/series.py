"""Plots over time and over the horizon."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from pyg_st_ext.data import GraphSeries
from pyg_st_ext.data.ids import listed, positions
from pyg_st_ext.data.series import check_series
from pyg_st_ext.plots.canvas import axes_or_new, literal
from pyg_st_ext.training.forecaster import Forecaster

STEPS_SHOWN = 288
NODES_SHOWN = 4


def forecast(
    forecaster: Forecaster, data: GraphSeries, node: Any = None, channel: int = 0, axes: Axes | None = None
) -> Figure:
    """A node's last 288 readings, and the forecasts that follow each other over them; by default the liveliest's."""
    check_series(data)
    horizon, (figure, axes) = forecaster.horizon, axes_or_new(axes)
    count = len(data.windows(forecaster.model.input_offsets, horizon)) + horizon - 1
    first = len(data) - max(1, min(count, STEPS_SHOWN) // horizon) * horizon
    place = _liveliest(data[first:], channel)[0] if node is None else _place(data, node)
    runs = [forecaster.predict(data.until(stop)).values[:, place, channel] for stop in range(first, len(data), horizon)]
    steps = _steps(data, axes)[first:]
    axes.plot(steps, data.values[first:, place, channel], color="0.4", linewidth=1, label="reading")
    axes.plot(
        steps, np.concatenate(runs), label=f"forecast, renewed every {horizon} steps" if horizon > 1 else "forecast"
    )
    axes.set(title=f"Node {_name(data, place)}", ylabel=_channel(data, channel))
    _legend_above(axes)
    return figure


def next_steps(history: GraphSeries, predicted: GraphSeries, channel: int = 0, axes: Axes | None = None) -> Figure:
    """The latest readings of the four liveliest nodes, and what `predict` has made of them."""
    check_series(history)
    recent, (figure, axes) = history[-max(24, 4 * len(predicted)) :], axes_or_new(axes)
    past = _steps(recent, axes)
    future = len(recent) + np.arange(len(predicted)) if recent.times is None else _steps(predicted, axes)
    for place in _liveliest(recent, channel)[:NODES_SHOWN]:
        (line,) = axes.plot(
            past, recent.values[:, place, channel], linewidth=1, label=f"node {_name(predicted, place)}"
        )
        axes.plot(future, predicted.values[:, place, channel], "o--", color=line.get_color(), markersize=3)
    axes.axvline(past[-1], ymax=0.88, color="0.7", linewidth=1)
    axes.set(title="Readings, and the forecast after them", ylabel=_channel(history, channel))
    _legend_above(axes)
    return figure


def error_by_step(scores: Mapping[str, pd.DataFrame], metric: str = "mae", axes: Axes | None = None) -> Figure:
    """A line for each named result of `evaluate`."""
    figure, axes = axes_or_new(axes, (5, 4))
    for name, table in scores.items():
        errors = table[metric].drop("all")
        axes.plot(errors.index.astype(int), errors, marker="o", markersize=4, label=literal(name))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title="Error by step", xlabel="steps ahead", ylabel=metric.upper(), ylim=(0, 1.05 * axes.get_ylim()[1]))
    axes.legend()
    return figure


def _legend_above(axes: Axes) -> None:
    """In room made for it, so that it hides no data."""
    bottom, top = axes.get_ylim()
    axes.set_ylim(bottom, top + 0.13 * (top - bottom))
    axes.legend(loc="upper center", ncols=NODES_SHOWN, frameon=False, fontsize="small")


def _steps(data: GraphSeries, axes: Axes) -> Any:
    """Where the steps lie along the axis, which is set up for them."""
    if data.times is None:
        axes.xaxis.set(label_text="step", major_locator=MaxNLocator(integer=True))
        return np.arange(len(data))
    locator = AutoDateLocator(tz=data.times.tz, minticks=3, maxticks=8)
    axes.xaxis.set(major_locator=locator, major_formatter=ConciseDateFormatter(locator, tz=data.times.tz))
    return data.times


def _liveliest(data: GraphSeries, channel: int) -> np.ndarray:
    return np.argsort(-pd.DataFrame(data.values[:, :, channel]).std().fillna(-1).to_numpy())


def _place(data: GraphSeries, node: Any) -> int:
    ids = data.node_ids or range(data.num_nodes)
    if (place := int(positions([node], ids)[0])) < 0:
        raise ValueError(f"There is no node {node!r} among {listed(ids)}.")
    return place


def _name(data: GraphSeries, place: int) -> str:
    return literal(place if data.node_ids is None else data.node_ids[place])


def _channel(data: GraphSeries, channel: int) -> str:
    return literal(data.channel_names[channel]) if data.channel_names else "value"
