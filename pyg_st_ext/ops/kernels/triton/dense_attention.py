"""FlashAttention (Dao, ICLR 2024) for narrow or unaligned heads and short sequences, with no padding in memory.

Features are `[G, positions, S, heads, d]`. A program takes a block of one head's positions, and holds their channels
as a tuple of tiles, so that a width of 38 is computed as 32 + 16 and not as 64.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops import config
from pyg_st_ext.ops.kernels.triton.attention_layout import get_pitched_rows, name_pitches
from pyg_st_ext.ops.kernels.triton.launching import launch_kernel

MMA_ROWS = 16
RUNTIME_SIZES = ["own_count", "other_count", "inner_count", "bias_stride"]


def flash(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output, and as residuals the output and the log-sum-exps `[S, heads, queries]`."""
    out, logsumexp = _run_forward(query[None], key[None], value[None], bias)
    return out[0].detach(), out[0], logsumexp


def flash_backward(
    _: Sequence[bool],
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *residuals: Tensor,
) -> list[Tensor]:
    grads = [x.new_empty(x.shape) for x in (query, key, value)]
    _run_backward(grads, [x[None] for x in (query, key, value, grad_output)], bias, *residuals)
    return grads


def packed_flash(qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = qkv.unbind(3)
    out, logsumexp = _run_forward(query, key, value, None)
    return out.detach(), out, logsumexp


def packed_flash_backward(_: Sequence[bool], grad_output: Tensor, qkv: Tensor, *residuals: Tensor) -> list[Tensor]:
    grad = qkv.new_empty(qkv.shape)
    _run_backward(grad.unbind(3), [*qkv.unbind(3), grad_output], None, *residuals)
    return [grad]


def _run_forward(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    outer_count, query_count, inner_count, heads, _ = query.shape
    out = query.new_empty(query.shape)
    logsumexp = query.new_empty(outer_count * inner_count, heads, query_count, dtype=torch.float32)
    rows, pitches = zip(*map(get_pitched_rows, (query, key, value)), strict=True)
    _launch_blocks(_flash_kernel, query, key, bias, out, logsumexp, *rows, pitches=pitches, by_keys=False)
    return out, logsumexp


def _run_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], bias: Tensor | None, out: Tensor, logsumexp: Tensor
) -> None:
    """Write the gradients of the query, the key and the value. `inputs` are those three and the output's gradient."""
    query, key = inputs[:2]
    q, k, v, grad_output = map(get_pitched_rows, inputs)

    def launch_pass(own: Tensor, other: Tensor, outputs: list[Any], *operands: tuple[Tensor, int]) -> None:
        rows, pitches = zip(*operands, strict=True)
        arguments = *outputs, logsumexp, *rows
        grad_pitch = outputs[0].stride(-3)
        _launch_blocks(
            _flash_backward_kernel,
            own,
            other,
            bias,
            *arguments,
            pitches=(*pitches, grad_pitch),
            by_keys=outputs[1] is not None,
        )

    if max(query.size(1), key.size(1)) <= MMA_ROWS:
        launch_pass(key, query, [grads[1], grads[2], grads[0], None, None], k, v, q, grad_output)
    else:
        mean = torch.empty_like(logsumexp)
        launch_pass(query, key, [grads[0], None, None, out, mean], q, grad_output, k, v)
        launch_pass(key, query, [grads[1], grads[2], None, None, mean], k, v, q, grad_output)


