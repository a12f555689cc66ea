"""The Chebyshev convolution weighted by attention."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor

from pyg_st_ext._validation import check_choice, check_features
from pyg_st_ext.graph import Graph, GraphLike, as_graph, k_hop_pattern
from pyg_st_ext.graph.chebyshev import Recursion, build_chebyshev_matrices, count_chebyshev_hops
from pyg_st_ext.graph.normalization import LambdaMax, Normalization
from pyg_st_ext.nn.conv.cheb_conv import ChebConv
from pyg_st_ext.ops import Pattern, SparseMatrix
from pyg_st_ext.ops.linear import linear
from pyg_st_ext.ops.stacked_spmm import prefers_one_launch, stack_matrices, stacked_spmm


class AttentionChebConv(ChebConv):
    """The graph convolution of Guo et al., "Attention Based Spatial-Temporal Graph Convolutional Networks for
    Traffic Flow Forecasting" (AAAI 2019).

        Y_j = Σ_{k<K} Σ_i T_k[i, j] α_ij X_i Θ_k + b

    `T_k` are the Chebyshev polynomials of `2 L / λ − I`, and `α` is one sample's attention of target `j` to
    source `i`. Time and memory are linear in the number of :meth:`pairs`, which is small on roads and
    quadratic around a hub.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        K: The number of terms.
        normalization: As for :class:`ChebConv`; the paper has None.
        bias: Whether to learn `b`; the paper has none.
        recursion: `"matrix"` is the paper's, and reaches `K − 1` hops. `"elementwise"` is that of the authors'
            code, which stays on the edges and so suits graphs with hubs.
        lambda_max: As for :class:`ChebConv`.

    Shapes:
        `[..., N, in_channels]` to `[..., N, out_channels]`. `weight` is `[K, in, out]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: Normalization = None,
        bias: bool = True,
        *,
        recursion: Recursion = "matrix",
        lambda_max: LambdaMax = "exact",
    ) -> None:
        check_choice("recursion", recursion, ("matrix", "elementwise"))
        super().__init__(in_channels, out_channels, K, normalization, bias, lambda_max=lambda_max)
        self.recursion = recursion

    def reset_parameters(self) -> None:
        for theta in self.weight:
            nn.init.xavier_uniform_(theta)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def pairs(self, edge_index: GraphLike, num_nodes: int | None = None) -> Pattern:
        """The pairs that need an attention weight, in order: see their `source`, `target` and `edge_index`."""
        graph = as_graph(edge_index, None, num_nodes)
        return graph.derive_from_structure(k_hop_pattern, count_chebyshev_hops(self.K, self.recursion))

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        edge_weight: OptTensor = None,
        attention: OptTensor = None,
        support: Pattern | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        """Convolve `x`.

        Args:
            x: The features.
            edge_index: The graph.
            edge_weight: Its weights.
            attention: `[B, P]` for the `B` samples along the first axis of `x`, or `[P]` for all; by default 1.
            support: The `P` pairs that `attention` is given on, if they are more than :meth:`pairs`.
            lambda_max: For this call, in place of the layer's.
        """
        check_features(x, self.in_channels)
        graph = self.prepare_graph(x, edge_index, edge_weight)
        lambda_max = self.lambda_max if lambda_max is None else lambda_max
        options = self.K, self.recursion, self.normalization, lambda_max
        is_stacked = self.can_skip_propagate() and prefers_one_launch(x)
        matrices = graph.derive(_stack_chebyshev_matrices if is_stacked else build_chebyshev_matrices, *options)
        if attention is not None:
            support = self._check_attention(attention, support, x, graph)
            indices = graph.derive_from_structure(_index_terms, self.K, self.recursion, support, is_stacked)
            matrices = [
                SparseMatrix(matrix.pattern, matrix.weight * attention.index_select(-1, index))
                for matrix, index in zip(matrices, indices, strict=True)
            ]
        node_axis = matrices[0].weight.dim() - 1
        features = x.movedim(-2, node_axis).contiguous()
        if is_stacked:
            rows = features.view(*features.shape[: node_axis + 1], -1, x.size(-1))
            terms = stacked_spmm(matrices[0], rows, False, self.K).view(*features.shape[:-1], -1)
        else:
            terms = torch.cat([self.propagate_sparse(matrix, features) for matrix in matrices], dim=-1)
        return linear(terms, self.weight.flatten(0, 1).T, self.bias).movedim(node_axis, -2)

    def _check_attention(self, attention: Tensor, support: Pattern | None, x: Tensor, graph: Graph) -> Pattern | None:
        """Return `support`, or None if it is the default."""
        pairs = self.pairs(graph)
        count = (support or pairs).num_entries
        if attention.shape != (count,) and (x.dim() < 3 or attention.shape != (len(x), count)):
            raise ValueError(
                f"Expected attention [{count}], or [B, {count}] for x [B, ..., N, F]: a weight for each of "
                f"conv.pairs(edge_index, num_nodes). Got {list(attention.shape)} for x {list(x.shape)}."
            )
        return None if support is pairs else support

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, K={self.K}, recursion={self.recursion})"


def _stack_chebyshev_matrices(graph: Graph, *options: Any) -> list[SparseMatrix]:
    return [stack_matrices(graph.derive(build_chebyshev_matrices, *options))]


def _index_terms(
    edges: Pattern, K: int, recursion: Recursion, support: Pattern | None, is_stacked: bool
) -> list[Tensor]:
    """Return, for each `T_k` or for their stack, its entries' index in `support`, by default `T_{K−1}`'s pairs."""
    patterns = [edges.get_or_compute(k_hop_pattern, count_chebyshev_hops(k + 1, recursion)) for k in range(K)]
    indices = [(support or patterns[-1]).find(pattern.source, pattern.target) for pattern in patterns]
    return [torch.cat(indices)] if is_stacked else indices
