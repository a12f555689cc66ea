"""The softmax over each target's entries: statistics per row, then one pass over the entries."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.kernels.triton.launching import TILE_NUMEL, get_row_stages, launch_kernel
from pyg_st_ext.ops.sparse import Pattern

TILE_ROWS = 32


def edge_softmax(pattern: Pattern, scores: Tensor) -> Tensor:
    maxima = scores = scores.contiguous()
    total: Any = None
    for rowptr in get_row_stages(pattern):
        total, maxima = _reduce_rows(rowptr, maxima, total, exponential=True)
    return _normalize_entries(pattern.target, scores, total, maxima, None)


def edge_softmax_backward(
    _: Sequence[bool], grad_output: Tensor, pattern: Pattern, scores: Tensor | None, output: Tensor
) -> tuple[None, Tensor]:
    first, *later = get_row_stages(pattern)
    total = _reduce_rows(first, output, grad_output, exponential=False)[0]
    for rowptr in later:
        total = _reduce_rows(rowptr, total, None, exponential=False)[0]
    return None, _normalize_entries(pattern.target, output, total, None, grad_output)


def _reduce_rows(rowptr: Tensor, values: Tensor, factors: Tensor | None, exponential: bool) -> tuple[Tensor, Any]:
    rows = rowptr.size(0) - 1
    total = values.new_empty(*values.shape[:-1], rows)
    maxima = torch.empty_like(total) if exponential else None
    program_count = values.shape[:-1].numel() * triton.cdiv(rows, TILE_ROWS)
    args = total, maxima, rowptr, values, factors, rows, values.size(-1)
    launch_kernel(_reduce_rows_kernel, program_count, *args, ROWS=TILE_ROWS, STEP=TILE_NUMEL // TILE_ROWS)
    return total, maxima


def _normalize_entries(target: Tensor, values: Tensor, total: Tensor, maxima: Any, grad: Tensor | None) -> Tensor:
    out = torch.empty_like(values)
    program_count = values.shape[:-1].numel() * triton.cdiv(values.size(-1), TILE_NUMEL)
    args = out, target, values, total, maxima, grad, total.size(-1), values.size(-1)
    launch_kernel(_normalize_entries_kernel, program_count, *args, ENTRIES=TILE_NUMEL)
    return out


@triton.jit
def _reduce_rows_kernel(
    total: tl.tensor,
    maxima: tl.tensor,
    rowptr: tl.tensor,
    values: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """Each row's `Σ factor · value`; or, with `maxima`, its largest value `m` and `Σ factor · exp(value − m)`."""
    program, row_blocks = tl.program_id(0).to(tl.int64), (rows - 1) // ROWS + 1
    sample, row = program // row_blocks, program % row_blocks * ROWS + tl.arange(0, ROWS)
    start = tl.load(rowptr + row, mask=row < rows, other=0).to(tl.int64)
    length = (tl.load(rowptr + row + 1, mask=row < rows, other=0) - start).to(tl.int32)
    row_sum, row_max = tl.zeros((ROWS,), dtype=ACC_DTYPE), tl.full((ROWS,), float("-inf"), dtype=ACC_DTYPE)
    max_length, step = tl.max(length), 0
    while step < max_length:
        offset = (step + tl.arange(0, STEP))[None, :]
        entry, mask = (sample * entries + start)[:, None] + offset, offset < length[:, None]
        if maxima is None:
            term = tl.load(values + entry, mask=mask, other=0)
        else:
            term = tl.load(values + entry, mask=mask, other=float("-inf"))
            next_max = tl.maximum(row_max, tl.max(term, axis=1))
            shift = tl.where(next_max == float("-inf"), 0, next_max)
            row_sum *= tl.exp(row_max - shift)
            term, row_max = tl.exp(term - shift[:, None]), next_max
        if factors is not None:
            term *= tl.load(factors + entry, mask=mask, other=0).to(ACC_DTYPE)
        row_sum += tl.sum(term, axis=1)
        step += STEP
    tl.store(total + sample * rows + row, row_sum, mask=row < rows)
    if maxima is not None:
        tl.store(maxima + sample * rows + row, row_max, mask=row < rows)


@triton.jit
def _normalize_entries_kernel(
    out: tl.tensor,
    target: tl.tensor,
    values: tl.tensor,
    total: tl.tensor,
    maxima: tl.tensor,
    grad_output: tl.tensor,
    rows: tl.tensor,
    entries: tl.tensor,
    ENTRIES: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """The softmax of `values`; or, with the `grad_output` of that softmax in `values`, the gradient of its scores."""
    program, entry_blocks = tl.program_id(0).to(tl.int64), (entries - 1) // ENTRIES + 1
    sample, entry = program // entry_blocks, program % entry_blocks * ENTRIES + tl.arange(0, ENTRIES)
    mask, index = entry < entries, sample * entries + entry
    row = sample * rows + tl.load(target + entry, mask=mask, other=0)
    value, row_sum = tl.load(values + index, mask=mask, other=0), tl.load(total + row, mask=mask, other=1)
    if grad_output is None:
        result = tl.exp(value - tl.load(maxima + row, mask=mask, other=0)) / row_sum
    else:
        result = value * (tl.load(grad_output + index, mask=mask, other=0).to(ACC_DTYPE) - row_sum)
    tl.store(out + index, result, mask=mask)
