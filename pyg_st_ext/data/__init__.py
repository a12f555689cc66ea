"""Series on graphs, the samples cut from them, and data to start with."""

from pyg_st_ext.data.datasets import england_covid, load_dataset, los_loop, pems, twitter_tennis
from pyg_st_ext.data.samples import Batch
from pyg_st_ext.data.scaler import Scaler, fit_scalers
from pyg_st_ext.data.series import GraphSeries
from pyg_st_ext.data.simulation import simulate_traffic
from pyg_st_ext.data.windows import WindowDataset

__all__ = [
    "Batch",
    "GraphSeries",
    "Scaler",
    "WindowDataset",
    "england_covid",
    "fit_scalers",
    "load_dataset",
    "los_loop",
    "pems",
    "simulate_traffic",
    "twitter_tennis",
]
