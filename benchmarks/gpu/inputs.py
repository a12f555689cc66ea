"""The graphs, series and model options of the cases."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from benchmarks.gpu.cases import PEMS08_NODES, PEMS08_STEPS, SMALL, Case
from benchmarks.graphs import nearest_neighbour_graph
from benchmarks.task import STEPS
from pyg_st_ext import GraphSeries

# The paper's 60 input steps. Its series is hourly, so that two weeks of lookback are few steps.
DGCN_OPTIONS = {"window": 24, "daily": 1, "weekly": 2}
DGCN_STEPS, DGCN_LOOKBACK = 60, 2 * 7 * 24
# A shorter series would get no context channels.
MIN_SAMPLES = 64

_get_cached_graph = cache(nearest_neighbour_graph)


def make_graph(nodes: int, device: str = "cpu") -> tuple[Tensor, Tensor]:
    """A directed graph of 8 nearest neighbors. It is a copy, so that no case finds another's prepared graph."""
    edge_index, edge_weight = _get_cached_graph(nodes)
    return edge_index.to(device, copy=True), edge_weight.to(device, copy=True)


def get_channel_count(name: str) -> int:
    return 2 if name == "ccrnn" else 1


def make_series(case: Case, batch_count: int) -> GraphSeries:
    is_periodic = case.name == "dgcn"
    step_count = (DGCN_LOOKBACK if is_periodic else STEPS) + max(MIN_SAMPLES, batch_count * case.batch) + STEPS - 1
    values = np.random.default_rng(0).random((step_count, case.nodes, get_channel_count(case.name)), np.float32)
    times = pd.date_range("2024-01-01", periods=step_count, freq="h" if is_periodic else "5min")
    return GraphSeries(values, *make_graph(case.nodes), times=times)


def make_model_options(case: Case) -> dict[str, Any]:
    """The defaults. On large graphs, stand-ins replace what takes long to prepare and leaves a step's cost equal."""
    options: dict[str, Any] = dict(DGCN_OPTIONS) if case.name == "dgcn" else {}
    if case.nodes > SMALL and case.name in ("astgcn", "mstgcn", "dgcn", "stgcn"):
        options["lambda_max"] = 1.9 if case.name == "stgcn" else 16
    if case.nodes > SMALL and case.name == "pdformer":
        options["similar"] = (torch.randint(case.nodes, (case.nodes, 1)) + 997 * torch.arange(5)) % case.nodes
        options |= {"positions": torch.randn(case.nodes, 8), "patterns": torch.randn(16, 3, 1)}
    return options


def load_pems08(case: Case) -> tuple[GraphSeries, str]:
    """The complete PEMS08 from `$PYG_ST_DATA`, or else a generated series of its shape; and a note on which."""
    directory = Path(os.environ.get("PYG_ST_DATA", "")).expanduser()
    is_full_size = case.nodes == PEMS08_NODES
    graph: tuple[Any, ...]
    for names in ("pems08/PEMS08.npz", "pems08/PEMS08.csv"), ("complete/pems08.npz", "pems08/distance.csv"):
        flow, roads = (directory / name for name in names)
        if is_full_size and flow.exists() and roads.exists():
            edges = pd.read_csv(roads, usecols=[0, 1]).to_numpy()
            graph = (np.unique(np.concatenate([edges, edges[:, ::-1]]), axis=0).T,)
            values = np.load(flow)["data"][..., 0].astype(np.float32)
            note = "real data"
            break
    else:
        graph = make_graph(case.nodes)
        values = np.random.default_rng(0).random((PEMS08_STEPS if is_full_size else 60, case.nodes), np.float32)
        note = "generated data"
    return GraphSeries(values, *graph, times=pd.date_range("2016-07-01", periods=len(values), freq="5min")), note
