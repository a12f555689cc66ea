"""The gated graph convolution, DyGrAE's graph layer."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_choice, check_counts, check_features, check_tensor, check_widths
from pyg_st_ext.graph import Graph, GraphLike
from pyg_st_ext.graph.normalization import build_adjacency, build_mean_adjacency
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.ops import Pattern, SparseMatrix
from pyg_st_ext.ops.cell_selection import get_dense_matrix, prefers_composite_ops
from pyg_st_ext.ops.linear import linear
from pyg_st_ext.ops.spmm_max import spmm_max

type Aggregation = Literal["add", "mean", "max", "weighted_mean"]


class GatedGraphConv(SpMMConv):
    """The layer of Li et al., "Gated Graph Sequence Neural Networks" (ICLR 2016): the function and the parameters
    of PyG's `GatedGraphConv`.

        Z_l = GRU(m_l, Z_{l−1})    m_l[t] = aggr over the edges s → t of W[s, t] (Z_{l−1} Θ_l)[s]

    `Z_0` is the input, padded with zeros. Time and memory are linear in nodes and edges.

    Args:
        out_channels: The width of every `Z_l`.
        num_layers: Rounds of messages. They share one GRU.
        aggr: `"add"`, `"mean"` and `"max"` as in PyG, where a repeated edge counts each time; or `"weighted_mean"`,
            which divides by the sum of the weights, so that their scale does not matter.

    Shapes:
        `[..., N, F]` with `F ≤ out_channels` to `[..., N, out_channels]`.
    """

    def __init__(self, out_channels: int, num_layers: int, aggr: Aggregation = "add") -> None:
        super().__init__(out_channels, out_channels, "max" if aggr == "max" else "sum")
        check_widths(out_channels=out_channels)
        check_counts(num_layers=num_layers)
        check_choice("aggr", aggr, ("add", "mean", "max", "weighted_mean"))
        self.num_layers, self.aggregation = num_layers, aggr
        self.weight = nn.Parameter(torch.empty(num_layers, out_channels, out_channels))
        self.rnn = nn.GRUCell(out_channels, out_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.uniform_(self.weight, -(self.out_channels**-0.5), self.out_channels**-0.5)
        self.rnn.reset_parameters()

    def forward(self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None) -> Tensor:
        check_tensor("features", x)
        width = x.size(-1)
        if width > self.out_channels:
            raise ValueError(f"Expected at most {self.out_channels} input channels, the layer's width; got {width}.")
        check_features(x, width)
        graph = self.prepare_graph(x, edge_index, edge_weight)
        # The first layer reads the input without its padding.
        features = to_node_major(x)
        z = features if width == self.out_channels else pad(features, (0, self.out_channels - width))
        # Each view is an autograd node, which on a small graph costs as much as a product.
        for theta in self.weight.unbind() if self.num_layers > 1 else [self.weight.squeeze(0)]:
            is_narrow = features.size(-1) < self.out_channels
            messages = self._aggregate(graph, features, theta[:width] if is_narrow else theta)
            rows = self.rnn(messages.flatten(end_dim=-2), z.flatten(end_dim=-2))
            features = z = rows if z.dim() == 2 else rows.view(z.shape)
        return from_node_major(z)

    def _aggregate(self, graph: Graph, x: Tensor, theta: Tensor) -> Tensor:
        if self.aggregation == "max":
            return self.propagate_sparse(graph.derive(_sort_by_target), linear(x, theta.T, None))
        if self.aggregation == "add":
            matrix = graph.derive(build_adjacency)
        else:
            matrix = graph.derive(build_mean_adjacency, self.aggregation == "weighted_mean")
        # A sum commutes with Θ, and the input may be narrower and need no gradient.
        is_composite = x.dim() == 2 and prefers_composite_ops(x) and self.can_skip_propagate()
        if is_composite and (dense := get_dense_matrix(matrix, x)) is not None:
            return dense.mm(x).mm(theta)
        return linear(self.propagate_sparse(matrix, x), theta.T, None)

    def multiply(self, matrix: SparseMatrix, x: Tensor) -> Tensor:
        if self.aggregation != "max":
            return super().multiply(matrix, x)
        rowptr, source = matrix.pattern.rowptr.long(), matrix.pattern.source.long()
        return spmm_max(x.flatten(1), rowptr, source, matrix.weight).view(x.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.out_channels}, num_layers={self.num_layers}, aggr={self.aggregation})"


def _sort_by_target(graph: Graph) -> SparseMatrix:
    """Return the weights without coalescing repeated edges, which only a sum may do."""
    target, order = graph.edge_index[1].sort(stable=True)
    weight = graph.edge_weight if graph.edge_mask is None else graph.edge_weight * graph.edge_mask
    return SparseMatrix(Pattern(graph.edge_index[0, order], target, graph.num_nodes, graph.num_nodes), weight[order])
