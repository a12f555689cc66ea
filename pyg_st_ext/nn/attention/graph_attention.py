"""Multi-head dot-product attention over a graph's neighborhoods."""

import torch
from torch import Tensor
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_counts, check_features, check_heads, check_optional_counts
from pyg_st_ext.graph import Graph, GraphLike
from pyg_st_ext.graph.neighborhoods import Neighborhoods, build_group_graph, build_neighborhoods, to_undirected
from pyg_st_ext.nn.conv.base import SpMMConv
from pyg_st_ext.ops import Pattern, SparseMatrix, weighted_sum
from pyg_st_ext.ops.attention import compute_attention_weights, sparse_attention, to_head_major


class GraphAttention(SpMMConv):
    """`Y_i = Σ_{j∈J(i)} softmax_j(q_i · k_j / √d) v_j` for each head, where `J(i)` is `i` and the nodes that reach it.

    With `groups`, the softmax also has one entry per group, with the group's mean key and value, which counts once
    for each member outside `J(i)`. That is full attention on a complete graph, and with groups of one node.
    It has no parameters. Time and memory are linear in the pairs, plus nodes times groups.

    Args:
        channels: The width of all heads together.
        heads: Each takes a contiguous slice of the channels.
        hops: How far `J(i)` reaches.
        max_neighbours: Beyond the first hop, `J(i)` grows only by whole hops that keep it within this size.
        symmetric: Follow the edges of positive weight in both directions. Otherwise weights are not read.

    Shapes:
        Query, key, value and result are `[..., N, channels]`. `groups` is `[N]`.
    """

    def __init__(
        self, channels: int, heads: int = 1, hops: int = 1, max_neighbours: int | None = None, symmetric: bool = False
    ) -> None:
        super().__init__(channels, channels)
        check_counts(hops=hops)
        check_optional_counts(max_neighbours=max_neighbours)
        check_heads(channels, heads)
        self.heads, self.hops, self.max_neighbours, self.symmetric = heads, hops, max_neighbours, symmetric

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        edge_index: GraphLike,
        edge_weight: OptTensor = None,
        groups: Tensor | Graph | None = None,
    ) -> Tensor:
        check_features(query, self.in_channels)
        if not query.shape == key.shape == value.shape:
            shapes = [list(side.shape) for side in (query, key, value)]
            raise ValueError(f"Expected query, key and value of one shape, got {shapes}.")
        graph = self.prepare_graph(query, edge_index, edge_weight)
        bias, (q, k, v) = self._split_heads(graph, groups, query, key, value)
        if self.can_skip_propagate():
            out = sparse_attention(bias, q, k, v)
        else:
            # An explainer's mask scales the pairs that are edges, and leaves the others unchanged.
            weight = compute_attention_weights(bias, q, k) * graph.mask_on(bias.pattern)
            out = self.propagate_sparse(SparseMatrix(bias.pattern, weight), to_head_major(v)).transpose(0, 1)
        return out.reshape(query.movedim(-2, 0).shape).movedim(0, -2)

    def weights(
        self, query: Tensor, key: Tensor, edge_index: GraphLike, groups: Tensor | Graph | None = None
    ) -> tuple[Pattern, Tensor]:
        """Return the pairs, and their attention `[samples · heads, pairs]`, which :meth:`forward` never stores."""
        bias, (q, k) = self._split_heads(self.prepare_graph(query, edge_index), groups, query, key)
        return bias.pattern, compute_attention_weights(bias, q, k)

    def _split_heads(
        self, graph: Graph, groups: Tensor | Graph | None, *inputs: Tensor
    ) -> tuple[SparseMatrix, list[Tensor]]:
        """Return the bias of the pairs, and the inputs by head. All but the query end with the groups' means."""
        membership = build_group_graph(groups) if isinstance(groups, Tensor) else groups
        bias, means = self.get_neighborhoods(graph, membership and membership.to(inputs[0].device, inputs[0].dtype))
        query, *others = (split_heads(x.movedim(-2, 0), self.heads) for x in inputs)
        return bias, [query, *(x if means is None else torch.cat([x, weighted_sum(means, x)]) for x in others)]

    def get_neighborhoods(self, graph: Graph, membership: Graph | None = None) -> Neighborhoods:
        edges = graph.derive(to_undirected) if self.symmetric else graph
        return edges.derive_from_structure(build_neighborhoods, self.hops, self.max_neighbours, membership)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, heads={self.heads}, hops={self.hops})"


def split_heads(x: Tensor, heads: int) -> Tensor:
    """`[positions, ..., C]` as `[positions, S, heads, C / heads]`."""
    return x.reshape(len(x), -1, heads, x.size(-1) // heads)
