"""AGCRN's cell."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch_geometric.nn.inits import glorot

from pyg_st_ext._validation import check_counts, check_widths
from pyg_st_ext.dropin.arguments import (
    expand_state,
    get_members,
    prepare_features,
)
from pyg_st_ext.dropin.customization import is_any_customized
from pyg_st_ext.nn.conv.adaptive_conv import AdaptiveGraph, AdaptivePolynomial
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.nn.recurrent.gru import step_gru
from pyg_st_ext.ops.basis import compute_chebyshev_terms
from pyg_st_ext.ops.cell_selection import prefers_composite_ops, prefers_dense_adaptive_cell
from pyg_st_ext.ops.derived_weights import Weights, derive_weights
from pyg_st_ext.ops.graph_gru import compute_gru_step


class _Pools(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, K: int, embedding_dimensions: int) -> None:
        super().__init__()
        self.weights_pool = nn.Parameter(torch.empty(embedding_dimensions, K, in_channels, out_channels))
        self.bias_pool = nn.Parameter(torch.zeros(embedding_dimensions, out_channels))
        glorot(self.weights_pool)

    def forward(self, x: Tensor, conv: SpMMConv, graph: AdaptiveGraph) -> Tensor:
        convolve = AdaptivePolynomial(conv, graph, self.weights_pool, self.bias_pool, x.shape[:-2].numel())
        return from_node_major(convolve(to_node_major(x)))


class AGCRN(nn.Module):
    """PyG-T's `AGCRN`: `X` `[..., N, in_channels]`, an embedding `E` `[N, d]` and `H` to the new `H`.

    Its graph joins all pairs of nodes, so time is quadratic in them. Memory is linear.
    """

    def __init__(
        self, number_of_nodes: int, in_channels: int, out_channels: int, K: int, embedding_dimensions: int
    ) -> None:
        super().__init__()
        check_counts(number_of_nodes=number_of_nodes, K=K, embedding_dimensions=embedding_dimensions)
        check_widths(out_channels=out_channels)
        self.operator = SpMMConv(in_channels, out_channels)
        self.number_of_nodes, self.in_channels, self.out_channels = number_of_nodes, in_channels, out_channels
        self.K, self.embedding_dimensions = K, embedding_dimensions
        self._gate = _Pools(in_channels + out_channels, 2 * out_channels, K, embedding_dimensions)
        self._update = _Pools(in_channels + out_channels, out_channels, K, embedding_dimensions)

    def forward(self, X: Tensor, E: Tensor, H: Tensor | None = None) -> Tensor:
        X = prepare_features(X, self.in_channels, self._gate.bias_pool)
        E = prepare_features(E, self.embedding_dimensions, X, "nodes")
        if X.size(-2) != E.size(0):
            raise ValueError(f"Expected features for the graph's {len(E)} nodes, got {X.size(-2)}.")
        state = () if H is None else (expand_state(H, X, self.out_channels),)
        layers = self._gate, self._update
        if is_any_customized(layers) or not prefers_dense_adaptive_cell(E, self._gate.weights_pool):
            graph = AdaptiveGraph(E)
            gates, candidate = (partial(pools, conv=self.operator, graph=graph) for pools in layers)
            return step_gru(gates, candidate, self.out_channels, X, state)[0].contiguous()
        weight_pools = get_members(layers, "weights_pool")
        bias_pools = get_members(layers, "bias_pool")
        saved = [E, *weight_pools, *bias_pools] if E.requires_grad else [E]
        adjacency, *weights = derive_weights(_build_dense_weights, ([E], weight_pools, bias_pools), saved=saved)
        if state and X.dim() == 3 and prefers_composite_ops(X):
            convolve = partial(_convolve_node_major, adjacency, self.K)
            h = compute_gru_step(convolve, X.transpose(0, 1), state[0].transpose(0, 1), *weights[::2], *weights[1::2])
            return h.transpose(0, 1).contiguous()
        gates, candidate = (
            partial(_convolve_dense, adjacency, self.K, *pair) for pair in (weights[::2], weights[1::2])
        )
        return step_gru(gates, candidate, self.out_channels, X, state)[0].contiguous()


def _build_dense_weights(
    embeddings: Sequence[Tensor], weight_pools: Sequence[Tensor], bias_pools: Sequence[Tensor]
) -> Weights:
    """Return the adjacency matrix, the nodes' weights `[N, K · in, out]`, and their biases `[N, 1, out]`."""
    (E,) = embeddings
    weights = [E.mm(pool.flatten(1)).view(E.size(0), -1, pool.size(-1)) for pool in weight_pools]
    return E.mm(E.T).relu().softmax(dim=1), *weights, *[E.mm(pool).unsqueeze(1) for pool in bias_pools]


def _convolve_dense(adjacency: Tensor, K: int, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """The equation of `AdaptiveConv`, on `[..., N, C]`."""
    features = to_node_major(x)
    rows = features if x.dim() == 3 else features.view(len(features), -1, features.size(-1))
    out = _convolve_node_major(adjacency, K, rows, weight, bias)
    return from_node_major(out if x.dim() == 3 else out.view(*features.shape[:-1], -1))


def _convolve_node_major(adjacency: Tensor, K: int, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`x` is `[N, B, C]`."""
    products = compute_chebyshev_terms(x.flatten(1), adjacency.mm, max(2, K))[1:]
    terms = [x, *[product.view(x.shape) for product in products]]
    return torch.baddbmm(bias, terms[0] + terms[1] if K == 1 else torch.cat(terms, dim=2), weight)
