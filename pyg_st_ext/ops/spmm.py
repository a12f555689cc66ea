"""SpMM and SDDMM. The gradient of each is expressed by the two."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import can_run_triton, is_cpu, is_cuda
from pyg_st_ext.ops.config import MAX_CUSPARSE_NUMEL, get_thresholds
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.modes import cast_to_accumulation_dtype
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm_tiles import prefers_tiled_sddmm, prefers_tiled_spmm, supports_tiles


def weighted_sum(matrix: SparseMatrix, x: Tensor) -> Tensor:
    """SpMM: each target receives the weighted sum of its sources' features.

    Shapes:
        With shared weights `[E]`, `x` is `[sources, ...]` and the result `[targets, ...]`. With weights
        `[S, E]`, `x` is `[S, sources, ...]` and the result `[S, targets, ...]`.
    """
    pattern = matrix.pattern
    samples = matrix.weight.shape[:-1]
    leading = (*samples, pattern.num_sources)
    if x.shape[: len(leading)] != leading:
        raise ValueError(f"Expected features whose shape starts with {list(leading)}, got {list(x.shape)}.")
    channels = x.shape[len(leading) :]
    if len(channels) == 1:
        return spmm(matrix, x, False)
    return spmm(matrix, x.reshape(*leading, prod(channels)), False).view(*samples, pattern.num_targets, *channels)


def edge_dot(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    """SDDMM: for each entry, the dot product of its source's and its target's features, in float32 or wider.

    Shapes:
        `[sources, C]` and `[targets, C]` give `[E]`; `[S, sources, C]` and `[S, targets, C]` give `[S, E]`.
    """
    samples = at_source.shape[:-2]
    expected = [(*samples, nodes, *at_source.shape[-1:]) for nodes in (pattern.num_sources, pattern.num_targets)]
    if len(samples) > 1 or [at_source.shape, at_target.shape] != expected:
        raise ValueError(
            f"Expected features [(S,) {pattern.num_sources}, C] and [(S,) {pattern.num_targets}, C], "
            f"got {list(at_source.shape)} and {list(at_target.shape)}."
        )
    return sddmm(pattern, at_source, at_target)


def compute_spmm(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    pattern = matrix.pattern
    source, target = (pattern.target, pattern.source) if transpose else (pattern.source, pattern.target)
    row_count = pattern.num_sources if transpose else pattern.num_targets
    messages = matrix.weight.to(x.dtype).unsqueeze(-1) * x.index_select(-2, source)
    return messages.new_zeros(*x.shape[:-2], row_count, x.size(-1)).index_add(-2, target.long(), messages)


def compute_sddmm(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    sources = cast_to_accumulation_dtype(at_source).index_select(-2, pattern.source)
    return (sources * at_target.index_select(-2, pattern.target)).sum(-1)


def _compute_spmm_gradient(
    needs_grad: Sequence[bool], grad_output: Tensor, matrix: SparseMatrix, x: Tensor, transpose: bool, _: Tensor
) -> tuple[Tensor | None, ...]:
    operands = (grad_output, x) if transpose else (x, grad_output)
    return (
        sddmm(matrix.pattern, *operands) if needs_grad[0] else None,
        spmm(matrix, grad_output, not transpose) if needs_grad[1] else None,
    )


def _compute_sddmm_gradient(
    needs_grad: Sequence[bool], grad_output: Tensor, pattern: Pattern, at_source: Tensor, at_target: Tensor, _: Tensor
) -> tuple[Tensor | None, ...]:
    matrix = SparseMatrix(pattern, grad_output)
    return (
        None,
        spmm(matrix, at_target, True) if needs_grad[1] else None,
        spmm(matrix, at_source, False) if needs_grad[2] else None,
    )


def prefers_dense_product(element_count: int, x: Tensor, column_count: int) -> bool:
    """Whether a dense matrix of `element_count` elements should multiply `column_count` columns of `x`."""
    thresholds = get_thresholds(x)
    if element_count > thresholds.max_dense_elements or element_count * column_count > thresholds.max_dense_work:
        return False
    # 0 · NaN would reach nodes that are not neighbors. Checking the values would synchronize with an accelerator, so
    # there the dense kernel runs only under autograd, where one such value makes every weight gradient NaN anyway.
    return bool(x.detach().sum().isfinite()) if is_cpu(x) else torch.is_grad_enabled()


def _prefers_dense_spmm(matrix: SparseMatrix, x: Tensor, _: bool) -> bool:
    return prefers_dense_product(matrix.pattern.num_targets * matrix.pattern.num_sources, x, _count_columns(x))


def _prefers_dense_sddmm(pattern: Pattern, at_source: Tensor, _: Tensor) -> bool:
    element_count = pattern.num_targets * pattern.num_sources
    # Each sample has its own dense result.
    is_small = at_source.shape[:-2].numel() * element_count <= get_thresholds(at_source).max_dense_scores
    return is_small and prefers_dense_product(element_count, at_source, _count_columns(at_source))


def _count_columns(x: Tensor) -> int:
    return x.shape[:-2].numel() * x.size(-1)


def _supports_csr(matrix: SparseMatrix, x: Tensor, _: bool) -> bool:
    """cuSPARSE takes one dtype and 32-bit offsets, and its sums are not deterministic."""
    return (
        (x.is_cuda or x.is_cpu)
        and matrix.weight.dim() == 1
        and matrix.weight.dtype == x.dtype
        and x.dtype in (torch.float32, torch.float64)
        and 0 < x.numel() < 2**30
        and matrix.pattern.num_entries > 0
        and not torch.are_deterministic_algorithms_enabled()
    )


def _prefers_triton_spmm(matrix: SparseMatrix, x: Tensor, transpose: bool) -> bool:
    return can_run_triton(x) and (x.numel() > MAX_CUSPARSE_NUMEL or not _supports_csr(matrix, x, transpose))


spmm = Operator(
    "spmm",
    compute_spmm,
    gradient=_compute_spmm_gradient,
    should_save=lambda matrix, x, transpose: (True, matrix.weight.requires_grad, False, False),
    autocast=True,
)
spmm.register("dense", "dense", prefers=_prefers_dense_spmm, differentiation="autograd")
spmm.register(
    "triton",
    "tiled",
    supports=lambda matrix, x, _: supports_tiles(matrix.pattern, x),
    prefers=lambda matrix, x, transpose: prefers_tiled_spmm(matrix.pattern, x, x.size(-1), transpose),
)
spmm.register("triton", "csr", prefers=_prefers_triton_spmm)
spmm.register("torch", "csr", supports=_supports_csr, prefers=lambda matrix, x, transpose: is_cuda(x))
spmm.register("torch", "embedding_bag")

sddmm = Operator(
    "sddmm", compute_sddmm, gradient=_compute_sddmm_gradient, should_save=lambda *_: (False, True, True, False)
)
sddmm.register("dense", "dense", prefers=_prefers_dense_sddmm, differentiation="autograd")
sddmm.register(
    "triton",
    "tiled",
    supports=lambda pattern, x, other: supports_tiles(pattern, x) and x.dtype == other.dtype,
    prefers=lambda pattern, x, _: prefers_tiled_sddmm(pattern, x, x.size(-1)),
)
sddmm.register("triton", "coo")
sddmm.register("torch", "sampled_addmm", supports=lambda pattern, at_source, _: at_source.is_cpu or at_source.is_cuda)
sddmm.register("torch", "chunked_gather")
