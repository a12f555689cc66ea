"""The polynomial convolution with all of its terms precomputed as one stacked matrix: one SpMM and one GEMM."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext.ops import config
from pyg_st_ext.ops.backends import is_cuda
from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix, to_coo
from pyg_st_ext.ops.spmm_tiles import has_dense_tiles
from pyg_st_ext.ops.stacked_spmm import stacked_spmm


class StackedBasis(NamedTuple):
    """All `p_k(M)`, and all `p_k(M)ᵀ`, each stacked vertically."""

    matrix: SparseMatrix
    transposed: SparseMatrix


class _TooManyPathsError(Exception):
    pass


def get_stacked_basis(basis: Basis) -> StackedBasis | None:
    """Return None if the powers are too dense, as around a hub."""
    return basis.get_or_compute(_stack_basis) if basis.matrices and basis.is_constant else None


def prefers_stacked_basis(basis: Basis, x: Tensor) -> bool:
    if not (is_cuda(x) and basis.num_terms > 1 and basis.is_constant and basis.is_static):
        return False
    if x.size(0) <= config.MAX_LAUNCH_BOUND_NODES:
        return get_stacked_basis(basis) is not None
    is_wide = x.numel() >= config.MIN_TILED_COLUMNS * x.size(0) and x.dtype != torch.float64
    return is_wide and basis.get_or_compute(_has_dense_tiles)


def _has_dense_tiles(basis: Basis) -> bool:
    stacked = get_stacked_basis(basis)
    return stacked is not None and all(has_dense_tiles(matrix.pattern, False) for matrix in stacked)


def _stack_basis(basis: Basis) -> StackedBasis | None:
    like = basis.matrices[0].weight
    node_count = basis.matrices[0].pattern.num_targets

    def multiply(matrix: SparseMatrix, term: Tensor) -> Tensor:
        term = term.coalesce()
        path_count = term.indices()[0].bincount(minlength=node_count)[matrix.pattern.source].sum()
        if path_count > min(config.MAX_PATHS, config.MAX_PATHS_PER_ENTRY * (matrix.pattern.num_entries + node_count)):
            raise _TooManyPathsError
        return torch.sparse.mm(to_coo(matrix.pattern, matrix.weight.double()), term)

    def stack(terms: Sequence[Tensor]) -> SparseMatrix:
        entries = torch.cat([term.coalesce() for term in terms]).coalesce()
        target, source = entries.indices()
        return SparseMatrix(
            Pattern(source, target, node_count, len(entries)), entries.values().to(like.dtype, copy=True)
        )

    nodes = torch.arange(node_count, device=like.device)
    identity = to_coo(Pattern(nodes, nodes, node_count, node_count), like.new_ones(node_count, dtype=torch.float64))
    try:
        terms = basis.expand(identity, multiply)
    except _TooManyPathsError:
        return None
    return StackedBasis(stack(terms), stack([term.t() for term in terms]))


def transpose_weight(weight: Tensor) -> Tensor:
    """Convert `[terms, in, out]` to `[in, terms · out]`, as the backward pass reads it."""
    return weight.transpose(0, 1).flatten(1)


def stacked(
    basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None, transposed_weight: Tensor | None = None
) -> Tensor:
    """The kernel of `polynomial_conv`. A caller with many steps passes `transpose_weight(weight)`."""
    matrices = get_stacked_basis(basis)
    assert matrices is not None
    # Saving the terms is cheaper than expanding a gradient that is much wider.
    saves_terms = weight.size(2) > config.MAX_GRADIENT_EXPANSION * weight.size(1)
    rows = x.reshape(x.size(0), -1, x.size(-1))
    convolve = compute_stacked_conv if saves_terms else stacked_conv
    out = convolve(matrices.matrix, matrices.transposed, rows, weight, bias, transposed_weight)
    return out.view(*x.shape[:-1], weight.size(2))


def compute_stacked_conv(
    matrix: SparseMatrix,
    transposed: SparseMatrix,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed_weight: Tensor | None,
) -> Tensor:
    """`x` is `[N, B, in]`, and `weight` `[terms, in, out]`. Only the gradient reads the transposed arguments."""
    return functional.linear(stacked_spmm(matrix, x, False, weight.size(0)), weight.flatten(0, 1).T, bias)


def forward_only(*args: Any) -> Tensor:
    # Autograd forbids in-place changes to an output that is a view.
    return compute_stacked_conv(*args).detach()


def _compute_gradient(
    needs_grad: Sequence[bool],
    grad_output: Tensor,
    matrix: SparseMatrix,
    transposed: SparseMatrix,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposed_weight: Tensor | None,
    _: Tensor,
) -> tuple[Tensor | None, ...]:
    """Expanding `grad_output` on the transposed graph needs none of the forward pass's terms."""
    num_terms, in_channels, out_channels = weight.shape
    grad_terms = stacked_spmm(transposed, grad_output, False, num_terms).flatten(0, 1)
    grad_x = grad_weight = None
    if needs_grad[2]:
        # A second derivative must reach `weight`.
        if transposed_weight is None or torch.is_grad_enabled():
            transposed_weight = transpose_weight(weight)
        grad_x = (grad_terms @ transposed_weight.T).view(x.shape)
    if needs_grad[3]:
        grad_weight = (x.flatten(0, 1).T @ grad_terms).view(in_channels, num_terms, out_channels).transpose(0, 1)
    return None, None, grad_x, grad_weight, grad_output.sum((0, 1)) if needs_grad[4] else None


stacked_conv = Operator(
    "stacked_conv",
    compute_stacked_conv,
    gradient=_compute_gradient,
    should_save=lambda *_: (False, False, True, True, False, True, False),
)
stacked_conv.register("torch", forward_only)
