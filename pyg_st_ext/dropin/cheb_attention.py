"""ASTGCN's convolution, with the paper's equation."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.dropin.arguments import (
    normalize_lambda_max,
    prepare_features,
)
from pyg_st_ext.dropin.customization import is_any_customized
from pyg_st_ext.dropin.foreign_weights import Corrected
from pyg_st_ext.graph import Graph, GraphLike, as_graph
from pyg_st_ext.graph.chebyshev import build_chebyshev_matrices
from pyg_st_ext.graph.normalization import LambdaMax, Normalization
from pyg_st_ext.nn import AttentionChebConv
from pyg_st_ext.ops import Pattern
from pyg_st_ext.ops.cell_selection import avoid_triton_if_host_bound, prefers_composite_ops, prefers_dense_attention
from pyg_st_ext.ops.identity import read_values
from pyg_st_ext.ops.modes import is_compiling, is_exporting
from pyg_st_ext.ops.sparse import to_dense

MESSAGE_PASSING_DEFAULTS = {"aggr": ("add", "sum"), "flow": ("source_to_target",), "node_dim": (-2,)}


def attention_conv(
    in_channels: int, out_channels: int, K: int, normalization: Normalization, bias: bool
) -> AttentionChebConv:
    """As in PyG-T, λ is 2 for `"sym"`, and otherwise the Laplacian's largest eigenvalue."""
    lambda_max: LambdaMax = 2 if normalization == "sym" else "exact"
    return AttentionChebConv(in_channels, out_channels, K, normalization, bias, lambda_max=lambda_max)


class ChebConvAttention(Corrected):
    """`Y_j = Σ_{k<K} Σ_i T_k[i, j] S[i, j] X_i Θ_k + b`: `x` `[B, N, in_channels]` to `[B, N, out_channels]`.

    `spatial_attention` is `S`, `[B, N, N]`, with the source first. It is read only on the pairs of `conv.pairs`,
    and may also be given on those alone, as `[B, pairs]`. `lambda_max` is computed if it is not given.
    """

    pygt_prefix = "_weight", "_bias"
    fault = "scales each node by its attention to itself and leaves the attention out of later hops, unless K is 1"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: Normalization = None,
        bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        for name, value in kwargs.items():
            if value not in MESSAGE_PASSING_DEFAULTS.get(name, ()):
                raise ValueError(f"The equation sums messages from sources to targets; got {name}={value!r}.")
        self.conv = attention_conv(in_channels, out_channels, K, normalization, bias)

    def converted(self, theirs: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        return {f"conv.{name[1:]}": value for name, value in theirs.items()} if self.conv.K == 1 else None

    def forward(
        self,
        x: Tensor,
        edge_index: GraphLike,
        spatial_attention: Tensor,
        edge_weight: Tensor | None = None,
        batch: Tensor | None = None,
        lambda_max: LambdaMax = None,
    ) -> Tensor:
        conv = self.conv
        x = prepare_features(x, conv.in_channels, conv.weight, "batch, nodes")
        graph, nodes = as_graph(edge_index, edge_weight, x.size(1)).to(x.device, x.dtype), x.size(1)
        if batch is not None:
            check_tensor("batch", batch)
            is_cached = graph.is_constant and not (is_compiling() or is_exporting())
            graph = graph.derive(_assign_batch, read_values("batch", batch)) if is_cached else graph.with_batch(batch)
        check_tensor("spatial_attention", spatial_attention)
        lambda_max = normalize_lambda_max(conv.normalization, lambda_max)
        attention = spatial_attention
        is_square = attention.shape in ((x.size(0), nodes, nodes), (1, nodes, nodes))
        if is_square and graph.is_constant and not isinstance(lambda_max, Tensor) and _prefers_dense_terms(conv, x):
            options = conv.K, conv.recursion, conv.normalization, conv.lambda_max if lambda_max is None else lambda_max
            terms, mask = graph.derive(_build_dense_terms, x.dtype, *options)
            # `terms` is 0 outside `mask`, where the attention may be infinite or NaN.
            matrices = terms * torch.where(mask, attention.to(x.dtype).mT.unsqueeze(2), terms)
            products = (matrices.flatten(1, 2) @ x).view(x.size(0), nodes, -1)
            return functional.linear(products, conv.weight.flatten(0, 1).T, conv.bias)
        pairs = conv.pairs(graph)
        if is_square:
            attention = attention.flatten(1).index_select(1, pairs.get_or_compute(_index_source_major)).squeeze(0)
        elif attention.shape != (len(x), pairs.num_entries):
            raise ValueError(
                f"Expected spatial_attention of shape {[len(x), nodes, nodes]} or {[len(x), pairs.num_entries]}, "
                f"got {list(attention.shape)}."
            )
        # A small input must not wait for Triton's compiler.
        with avoid_triton_if_host_bound(x):
            return conv(x, graph, attention=attention.to(x.dtype), lambda_max=lambda_max).contiguous()


def _prefers_dense_terms(conv: AttentionChebConv, x: Tensor) -> bool:
    is_small = prefers_composite_ops(x) and prefers_dense_attention(x, conv.K)
    return is_small and conv.can_skip_propagate() and not is_any_customized([conv])


def _build_dense_terms(graph: Graph, dtype: torch.dtype, *options: Any) -> tuple[Tensor, Tensor]:
    """Return every `T_k` as `[targets, K, sources]`, and the mask of its nonzero entries."""
    terms = torch.stack([to_dense(each, dtype) for each in graph.derive(build_chebyshev_matrices, *options)], dim=1)
    return terms, terms != 0


def _assign_batch(graph: Graph, batch: tuple[int, ...]) -> Graph:
    """`batch` is a tuple so that the result, and with it the Laplacian, is cached."""
    return graph.with_batch(torch.tensor(batch, device=graph.edge_index.device))


def _index_source_major(pairs: Pattern) -> Tensor:
    return pairs.source.long() * pairs.num_targets + pairs.target
