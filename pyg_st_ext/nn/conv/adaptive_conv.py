"""AGCRN's convolution, on a graph and with weights that both follow from node embeddings."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.nn import memory
from pyg_st_ext.nn.conv.base import LearnedGraph, SpMMConv, from_node_major, to_node_major
from pyg_st_ext.ops import Pattern, SparseMatrix, edge_dot
from pyg_st_ext.ops.basis import compute_chebyshev_terms
from pyg_st_ext.ops.dense_basis import SamplesLastConv, multiply_stack, prefers_samples_last
from pyg_st_ext.ops.node_linear import bind_node_linear


class AdaptiveGraph(LearnedGraph):
    """`A = softmax(ReLU(E Eᵀ))` along rows, for an embedding `E` of shape `[N, d]`.

    Without `candidates` it is exact: memory is linear in `N`, and time quadratic. With them, every other pair
    keeps only the weight `e⁰` that the ReLU gives it at least, and time is linear in the candidates. An explainer's
    `mask` scales what each candidate has beyond that.
    """

    def __init__(self, embedding: Tensor, candidates: Pattern | None = None, mask: Tensor | None = None) -> None:
        self.embedding = embedding
        self.num_nodes = len(embedding)
        is_small = candidates is None and self.num_nodes**2 <= memory.get_chunk_numel(embedding)
        self.dense = self._compute_rows(embedding) if is_small else None
        self.sparse = None if candidates is None else self._split_floor_and_excess(candidates, mask)

    def multiply(self, conv: SpMMConv, x: Tensor) -> Tensor:
        """Return `A x`, for `x` of shape `[N, columns]`."""
        if self.sparse is not None:
            floor, excess = self.sparse
            return torch.addcmul(conv.propagate_sparse(excess, x), floor.to(x.dtype), x.sum(0))
        if self.dense is not None:
            return self.dense @ x
        return memory.apply_to_wide_rows(lambda rows: self._compute_rows(rows) @ x, self.embedding, len(x))

    def _compute_rows(self, embedding: Tensor) -> Tensor:
        return nn.functional.linear(embedding, self.embedding).relu_().softmax(dim=1)

    def _split_floor_and_excess(self, pattern: Pattern, mask: Tensor | None) -> tuple[Tensor, SparseMatrix]:
        scores = edge_dot(pattern, self.embedding, self.embedding).relu()
        target = pattern.target.long()
        row_max = scores.detach().new_zeros(self.num_nodes).scatter_reduce(0, target, scores.detach(), "amax")
        floor = (-row_max).exp()
        excess = (scores - row_max[target]).exp() - floor[target]
        row_sum = (self.num_nodes * floor).index_add(0, target, excess)
        weight = (excess if mask is None else excess * mask) / row_sum[target]
        return (floor / row_sum)[:, None], SparseMatrix(pattern, weight)


class AdaptiveConv(SpMMConv):
    """The convolution of Bai et al., "Adaptive Graph Convolutional Recurrent Network for Traffic Forecasting"
    (NeurIPS 2020).

        Y_n = Σ_e E[n, e] (Σ_{k<K} (T_k(A) X)_n Θ[e, k] + β[e])

    As in the authors' code, `K = 1` has the single term `(I + A) X`.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        K: The number of Chebyshev terms.
        embedding_channels: The width of `E`.

    Shapes:
        `[..., N, in_channels]` and an :class:`AdaptiveGraph` to `[..., N, out_channels]`.
    """

    def __init__(self, in_channels: int, out_channels: int, K: int, embedding_channels: int) -> None:
        super().__init__(in_channels, out_channels)
        check_counts(K=K, embedding_channels=embedding_channels)
        self.K = K
        self.weight_pool = nn.Parameter(torch.empty(embedding_channels, K, in_channels, out_channels))
        self.bias_pool = nn.Parameter(torch.empty(embedding_channels, out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.xavier_uniform_(self.weight_pool)
        nn.init.xavier_uniform_(self.bias_pool)

    def precompute(self, graph: AdaptiveGraph, batch_size: int) -> Callable[[Tensor], Tensor]:
        if self.K == 2 and graph.dense is not None and prefers_samples_last(graph.num_nodes, graph.dense):
            weights = torch.tensordot(graph.embedding, self.weight_pool.flatten(1, 2).mT, dims=1)
            bias = (graph.embedding @ self.bias_pool)[..., None]
            return SamplesLastConv(partial(_convolve_samples_last, graph.dense, weights, bias))
        return AdaptivePolynomial(self, graph, self.weight_pool, self.bias_pool, batch_size)

    def forward(self, x: Tensor, graph: AdaptiveGraph) -> Tensor:
        check_features(x, self.in_channels)
        graph.check_nodes(x)
        return from_node_major(self.precompute(graph, x.shape[:-2].numel())(to_node_major(x)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, K={self.K})"


def _convolve_samples_last(adjacency: Tensor, weights: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """`weights` is `[N, out, 2 in]`."""
    return weights @ torch.cat([x, multiply_stack(adjacency, x)], dim=1) + bias


class AdaptivePolynomial:
    """The equation of :class:`AdaptiveConv` for one pass, as a function of node-major features."""

    def __init__(self, conv: SpMMConv, graph: AdaptiveGraph, weights: Tensor, biases: Tensor, batch_size: int) -> None:
        self.K = weights.size(1)
        self.multiply = partial(graph.multiply, conv)
        bias = (graph.embedding @ biases)[:, None]
        self.linear = bind_node_linear(graph.embedding, weights.flatten(1, 2), bias, batch_size)

    def expand(self, x: Tensor) -> list[Tensor]:
        terms = [term.view(x.shape) for term in compute_chebyshev_terms(x.flatten(1), self.multiply, max(2, self.K))]
        return [terms[0] + terms[1]] if self.K == 1 else terms

    def project(self, *inputs: list[Tensor]) -> Tensor:
        """Return the convolution of the concatenated inputs, from the terms of each."""
        terms = torch.cat([term for order in zip(*inputs, strict=True) for term in order], dim=-1)
        return self.linear(terms.view(len(terms), -1, terms.size(-1))).view(*terms.shape[:-1], -1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.project(self.expand(x))
