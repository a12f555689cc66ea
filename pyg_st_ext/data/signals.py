"""A series as a PyG-T signal."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from pyg_st_ext.data.windows import WindowDataset
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.pygt import LazyList, Signal, import_signal_class


def window_signal(windows: WindowDataset, graph: Graph | None) -> Signal:
    """A signal over the windows, without a copy of them."""
    if windows.horizon == 0:
        raise ValueError("Expected a horizon of 1 or more, got 0.")
    indices = range(len(windows))
    extra: dict[str, Any] = {} if windows.calendar is None else {"calendar": LazyList(_calendar, windows, indices)}
    features, targets = LazyList(_features, windows, indices), LazyList(_targets, windows, indices)
    if windows.graphs is None:
        return import_signal_class("StaticGraphTemporalSignal")(*_arrays(graph), features, targets, **extra)
    latest = windows.first_origin + windows.offsets.max()
    graphs = windows.graphs[latest : latest + len(windows)]
    edge_indices, edge_weights = zip(*map(_arrays, graphs), strict=True)
    if (present := graphs.present) is not None:
        extra["present"] = present.to(torch.int8).numpy()
    return import_signal_class("DynamicGraphTemporalSignal")(
        [*edge_indices], [*edge_weights], features, targets, **extra
    )


def _arrays(graph: Graph | None) -> tuple[np.ndarray | None, np.ndarray | None]:
    if graph is None:
        return None, None
    return graph.edge_index.numpy(force=True).copy(), graph.edge_weight.numpy(force=True).copy()


def _features(windows: WindowDataset, index: int) -> np.ndarray:
    return windows.get_batch([index]).x[0].permute(1, 2, 0).contiguous().numpy()


def _targets(windows: WindowDataset, index: int) -> np.ndarray:
    return windows.get_batch([index]).y[0].permute(1, 2, 0).squeeze(1).contiguous().numpy()


def _calendar(windows: WindowDataset, index: int) -> np.ndarray:
    assert windows.calendar is not None
    return windows.calendar[windows.first_origin + index + windows.offsets]
