"""A low-rank N × N weight that lets the edges into one node influence each other.

For values `g` on the pairs of a support, `(U Wᵀ g)_ij = U_i · Σ_m g_mj W_m`: sum over target `j`'s sources, then
project onto each pair.
"""

import torch
from torch import Tensor

from pyg_st_ext.ops import Pattern, SparseMatrix, edge_dot, weighted_sum


def sum_over_sources(support: Pattern, values: Tensor, factor: Tensor) -> Tensor:
    """`[B, pairs]` and `W` `[N, r]` to `[B, N, r]`."""
    return weighted_sum(SparseMatrix(support, values), factor.expand(len(values), -1, -1))


def project_to_pairs(support: Pattern, factor: Tensor, sums: Tensor) -> Tensor:
    """`U` `[..., N, r]` and `[B, N, r]` to `[..., B, pairs]`."""
    at_source, at_target = torch.broadcast_tensors(factor.unsqueeze(-3), sums)
    values = edge_dot(support, at_source.flatten(end_dim=-3), at_target.flatten(end_dim=-3))
    return values.unflatten(0, at_source.shape[:-2])