def _launch_blocks(
    kernel: Any, own: Tensor, other: Tensor, bias: Tensor | None, *arguments: Any, pitches: Sequence[int], by_keys: bool
) -> None:
    """Launch a program for each block of the positions of `own`, which iterates over those of `other`."""
    outer_count, own_count, inner_count, heads, width = own.shape
    is_short = max(own_count, other.size(1)) <= MMA_ROWS
    block_m, block_n = (MMA_ROWS, MMA_ROWS) if is_short else config.FLASH_BLOCK_SHAPE
    # With full blocks or a pipeline, these cases would spill registers.
    is_wide = width > config.MAX_FLASH_FULL_BLOCK_WIDTH
    if is_wide and (bias is not None or kernel is _flash_backward_kernel):
        block_n = MMA_ROWS
    is_exact = own.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    launch_kernel(
        kernel,
        outer_count * inner_count * heads * triton.cdiv(own_count, block_m),
        *arguments,
        None if bias is None else bias.contiguous(),
        *(own_count, other.size(1), inner_count, 0 if bias is None or len(bias) == 1 else bias.shape[1:].numel()),
        **name_pitches(kernel, pitches),
        HEADS=heads,
        WIDTH=width,
        SCALE=width**-0.5,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        IS_SHORT=is_short,
        IS_EXACT=is_exact,
        num_warps=block_m // MMA_ROWS,
        num_stages=1 if is_short or (is_wide and by_keys) else config.FLASH_STAGES,
    )


