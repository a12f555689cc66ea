"""Plots of a forecaster's results. Each draws on the given matplotlib `Axes` or on new ones, and returns the figure."""

from pyg_st_ext.plots.network import edge_attention, error_by_node
from pyg_st_ext.plots.overview import overview
from pyg_st_ext.plots.series import error_by_step, forecast, next_steps

__all__ = ["edge_attention", "error_by_node", "error_by_step", "forecast", "next_steps", "overview"]
