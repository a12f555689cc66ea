"""From the caller's tensors, arrays and lists to checked copies on the CPU."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph.dynamic.limits import MAX_NODES
from pyg_st_ext.graph.validation import check_edge_weight
from pyg_st_ext.ops.modes import get_accumulation_dtype


def as_array(name: str, values: Any) -> np.ndarray:
    """The values as an array, which may share their memory."""
    if isinstance(values, Tensor):
        if values.requires_grad:
            raise ValueError(f"Expected {name} as plain data, got a tensor that needs a gradient. Detach it.")
        values = values.as_tensor() if isinstance(values, EdgeIndex) else values
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    try:
        return np.asarray(values)
    except ValueError as error:
        raise ValueError(f"Expected {name} with parts of one shape, got unequal ones.") from error


def as_tensor(name: str, values: Any) -> Tensor:
    array = as_array(name, values)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"Expected {name} to hold numbers of up to 64 bits, got dtype {array.dtype}.")
    if array.dtype.kind == "u" and array.itemsize > 1:
        # torch can do little with these.
        refuse(array, array > np.iinfo(np.int64).max, f"{name} to fit int64")
        array = array.astype(np.int64)
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))


def as_edges(values: Any) -> Tensor:
    edge_index = as_tensor("edge_index", [] if values is None else values)
    return edge_index if edge_index.numel() else torch.empty(2, 0, dtype=torch.long)


def as_weights(values: Any, num_edges: int) -> Tensor:
    """`[E]`, in float32 or float64."""
    if values is None:
        return torch.ones(num_edges)
    weight = as_tensor("edge_weight", values)
    check_edge_weight(weight, num_edges)
    # An empty list reads as float64, and would widen the weights that it is joined with.
    return weight.flatten().to(get_accumulation_dtype(weight.dtype) if num_edges else torch.float32)


def as_indices(name: str, values: Tensor, size: int) -> Tensor:
    index = values.long()
    refuse(values, (index != values) | (values.dtype == torch.bool), f"whole numbers in {name}")
    refuse(index, (index < 0) | (index >= size), f"{name} from 0 to {size - 1}")
    return index


def count_nodes(num_nodes: int | None, *indices: Tensor) -> int:
    """`num_nodes`, checked. By default, one more than the largest index."""
    if num_nodes is None:
        num_nodes = max(
            [0, *(int(index.double().nan_to_num(posinf=0).max()) + 1 for index in indices if index.numel())]
        )
    check_counts(0, num_nodes=num_nodes)
    if num_nodes > MAX_NODES:
        raise ValueError(
            f"Expected at most {MAX_NODES:,} nodes, so that an edge's key fits int64, got {num_nodes:,}. "
            "Number the nodes from 0, as numpy.unique(ids, return_inverse=True) does."
        )
    return int(num_nodes)


def check_shape(name: str, values: Tensor | np.ndarray, *shape: int, more: bool = False) -> None:
    """With `more`, further axes may follow."""
    if tuple(values.shape[: len(shape)] if more else values.shape) != shape:
        expected = ", ".join(map(str, shape)) + (", ..." if more else "")
        raise ValueError(f"Expected {name} of shape [{expected}], got {list(values.shape)}.")


def check_length(name: str, count: int, num_steps: int) -> None:
    if count != num_steps:
        raise ValueError(f"Expected {name} for each of {num_steps} snapshots, got {count}.")


def refuse(values: Any, bad: Any, expected: str) -> None:
    """Name the first of `values` that is marked in `bad`."""
    if bad.any():
        position = int(np.asarray(bad).argmax())
        place = f" at position {position}" if bad.ndim else ""
        raise ValueError(f"Expected {expected}, got {np.asarray(values).flat[position]}{place}.")