@triton.jit
def _locate_block(own_count: tl.tensor, HEADS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """Return this program's sample, head and positions."""
    block_count = (own_count - 1) // BLOCK_M + 1
    sequence = tl.program_id(0) // block_count
    start = (tl.program_id(0) % block_count).to(tl.int64) * BLOCK_M
    return sequence // HEADS, (sequence % HEADS).to(tl.int64), start.to(tl.int32) + tl.arange(0, BLOCK_M)


@triton.jit
def _locate_rows(sample: tl.tensor, position: tl.tensor, count: tl.tensor, inner_count: tl.tensor) -> tl.tensor:
    first_row = (sample // inner_count).to(tl.int64) * count * inner_count + sample % inner_count
    return first_row + position.to(tl.int64) * inner_count


@triton.jit
def _load_tiles(x: tl.tensor, offset: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    tiles = ()
    for start in tl.static_range(0, WIDTH, 32):
        channel = (start + tl.arange(0, 16 if WIDTH - start <= 16 else 32))[None, :]
        tiles += (tl.load(x + offset[:, None] + channel, mask[:, None] & (channel < WIDTH), 0),)  # type: ignore[assignment]
    return tiles


@triton.jit
def _store_tiles(x: tl.tensor, offset: tl.tensor, mask: tl.tensor, tiles: tl.tuple, WIDTH: tl.constexpr) -> None:
    for index in tl.static_range(len(tiles)):
        channel = (32 * index + tl.arange(0, tiles[index].shape[1]))[None, :]
        tl.store(x + offset[:, None] + channel, tiles[index].to(x.dtype.element_ty), mask[:, None] & (channel < WIDTH))


@triton.jit
def _create_zero_tiles(like: tl.tuple, ACC_DTYPE: tl.constexpr) -> tl.tuple:
    return [tl.zeros(tile.shape, ACC_DTYPE) for tile in like]


@triton.jit
def _scale_tiles(tiles: tl.tuple, factor: tl.tensor) -> tl.tuple:
    return [tile * factor for tile in tiles]


@triton.jit
def _exp(x: tl.tensor) -> tl.tensor:
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * 1.4426950408889634)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _add_product(total: tl.tensor, left: tl.tensor, right: tl.tensor, IS_EXACT: tl.constexpr) -> tl.tensor:
    """Three TF32 products have the accuracy of float32. Triton's "tf32x3" also handles infinite operands, whose
    softmax is NaN anyway, and spills registers for that."""
    if IS_EXACT:
        left_high = _round_to_tf32(left)
        right_high = _round_to_tf32(right)
        total = tl.dot(left - left_high, right_high, total, input_precision="tf32")
        total = tl.dot(left_high, right - right_high, total, input_precision="tf32")
        left = left_high
        right = right_high
    return tl.dot(left, right, total, input_precision="tf32")


@triton.jit
def _compute_dots(left: tl.tuple, right: tl.tuple, IS_EXACT: tl.constexpr) -> tl.tensor:
    """Return `left @ rightᵀ`."""
    total = tl.zeros((left[0].shape[0], right[0].shape[0]), tl.float32)
    for index in tl.static_range(len(left)):
        total = _add_product(total, left[index], tl.trans(right[index]), IS_EXACT)
    return total


@triton.jit
def _add_products(totals: tl.tuple, weight: tl.tensor, tiles: tl.tuple, IS_EXACT: tl.constexpr) -> tl.tuple:
    """Return `totals + weight @ tiles`."""
    sums = ()
    for index in tl.static_range(len(tiles)):
        if IS_EXACT:
            # Tensor cores truncate their sums, which would bias a long one.
            product = _add_product(tl.zeros(totals[index].shape, tl.float32), weight, tiles[index], IS_EXACT)
            sums += (totals[index] + product,)  # type: ignore[assignment]
        else:
            sums += (_add_product(totals[index], weight.to(tiles[index].dtype), tiles[index], IS_EXACT),)  # type: ignore[assignment]
    return sums


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _flash_kernel(
    out: tl.tensor,
    logsumexp: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    bias: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    inner_count: tl.tensor,
    bias_stride: tl.tensor,
    QUERY_PITCH: tl.constexpr,
    KEY_PITCH: tl.constexpr,
    VALUE_PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_SHORT: tl.constexpr,
    IS_EXACT: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    sample, head, own = _locate_block(own_count, HEADS, BLOCK_M)
    own_row = _locate_rows(sample, own, own_count, inner_count)
    own_mask = own < own_count
    q = _load_tiles(query, own_row * QUERY_PITCH + head * WIDTH, own_mask, WIDTH)
    result = _create_zero_tiles(q, ACC_DTYPE)
    total = tl.zeros((BLOCK_M,), ACC_DTYPE)
    # Finite, so that a block whose keys are all masked has weights of 0.
    row_max = tl.full((BLOCK_M,), -3.4028234e38, ACC_DTYPE)
    for start in range(0, 1 if IS_SHORT else other_count, BLOCK_N):
        other = start + tl.arange(0, BLOCK_N)
        other_row = _locate_rows(sample, other, other_count, inner_count)
        other_mask = other < other_count
        k = _load_tiles(key, other_row * KEY_PITCH + head * WIDTH, other_mask, WIDTH)
        v = _load_tiles(value, other_row * VALUE_PITCH + head * WIDTH, other_mask, WIDTH)
        score = _compute_dots(q, k, IS_EXACT) * SCALE
        if bias is not None:
            address = (
                bias + sample.to(tl.int64) * bias_stride + own[:, None].to(tl.int64) * other_count + other[None, :]
            )
            score += tl.load(address, own_mask[:, None] & other_mask[None, :], float("-inf")).to(ACC_DTYPE)
        else:
            score = tl.where(other_mask[None, :], score, float("-inf"))
        next_max = tl.maximum(row_max, tl.max(score, axis=1))
        rescale = _exp(row_max - next_max)
        weight = _exp(score - next_max[:, None])
        result = _add_products(_scale_tiles(result, rescale[:, None]), weight, v, IS_EXACT)
        total = total * rescale + tl.sum(weight, axis=1)
        row_max = next_max
    total = tl.where(total == 0, 1, total)
    _store_tiles(out, (own_row * HEADS + head) * WIDTH, own_mask, _scale_tiles(result, 1 / total[:, None]), WIDTH)
    tl.store(logsumexp + (sample.to(tl.int64) * HEADS + head) * own_count + own, row_max + tl.log(total), own_mask)


@triton.jit(do_not_specialize=RUNTIME_SIZES)
def _flash_backward_kernel(
    grad_own: tl.tensor,
    grad_value: tl.tensor,
    grad_other: tl.tensor,
    out: tl.tensor,
    mean: tl.tensor,
    logsumexp: tl.tensor,
    own_first: tl.tensor,
    own_second: tl.tensor,
    other_first: tl.tensor,
    other_second: tl.tensor,
    bias: tl.tensor,
    own_count: tl.tensor,
    other_count: tl.tensor,
    inner_count: tl.tensor,
    bias_stride: tl.tensor,
    OWN_FIRST_PITCH: tl.constexpr,
    OWN_SECOND_PITCH: tl.constexpr,
    OTHER_FIRST_PITCH: tl.constexpr,
    OTHER_SECOND_PITCH: tl.constexpr,
    GRAD_PITCH: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IS_SHORT: tl.constexpr,
    IS_EXACT: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """The own pair is the query and the output's gradient, and the other is the key and the value; with `grad_value`,
    the reverse. The pass by queries writes `mean`, the weighted mean of the weights' gradients, for the pass by keys.
    With `IS_SHORT` one block holds all positions, and the pass by keys also writes `grad_other`, for the queries."""
    sample, head, own = _locate_block(own_count, HEADS, BLOCK_M)
    sequence = sample.to(tl.int64) * HEADS + head
    own_row = _locate_rows(sample, own, own_count, inner_count)
    own_mask = own < own_count
    first = _load_tiles(own_first, own_row * OWN_FIRST_PITCH + head * WIDTH, own_mask, WIDTH)
    second = _load_tiles(own_second, own_row * OWN_SECOND_PITCH + head * WIDTH, own_mask, WIDTH)
    grad_first = _create_zero_tiles(first, ACC_DTYPE)
    grad_second = _create_zero_tiles(first, ACC_DTYPE)
    if grad_value is None:
        output = _load_tiles(out, (own_row * HEADS + head) * WIDTH, own_mask, WIDTH)
        own_mean = tl.zeros((BLOCK_M,), ACC_DTYPE)
        for index in tl.static_range(len(output)):
            own_mean += tl.sum(output[index].to(ACC_DTYPE) * second[index].to(ACC_DTYPE), axis=1)
        tl.store(mean + sequence * own_count + own, own_mean, own_mask)
        own_logsumexp = tl.load(logsumexp + sequence * own_count + own, own_mask, 0)
    for start in range(0, 1 if IS_SHORT else other_count, BLOCK_N):
        other = start + tl.arange(0, BLOCK_N)
        other_row = _locate_rows(sample, other, other_count, inner_count)
        other_mask = other < other_count
        mask = own_mask[:, None] & other_mask[None, :]
        firsts = _load_tiles(other_first, other_row * OTHER_FIRST_PITCH + head * WIDTH, other_mask, WIDTH)
        seconds = _load_tiles(other_second, other_row * OTHER_SECOND_PITCH + head * WIDTH, other_mask, WIDTH)
        score = _compute_dots(first, firsts, IS_EXACT) * SCALE
        if bias is not None:
            if grad_value is None:
                pair = own[:, None].to(tl.int64) * other_count + other[None, :]
            else:
                pair = own[:, None] + other[None, :].to(tl.int64) * own_count
            score += tl.load(bias + sample.to(tl.int64) * bias_stride + pair, mask, float("-inf")).to(ACC_DTYPE)
        else:
            score = tl.where(mask if IS_SHORT else other_mask[None, :], score, float("-inf"))
        if grad_value is None:
            score -= own_logsumexp[:, None]
        else:
            score -= tl.load(logsumexp + sequence * other_count + other, other_mask, 0)[None, :]
        weight = _exp(score)
        if grad_value is not None:
            grad_second = _add_products(grad_second, weight, seconds, IS_EXACT)
        grad_weight = _compute_dots(second, seconds, IS_EXACT)
        if grad_value is None:
            grad_weight -= own_mean[:, None]
        elif not IS_SHORT:
            grad_weight -= tl.load(mean + sequence * other_count + other, other_mask, 0)[None, :]
        else:
            grad_weight -= tl.sum(weight * grad_weight, axis=0)[None, :]
        grad_score = weight * grad_weight
        grad_first = _add_products(grad_first, grad_score, firsts, IS_EXACT)
        if IS_SHORT:
            grad_query = _add_products(_create_zero_tiles(firsts, ACC_DTYPE), tl.trans(grad_score), first, IS_EXACT)
            _store_tiles(
                grad_other, other_row * GRAD_PITCH + head * WIDTH, other_mask, _scale_tiles(grad_query, SCALE), WIDTH
            )
    _store_tiles(grad_own, own_row * GRAD_PITCH + head * WIDTH, own_mask, _scale_tiles(grad_first, SCALE), WIDTH)
    if grad_value is not None:
        _store_tiles(grad_value, own_row * GRAD_PITCH + head * WIDTH, own_mask, grad_second, WIDTH)
