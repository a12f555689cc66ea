"""All plots of one forecaster in one figure."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pyg_st_ext.data import GraphSeries
from pyg_st_ext.plots.network import edge_attention, error_by_node
from pyg_st_ext.plots.series import error_by_step, forecast
from pyg_st_ext.training.attention import find_attention_layers
from pyg_st_ext.training.forecaster import Forecaster


def overview(
    forecaster: Forecaster,
    data: GraphSeries,
    scores: Mapping[str, pd.DataFrame] | None = None,
    places: np.ndarray | None = None,
) -> Figure:
    """A forecast, the errors by step and by node, and the attention if there is one. `scores` may add baselines."""
    attends = bool(find_attention_layers(forecaster.model))
    figure = Figure(figsize=(12, 8.5), layout="constrained")
    rows = [["forecast", "step"], ["node", "attention"]] if attends else [["forecast", "forecast"], ["step", "node"]]
    axes = figure.subplot_mosaic(rows, height_ratios=(4, 5), gridspec_kw={"hspace": 0.06})  # type: ignore[arg-type]
    forecast(forecaster, data, axes=axes["forecast"])
    error_by_step(scores or {forecaster.name: forecaster.evaluate(data)}, axes=axes["step"])
    error_by_node(forecaster, data, places=places, axes=axes["node"])
    if attends:
        edge_attention(forecaster, data, places, axes["attention"])
    return figure
