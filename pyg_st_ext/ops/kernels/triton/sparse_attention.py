"""Softmax attention over a pattern, storing no scores. Features are `[positions, S, heads, d]`.

A program takes one row and a block of heads, which are adjacent in memory. The backward pass recomputes each
weight from its row's log-sum-exp: by target for the queries, and by source for the keys and values.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.kernels.triton.attention_layout import get_pitched_rows, name_pitches
from pyg_st_ext.ops.kernels.triton.launching import TILE_NUMEL, get_row_stages, launch_kernel
from pyg_st_ext.ops.kernels.triton.spmm import sum_segments
from pyg_st_ext.ops.modes import get_accumulation_dtype
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix


def sparse_attention(bias: SparseMatrix, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and as residuals the output and each row's log-sum-exp, `[targets, S, heads]`."""
    rowptrs = get_row_stages(bias.pattern)
    sides, pitches = zip(*map(get_pitched_rows, (query, key, value)), strict=True)
    inputs: list[Any] = [bias.pattern.source, bias.pattern.target, bias.weight.contiguous(), *sides]
    for rowptr in rowptrs:
        out = _allocate_rows(rowptr, query, is_final=rowptr is rowptrs[-1])
        logsumexp = out.new_empty(out.shape[:3], dtype=get_accumulation_dtype(out.dtype))
        _launch_rows(_attention_kernel, pitches, out, logsumexp, rowptr, *inputs)
        inputs = [None, None, None, None, logsumexp, out]
        pitches = (0, 0, out.shape[2:].numel())
    return out.detach(), out, logsumexp


def sparse_attention_backward(
    _: Sequence[bool], grad_output: Tensor, bias: SparseMatrix, *tensors: Tensor
) -> tuple[Tensor | None, ...]:
    query, key, value, out, logsumexp = tensors
    sides, pitches = zip(*map(get_pitched_rows, (query, key, value, grad_output)), strict=True)
    mean = torch.empty_like(logsumexp)

    def compute_gradients(pattern: Pattern, weight_index: Tensor | None) -> list[Tensor]:
        first, *later = get_row_stages(pattern)
        segments = [_allocate_rows(first, query, is_final=not later) for _ in range(1 if weight_index is None else 2)]
        entries = first, pattern.source, pattern.target, bias.weight.contiguous(), weight_index
        grad_value = None if weight_index is None else segments[1]
        _launch_rows(
            _attention_backward_kernel, pitches, segments[0], grad_value, *entries, *sides, out, logsumexp, mean
        )
        sums = (sum_segments(later, segment.flatten(1), query.dtype) for segment in segments)
        return [total.view(pattern.num_targets, *query.shape[1:]) for total in sums]

    grad_query = compute_gradients(bias.pattern, None)
    return None, *grad_query, *compute_gradients(bias.pattern.transposed, bias.pattern.by_source)


def _allocate_rows(rowptr: Tensor, like: Tensor, is_final: bool) -> Tensor:
    dtype = like.dtype if is_final else get_accumulation_dtype(like.dtype)
    return like.new_empty(rowptr.size(0) - 1, *like.shape[1:], dtype=dtype)


