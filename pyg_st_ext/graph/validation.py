"""Checks that run before any kernel reads through an index."""

import torch
from torch import Tensor

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.ops.modes import check_condition, unwrap_transforms

MAX_NODES = 2**28


def check_node_count(num_nodes: int) -> None:
    """Call this before allocating anything per node."""
    if num_nodes > MAX_NODES:
        raise ValueError(
            f"Expected at most {MAX_NODES:,} nodes, got {num_nodes:,}. Number them from 0, not by raw ids."
        )


def check_edge_index(edge_index: Tensor, num_nodes: int) -> None:
    if edge_index.dim() != 2 or edge_index.size(0) != 2:
        hint = " Transpose it." if edge_index.dim() == 2 and edge_index.size(1) == 2 else ""
        raise ValueError(f"Expected edge_index of shape [2, edges], got {list(edge_index.shape)}.{hint}")
    if edge_index.dtype == torch.bool or edge_index.is_complex():
        raise ValueError(f"Expected edge_index to hold node numbers, got {edge_index.dtype}.")
    if edge_index.is_floating_point():
        _reject_invalid(edge_index, edge_index != edge_index.round(), "whole numbers in edge_index")
    index = edge_index.long()
    _reject_invalid(edge_index, (index < 0) | (index >= num_nodes), f"nodes 0 to {num_nodes - 1} in edge_index")


def check_edge_weight(edge_weight: Tensor, num_edges: int) -> None:
    check_tensor("edge_weight", edge_weight)
    if edge_weight.shape not in ((num_edges,), (num_edges, 1)):
        raise ValueError(
            f"Expected one weight for each of {num_edges} edges, got edge_weight of shape {list(edge_weight.shape)}."
        )
    _reject_invalid(edge_weight.flatten(), ~edge_weight.flatten().isfinite(), "finite edge weights")


def check_present(present: Tensor, edge_index: Tensor, num_nodes: int) -> None:
    check_tensor("present", present)
    if present.dtype != torch.bool or present.shape != (num_nodes,):
        raise ValueError(f"Expected present as {num_nodes} booleans, got {present.dtype} {list(present.shape)}.")
    _reject_invalid(edge_index, ~present.to(edge_index.device)[edge_index], "edges between present nodes only")


def check_not_negative(edge_weight: Tensor) -> None:
    _reject_invalid(edge_weight, ~(edge_weight >= 0), "edge weights of 0 or more, to normalize by degree")


def _reject_invalid(values: Tensor, is_invalid: Tensor, expected: str) -> None:
    # Learned weights are checked in every pass, which must not synchronize with a GPU.
    if not check_condition(~is_invalid, f"Expected {expected}.", synchronize=not values.requires_grad):
        index = unwrap_transforms(is_invalid).nonzero()[0]
        value = unwrap_transforms(values)[tuple(index)].item()
        raise ValueError(f"Expected {expected}, got {value} at edge {int(index[-1])}.")
