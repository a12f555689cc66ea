"""Chebyshev polynomials of a Laplacian as explicit sparse matrices."""

from typing import Literal

import torch
from torch import Tensor

from pyg_st_ext.graph.hops import k_hop_pattern
from pyg_st_ext.graph.normalization import LambdaMax, Normalization, scaled_laplacian
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops import Pattern, SparseMatrix
from pyg_st_ext.ops.basis import compute_chebyshev_terms
from pyg_st_ext.ops.modes import is_differentiable
from pyg_st_ext.ops.sparse import to_coo

type Recursion = Literal["matrix", "elementwise"]


def count_chebyshev_hops(K: int, recursion: Recursion) -> int:
    """Return the number of hops that `T_{K−1}` reaches."""
    return K - 1 if recursion == "matrix" else min(K - 1, 1)


def build_chebyshev_matrices(
    graph: Graph, K: int, recursion: Recursion, normalization: Normalization, lambda_max: LambdaMax
) -> list[SparseMatrix]:
    """`T_0` to `T_{K−1}` of the scaled Laplacian, each on the pairs within its own reach."""
    patterns = [graph.derive_from_structure(k_hop_pattern, count_chebyshev_hops(k + 1, recursion)) for k in range(K)]
    laplacian = graph.derive(scaled_laplacian, normalization, lambda_max)
    identity = (laplacian.pattern.source == laplacian.pattern.target).to(laplacian.weight.dtype)
    if recursion == "elementwise":
        # Only the later products are element-wise: T_1 is the whole Laplacian.
        weights = compute_chebyshev_terms(
            identity, lambda term: laplacian.weight * (1 if term is identity else term), K
        )
    elif is_differentiable(laplacian.weight):
        weights = _compute_by_paths(graph, laplacian, patterns)
    else:
        matrix = to_coo(laplacian.pattern, laplacian.weight)
        first = to_coo(patterns[0], identity.new_ones(graph.num_nodes))
        terms = compute_chebyshev_terms(first, lambda term: torch.sparse.mm(matrix, term), K)
        weights = [_get_values(pattern, term) for pattern, term in zip(patterns, terms, strict=True)]
    weights[0] = identity.new_ones(graph.num_nodes)
    return [SparseMatrix(pattern, weight) for pattern, weight in zip(patterns, weights, strict=True)]


def _compute_by_paths(graph: Graph, laplacian: SparseMatrix, patterns: list[Pattern]) -> list[Tensor]:
    """Run the recursion by gathering, since torch's sparse product has only a first reverse-mode derivative."""
    weights = [laplacian.weight.new_ones(graph.num_nodes), laplacian.weight][: len(patterns)]
    for order in range(2, len(patterns)):
        left, right, product, previous = graph.derive_from_structure(_index_paths, order)
        doubled = 2 * laplacian.weight[left] * weights[-1][right]
        summed = doubled.new_zeros(patterns[order].num_entries).index_add(0, product, doubled)
        weights.append(summed.index_add(0, previous, -weights[-2]))
    return weights


def _index_paths(pattern: Pattern, order: int) -> tuple[Tensor, ...]:
    """Return the entries of `L`, `T_{order−1}` and `T_order` for each term of their product, and `T_{order−2}`'s."""
    step, earlier, previous, current = (
        pattern.get_or_compute(k_hop_pattern, hops) for hops in (1, order - 2, order - 1, order)
    )
    lengths = previous.rowptr.diff()[step.source].long()
    left = torch.repeat_interleave(lengths)
    offset = torch.arange(len(left), device=left.device) - (lengths.cumsum(0) - lengths)[left]
    right = previous.rowptr[step.source[left]] + offset
    product = current.find(previous.source[right], step.target[left])
    return left, right, product, current.find(earlier.source, earlier.target)


def _get_values(pattern: Pattern, matrix: Tensor) -> Tensor:
    matrix = matrix.coalesce()
    (target, source), values = matrix.indices(), matrix.values()
    return values.new_zeros(pattern.num_entries).index_copy(0, pattern.find(source, target), values)
