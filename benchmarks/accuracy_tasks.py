"""The real data that the accuracy table is made on. All but Los-loop must already lie in `$PYG_ST_DATA`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.sparse.csgraph import breadth_first_order
from torch_geometric.utils import subgraph, to_scipy_sparse_matrix, to_undirected

from pyg_st_ext import GraphSeries
from pyg_st_ext.data import los_loop
from pyg_st_ext.data.downloads import data_folder

SENSORS = 40


def readings(file: str, start: str, step: str) -> tuple[np.ndarray, pd.DatetimeIndex]:
    values = np.load(data_folder() / file)["data"]
    return values, pd.date_range(start, periods=len(values), freq=step)


def pems08() -> GraphSeries:
    """The last 25 days of PEMS08's flow (Caltrans PeMS; Guo et al., 2019), on its roads made undirected and 0/1."""
    values, times = readings("pems08/pems08_flow_tail.npz", "2016-08-07 03:40", "5min")
    roads = torch.tensor(pd.read_csv(data_folder() / "pems08" / "distance.csv")[["from", "to"]].to_numpy().T)
    return GraphSeries(values, to_undirected(roads), times=times)


def pems08_40() -> GraphSeries:
    """The first sensors that a breadth-first search from sensor 0 reaches."""
    whole = pems08()
    roads = whole.graph.edge_index
    nodes = breadth_first_order(to_scipy_sparse_matrix(roads), 0, return_predecessors=False)[:SENSORS]
    edges, _ = subgraph(torch.tensor(nodes).long(), roads, relabel_nodes=True)
    return GraphSeries(whole.values[:, nodes], edges, times=whole.times)


def nyc_bike() -> GraphSeries:
    """Drop-offs at 250 stations (Citi Bike; Ye et al., 2021). There is no graph."""
    values, times = readings("nyc_bike/bike_drop_tail.npz", "2016-05-25 07:00", "30min")
    return GraphSeries(values, times=times)


def metr_la_20() -> GraphSeries:
    """Speeds at 20 sensors of METR-LA (Li et al., 2018), in whose file 0 means missing."""
    values, times = readings("metr_la_20/speed.npz", "2012-03-01", "5min")
    weights = np.load(data_folder() / "metr_la_20" / "adj.npy")
    return GraphSeries(values, np.stack(weights.nonzero()), weights[weights.nonzero()], times=times, missing=0)


class Task(NamedTuple):
    load: Callable[[], GraphSeries]
    horizon: int
    split: tuple[float, float]


TASKS = {
    "los_loop": Task(los_loop, 3, (0.7, 0.1)),
    "pems08": Task(pems08, 12, (0.6, 0.2)),
    "nyc_bike": Task(nyc_bike, 12, (0.6, 0.2)),
    "metr_la_20": Task(metr_la_20, 12, (0.7, 0.1)),
    "pems08_40": Task(pems08_40, 12, (0.6, 0.2)),
}
