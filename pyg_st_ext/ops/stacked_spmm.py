"""SpMM with several matrices in one launch, whose results are concatenated along the channels for one GEMM.

The matrices are stacked vertically: row `term · N + node`. Features are `[(S,) N, B, C]`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import can_run_triton, is_cuda
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm import sddmm, spmm
from pyg_st_ext.ops.spmm_tiles import prefers_tiled_sddmm, prefers_tiled_spmm, supports_tiles


def stack_matrices(matrices: Sequence[SparseMatrix]) -> SparseMatrix:
    """Stack matrices of one shape. The weights of all are shared, or those of all are per sample."""
    pattern = matrices[-1].pattern.get_or_compute(_stack_patterns, *(matrix.pattern for matrix in matrices[:-1]))
    return SparseMatrix(pattern, torch.cat([matrix.weight for matrix in matrices], dim=-1))


def _stack_patterns(last: Pattern, *others: Pattern) -> Pattern:
    patterns = [*others, last]
    target = torch.cat([each.target.long() + index * last.num_targets for index, each in enumerate(patterns)])
    source = torch.cat([each.source for each in patterns])
    return Pattern(source, target, last.num_sources, len(patterns) * last.num_targets)


def prefers_one_launch(x: Tensor) -> bool:
    return is_cuda(x) and x.numel() > 0 and can_run_triton(x)


def compute_stacked_spmm(matrix: SparseMatrix, x: Tensor, transpose: bool, num_terms: int) -> Tensor:
    """Map `[(S,) sources, B, C]` to `[(S,) targets, B, num_terms · C]`, or with `transpose` the reverse."""
    if transpose:
        return spmm(matrix, _separate_terms(x, num_terms), True).unflatten(-1, (x.size(-2), x.size(-1) // num_terms))
    terms = spmm(matrix, x.flatten(-2), False).unflatten(-1, x.shape[-2:]).unflatten(-3, (num_terms, -1))
    return terms.movedim(-4, -2).flatten(-2)


def compute_stacked_sddmm(pattern: Pattern, at_source: Tensor, at_target: Tensor, num_terms: int) -> Tensor:
    """`at_target` has the shape of the result of `stacked_spmm`."""
    return sddmm(pattern, at_source.flatten(-2), _separate_terms(at_target, num_terms))


def _separate_terms(x: Tensor, num_terms: int) -> Tensor:
    """Convert `[..., N, B, num_terms · C]` to `[..., num_terms · N, B · C]`."""
    return x.unflatten(-1, (num_terms, -1)).movedim(-2, -4).flatten(-4, -3).flatten(-2)


def _compute_spmm_gradient(
    needs_grad: Sequence[bool],
    grad_output: Tensor,
    matrix: SparseMatrix,
    x: Tensor,
    transpose: bool,
    num_terms: int,
    _: Tensor,
) -> tuple[Tensor | None, ...]:
    operands = (grad_output, x) if transpose else (x, grad_output)
    return (
        stacked_sddmm(matrix.pattern, *operands, num_terms) if needs_grad[0] else None,
        stacked_spmm(matrix, grad_output, not transpose, num_terms) if needs_grad[1] else None,
    )


def _compute_sddmm_gradient(
    needs_grad: Sequence[bool],
    grad_output: Tensor,
    pattern: Pattern,
    at_source: Tensor,
    at_target: Tensor,
    num_terms: int,
    _: Tensor,
) -> tuple[Tensor | None, ...]:
    matrix = SparseMatrix(pattern, grad_output)
    return (
        None,
        stacked_spmm(matrix, at_target, True, num_terms) if needs_grad[1] else None,
        stacked_spmm(matrix, at_source, False, num_terms) if needs_grad[2] else None,
    )


def _prefers_tiles(matrix: SparseMatrix, x: Tensor, transpose: bool, num_terms: int) -> bool:
    return prefers_tiled_spmm(matrix.pattern, x, x.shape[-2:].numel() // (num_terms if transpose else 1), transpose)


stacked_spmm = Operator(
    "stacked_spmm",
    compute_stacked_spmm,
    gradient=_compute_spmm_gradient,
    should_save=lambda matrix, *_: (True, matrix.weight.requires_grad, False, False, False),
    autocast=True,
    module="spmm",
)
stacked_spmm.register(
    "triton",
    "stacked_tiled",
    supports=lambda matrix, x, *_: supports_tiles(matrix.pattern, x),
    prefers=_prefers_tiles,
)
stacked_spmm.register("triton", "stacked_csr")

stacked_sddmm = Operator(
    "stacked_sddmm",
    compute_stacked_sddmm,
    gradient=_compute_sddmm_gradient,
    should_save=lambda *_: (False, True, True, False, False),
    module="sddmm",
)
stacked_sddmm.register(
    "triton",
    "stacked_tiled",
    supports=lambda pattern, x, other, _: supports_tiles(pattern, x) and x.dtype == other.dtype,
    prefers=lambda pattern, x, *_: prefers_tiled_sddmm(pattern, x, x.shape[-2:].numel()),
)
stacked_sddmm.register("triton", "stacked_coo")
