"""The transformers' attention along each axis. Queries, keys, values and results are `[N, B, T, C]`.

`projections` holds the query, the key and the value: as three tensors, or concatenated in one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.neighborhoods import build_neighborhoods
from pyg_st_ext.nn.attention.graph_attention import GraphAttention, split_heads
from pyg_st_ext.nn.layers import Linear
from pyg_st_ext.nn.modules import has_hooks
from pyg_st_ext.ops.attention import dense_attention, packed_attention, sparse_attention
from pyg_st_ext.ops.linear import linear
from pyg_st_ext.ops.stacked_spmm import prefers_one_launch


def compute_projections(x: Tensor, *layers: nn.Linear) -> list[Tensor]:
    """Apply the query, key and value layers, in one GEMM where that is faster and no user code is bypassed."""
    if not prefers_one_launch(x) or any(type(layer) is not Linear or has_hooks(layer) for layer in layers):
        return [layer(x) for layer in layers]
    return [linear(x, torch.cat([layer.weight for layer in layers]), torch.cat([layer.bias for layer in layers]))]


def attend_over_steps(projections: Sequence[Tensor], heads: int) -> Tensor:
    shape = projections[0].shape[:3]
    if len(projections) == 1:
        return packed_attention(projections[0].reshape(shape[0] * shape[1], shape[2], 1, 3, heads, -1)).reshape(
            *shape, -1
        )
    q, k, v = (split_heads(x.movedim(2, 0), heads) for x in projections)
    return dense_attention(q, k, v, None).transpose(0, 1).reshape(*shape, -1)


def attend_over_nodes(projections: Sequence[Tensor], heads: int) -> Tensor:
    shape = projections[0].shape[:3]
    if len(projections) == 1:
        return packed_attention(projections[0].reshape(1, shape[0], shape[1] * shape[2], 3, heads, -1)).reshape(
            *shape, -1
        )
    return dense_attention(*(split_heads(x, heads) for x in projections), None).reshape(*shape, -1)


def attend_over_lists(projections: Sequence[Tensor], heads: int, lists: Graph) -> Tensor:
    """Each node attends to itself and to its sources in `lists`."""
    bias = lists.derive_from_structure(build_neighborhoods, 1, None, None).bias
    sides = _unpack_projections(projections)
    return sparse_attention(bias, *(split_heads(x, heads) for x in sides)).reshape(sides[0].shape)


def attend_over_graph(
    projections: Sequence[Tensor], attention: GraphAttention, graph: Graph, groups: Graph | None = None
) -> Tensor:
    sides = (x.movedim(0, -2) for x in _unpack_projections(projections))
    return attention(*sides, graph, groups=groups).movedim(-2, 0)


def _unpack_projections(projections: Sequence[Tensor]) -> Sequence[Tensor]:
    return projections[0].chunk(3, dim=3) if len(projections) == 1 else projections
