"""Checks and conversions of what a series is built from."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_st_ext.graph import Graph, GraphSequence, as_graph


def as_numbers(values: Any, name: str) -> np.ndarray:
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    elif isinstance(values, pd.DataFrame):
        values = values.astype({name: float for name, dtype in values.dtypes.items() if _is_nullable_number(dtype)})
    elif isinstance(values, Tensor) and values.dtype == torch.bfloat16:
        values = values.float()
    array = values.numpy(force=True) if isinstance(values, Tensor) else np.asanyarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Expected {name} to hold numbers, got {array.dtype}.")
    return array


def _is_nullable_number(dtype: Any) -> bool:
    return pd.api.types.is_extension_array_dtype(dtype) and pd.api.types.is_numeric_dtype(dtype)


def checked_covariates(covariates: Any, steps: int, nodes: int) -> np.ndarray:
    array = as_numbers(covariates, "covariates")
    if array.shape[:-1] not in ((steps,), (steps, nodes)):
        raise ValueError(f"Expected covariates [{steps}, C] or [{steps}, {nodes}, C], got {list(array.shape)}.")
    return array


def checked_ids(node_ids: Iterable[Any], nodes: int) -> list[Any]:
    index = pd.Index(list(node_ids), tupleize_cols=False)
    if len(index) != nodes:
        raise ValueError(f"Expected one id for each of {nodes} nodes, got {len(index)}.")
    if index.has_duplicates:
        raise ValueError(f"Expected distinct node ids, got {index[index.duplicated()].tolist()[0]!r} twice.")
    return index.tolist()


def changing_graph(graphs: Any, edge_weight: Any, steps: int, nodes: int) -> GraphSequence | None:
    if isinstance(graphs, list | tuple) and any(getattr(graph, "ndim", 0) == 2 for graph in graphs):
        graphs = GraphSequence.from_graphs(graphs, edge_weight, nodes)
    elif not isinstance(graphs, GraphSequence):
        return None
    elif edge_weight is not None:
        raise ValueError("A GraphSequence holds its own weights; got edge_weight as well.")
    if (len(graphs), graphs.num_nodes) != (steps, nodes):
        raise ValueError(f"Expected {steps} graphs of {nodes} nodes, got {len(graphs)} of {graphs.num_nodes}.")
    return graphs


def prepared_graph(edge_index: Any, edge_weight: Any, nodes: int) -> Graph | None:
    if edge_index is None:
        if edge_weight is not None:
            raise ValueError("Got edge_weight without edge_index.")
        return None
    if isinstance(edge_index, np.ndarray | list | tuple):
        edge_index = torch.from_numpy(np.array(as_numbers(edge_index, "edge_index")))
    if edge_weight is not None:
        edge_weight = torch.from_numpy(np.array(as_numbers(edge_weight, "edge_weight")))
    return as_graph(edge_index, edge_weight, nodes)