def _launch_rows(kernel: Any, pitches: Sequence[int], out: Tensor, *arguments: Tensor | None) -> None:
    rows, samples, heads, width = out.shape
    padded = triton.next_power_of_2(width)
    block = max(1, TILE_NUMEL // 2 // padded)
    constants = {"WIDTH": width, "SCALE": width**-0.5, "HEADS": heads, "BLOCK": block, "PADDED": padded}
    program_count = rows * triton.cdiv(samples * heads, block)
    launch_kernel(kernel, program_count, out, *arguments, rows, samples, **constants, **name_pitches(kernel, pitches))


@triton.jit
def _locate_tile(
    rows: tl.tensor,
    samples: tl.tensor,
    WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> tl.tuple:
    """Return this program's row, its indices into `S · heads`, their samples and channels, and the mask of those."""
    program = tl.program_id(0).to(tl.int64)
    head = program // rows * BLOCK + tl.arange(0, BLOCK)
    channel = tl.arange(0, PADDED)[None, :]
    sample = (head // HEADS)[:, None]
    return (
        program % rows,
        head,
        sample,
        (head % HEADS)[:, None] * WIDTH + channel,
        (sample < samples) & (channel < WIDTH),
    )


@triton.jit
def _attention_kernel(
    out: tl.tensor,
    logsumexp: tl.tensor,
    rowptr: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    bias: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
    QUERY_PITCH: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """Without `query` it merges the segments of hubs' rows, with log-sum-exps `key` and outputs `value`."""
    row, head, sample, channel, mask = _locate_tile(rows, samples, WIDTH, HEADS, BLOCK, PADDED)
    heads = tl.cast(samples, tl.int64) * HEADS
    entry = tl.load(rowptr + row).to(tl.int64)
    stop = tl.load(rowptr + row + 1)
    if query is not None:
        own = tl.load(target + entry, entry < stop, 0).to(tl.int64)
        q = tl.load(query + (own * samples + sample) * QUERY_PITCH + channel, mask, 0).to(ACC_DTYPE)
        q *= tl.full((), SCALE, ACC_DTYPE)
    result = tl.zeros((BLOCK, PADDED), ACC_DTYPE)
    total = tl.zeros((BLOCK,), ACC_DTYPE)
    row_max = tl.full((BLOCK,), float("-inf"), ACC_DTYPE)
    while entry < stop:
        if query is None:
            node = entry
            score = tl.load(key + node * heads + head, head < heads, 0)
        else:
            node = tl.load(source + entry).to(tl.int64)
            k = tl.load(key + (node * samples + sample) * KEY_PITCH + channel, mask, 0).to(ACC_DTYPE)
            score = tl.sum(q * k, axis=1) + tl.load(bias + entry).to(ACC_DTYPE)
        v = tl.load(value + (node * samples + sample) * VALUE_PITCH + channel, mask, 0).to(ACC_DTYPE)
        next_max = tl.maximum(row_max, score)
        rescale = tl.exp(row_max - next_max)
        weight = tl.exp(score - next_max)
        result = result * rescale[:, None] + weight[:, None] * v
        total = total * rescale + weight
        row_max = next_max
        entry += 1
    total = tl.where(total == 0, 1, total)
    offsets = (row * samples + sample) * HEADS * WIDTH + channel
    tl.store(out + offsets, (result / total[:, None]).to(out.dtype.element_ty), mask)
    tl.store(logsumexp + row * heads + head, row_max + tl.log(total), head < heads)


@triton.jit
def _attention_backward_kernel(
    out: tl.tensor,
    grad_value: tl.tensor,
    rowptr: tl.tensor,
    others: tl.tensor,
    owners: tl.tensor,
    bias: tl.tensor,
    bias_index: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad_output: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    mean: tl.tensor,
    rows: tl.tensor,
    samples: tl.tensor,
    QUERY_PITCH: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    GRAD_PITCH: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """Rows are targets and `out` is the queries' gradient; or, with `grad_value`, sources and the keys'.

    The pass by targets writes `mean`, the weighted mean of the weights' gradients, for the pass by sources.
    """
    row, head, sample, channel, mask = _locate_tile(rows, samples, WIDTH, HEADS, BLOCK, PADDED)
    heads = tl.cast(samples, tl.int64) * HEADS
    scale = tl.full((), SCALE, ACC_DTYPE)
    entry = tl.load(rowptr + row).to(tl.int64)
    stop = tl.load(rowptr + row + 1)
    own = tl.load(owners + entry, entry < stop, 0).to(tl.int64)
    own_row = own * samples + sample
    if grad_value is None:
        q = tl.load(query + own_row * QUERY_PITCH + channel, mask, 0).to(ACC_DTYPE)
        grad = tl.load(grad_output + own_row * GRAD_PITCH + channel, mask, 0).to(ACC_DTYPE)
        row_mean = tl.sum(grad * tl.load(output + own_row * HEADS * WIDTH + channel, mask, 0).to(ACC_DTYPE), axis=1)
        row_logsumexp = tl.load(logsumexp + own * heads + head, head < heads, 0)
        # The segments of a hub all store the same value.
        tl.store(mean + own * heads + head, row_mean, head < tl.where(entry < stop, heads, 0))
    else:
        k = tl.load(key + own_row * KEY_PITCH + channel, mask, 0).to(ACC_DTYPE)
        v = tl.load(value + own_row * VALUE_PITCH + channel, mask, 0).to(ACC_DTYPE)
    grad_first = tl.zeros((BLOCK, PADDED), ACC_DTYPE)
    grad_second = tl.zeros((BLOCK, PADDED), ACC_DTYPE)
    while entry < stop:
        other = tl.load(others + entry).to(tl.int64)
        other_row = other * samples + sample
        if grad_value is None:
            k = tl.load(key + other_row * KEY_PITCH + channel, mask, 0).to(ACC_DTYPE)
            v = tl.load(value + other_row * VALUE_PITCH + channel, mask, 0).to(ACC_DTYPE)
            offset = tl.load(bias + entry)
        else:
            q = tl.load(query + other_row * QUERY_PITCH + channel, mask, 0).to(ACC_DTYPE)
            grad = tl.load(grad_output + other_row * GRAD_PITCH + channel, mask, 0).to(ACC_DTYPE)
            row_mean = tl.load(mean + other * heads + head, head < heads, 0)
            row_logsumexp = tl.load(logsumexp + other * heads + head, head < heads, 0)
            offset = tl.load(bias + tl.load(bias_index + entry))
        weight = tl.exp(tl.sum(q * k, axis=1) * scale + offset.to(ACC_DTYPE) - row_logsumexp)
        grad_first += (weight * (tl.sum(grad * v, axis=1) - row_mean))[:, None] * (k if grad_value is None else q)
        grad_second += weight[:, None] * grad
        entry += 1
    offsets = (row * samples + sample) * HEADS * WIDTH + channel
    tl.store(out + offsets, (grad_first * scale).to(out.dtype.element_ty), mask)
    if grad_value is not None:
        tl.store(grad_value + offsets, grad_second.to(out.dtype.element_ty), mask)
