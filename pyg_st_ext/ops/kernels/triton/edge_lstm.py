"""All frames of the edge LSTM in one launch. A thread holds one entry, and rows are padded to one length.

Per-entry vectors are tuples of 1-D tensors, so that they stay in that thread's registers.
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.edge_lstm import get_max_row_length, get_rank
from pyg_st_ext.ops.kernels.triton.launching import launch_kernel
from pyg_st_ext.ops.kernels.triton.spmm import csr
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix

MIN_ROW_LENGTH = 16
MIN_THREADS = 128
# One program sums the weight gradients of this many samples. Fixed, because it determines the order of a sum.
BACKWARD_SAMPLES = 4


def edge_lstm(pattern: Pattern, frames: Tensor, weight: Tensor) -> Tensor:
    out = frames.new_empty(len(frames), pattern.num_entries)
    _launch_rows(_edge_lstm_kernel, len(frames), (out,), pattern, frames, weight, STORE_STATES=False)
    return out


def edge_lstm_backward(
    _: Sequence[bool], grad_output: Tensor, pattern: Pattern, frames: Tensor, weight: Tensor, output: Tensor | None
) -> tuple[None, Tensor, Tensor]:
    frames = frames.contiguous()
    states = frames.new_empty(*frames.shape, 2)
    _launch_rows(_edge_lstm_kernel, len(frames), (states,), pattern, frames, weight, STORE_STATES=True)
    sample_blocks = triton.cdiv(len(frames), BACKWARD_SAMPLES)
    grad_frames = frames.new_empty(frames.shape)
    partials = frames.new_empty(sample_blocks, len(weight), pattern.num_entries)
    args = grad_frames, partials, grad_output, states, len(frames)
    _launch_rows(_edge_lstm_backward_kernel, sample_blocks, args, pattern, frames, weight, SAMPLES=BACKWARD_SAMPLES)
    # The transposed product with ones sums the entries of each source.
    ones = frames.new_ones(pattern.num_targets, 1).expand(len(weight), -1, -1)
    grad_weight = csr(SparseMatrix(pattern, partials.sum(0)), ones, True).view(weight.shape)
    return None, grad_frames, grad_weight.to(weight.dtype)


def _launch_rows(
    kernel: Any, count: int, args: Sequence[Any], pattern: Pattern, frames: Tensor, weight: Tensor, **constants: Any
) -> None:
    """Run `count` programs for each block of rows."""
    length = max(MIN_ROW_LENGTH, triton.next_power_of_2(pattern.get_or_compute(get_max_row_length)))
    thread_count = max(MIN_THREADS, length)
    launch_kernel(
        kernel,
        count * triton.cdiv(pattern.num_targets, thread_count // length),
        *(*args, frames.contiguous(), weight.contiguous(), pattern.rowptr, pattern.source),
        *(frames.size(1), pattern.num_entries, pattern.num_targets, pattern.num_sources),
        RANK=get_rank(weight),
        ROWS=thread_count // length,
        LENGTH=length,
        num_warps=thread_count // 32,
        num_stages=1,
        **constants,
    )


@triton.jit
def _locate_entries(rowptr: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, LENGTH: tl.constexpr) -> tl.tuple:
    """Return the program's index among those of its rows, and each thread's entry and mask."""
    program = tl.program_id(0).to(tl.int64)
    row_blocks = (rows - 1) // ROWS + 1
    thread = tl.arange(0, ROWS * LENGTH)
    row = program % row_blocks * ROWS + thread // LENGTH
    entry = tl.load(rowptr + row, mask=row < rows, other=0).to(tl.int64) + thread % LENGTH
    return program // row_blocks, entry, entry < tl.load(rowptr + row + 1, mask=row < rows, other=0)


@triton.jit
def _load_weights(
    address: tl.tensor, mask: tl.tensor, sources: tl.tensor, RANK: tl.constexpr, ACC_DTYPE: tl.constexpr
) -> tl.tuple:
    """Padding has zero weights, so it adds nothing to a row sum."""
    weights: tl.tuple = ()
    for _ in tl.static_range(12 + 10 * RANK):
        weights += (tl.load(address, mask=mask, other=0).to(ACC_DTYPE),)
        address += sources
    return weights


@triton.jit
def _sum_rows(values: tl.tensor, ROWS: tl.constexpr, LENGTH: tl.constexpr) -> tl.tensor:
    """Return the sum of its row for each entry."""
    sums = tl.sum(tl.reshape(values, (ROWS, LENGTH)), axis=1)
    return tl.reshape(tl.broadcast_to(sums[:, None], (ROWS, LENGTH)), (ROWS * LENGTH,))


@triton.jit
def _compute_tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _compute_gates(
    x: tl.tensor, h: tl.tensor, weights: tl.tuple, RANK: tl.constexpr, ROWS: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tuple:
    """Return the features that `weights` multiply, and the four gates after their activations."""
    features: tl.tuple = (x, h, tl.full(x.shape, 1, x.dtype))
    for k in tl.static_range(2 * RANK):
        features += (_sum_rows(features[k // RANK] * weights[12 + 8 * RANK + k], ROWS, LENGTH),)
    gates: tl.tuple = ()
    for gate in tl.static_range(4):
        total = x * weights[gate]
        for k in tl.static_range(1, 3 + 2 * RANK):
            total += features[k] * weights[4 * k + gate]
        gates += (total,)
    return features, tl.sigmoid(gates[0]), tl.sigmoid(gates[1]), _compute_tanh(gates[2]), tl.sigmoid(gates[3])


@triton.jit(do_not_specialize=["frame_count", "entries", "rows", "sources"])
def _edge_lstm_kernel(
    out: tl.tensor,
    frames: tl.tensor,
    weight: tl.tensor,
    rowptr: tl.tensor,
    source: tl.tensor,
    frame_count: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    STORE_STATES: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """Store the last output; or, with `STORE_STATES`, the output and the cell state that each frame reads."""
    sample, entry, mask = _locate_entries(rowptr, rows, ROWS, LENGTH)
    weights = _load_weights(weight + tl.load(source + entry, mask=mask, other=0), mask, sources, RANK, ACC_DTYPE)
    h = tl.zeros((ROWS * LENGTH,), ACC_DTYPE)
    cell_state = tl.zeros((ROWS * LENGTH,), ACC_DTYPE)
    for frame in range(frame_count):
        index = (sample * frame_count + frame) * entries + entry
        if STORE_STATES:
            tl.store(out + 2 * index, h, mask=mask)
            tl.store(out + 2 * index + 1, cell_state, mask=mask)
        x = tl.load(frames + index, mask=mask, other=0)
        _, input_gate, forget_gate, candidate, output_gate = _compute_gates(x, h, weights, RANK, ROWS, LENGTH)
        cell_state = forget_gate * cell_state + input_gate * candidate
        h = output_gate * _compute_tanh(cell_state)
    if not STORE_STATES:
        tl.store(out + sample * entries + entry, h, mask=mask)


@triton.jit
def _backpropagate_gates(
    grad_gates: tl.tuple,
    features: tl.tuple,
    weights: tl.tuple,
    grad_weights: tl.tuple,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
) -> tl.tuple:
    """Return the gradients of `x` and `h`, and `grad_weights` with this frame's share added."""
    grad_features: tl.tuple = ()
    totals: tl.tuple = ()
    for k in tl.static_range(3 + 2 * RANK):
        grad = tl.zeros_like(features[0])
        for gate in tl.static_range(4):
            grad += grad_gates[gate] * weights[4 * k + gate]
            totals += (grad_weights[4 * k + gate] + grad_gates[gate] * features[k],)
        grad_features += (grad,)
    grad_inputs: tl.tuple = ()
    for side in tl.static_range(2):
        grad = grad_features[side]
        for k in tl.static_range(side * RANK, (side + 1) * RANK):
            grad_sum = _sum_rows(grad_features[3 + k], ROWS, LENGTH)
            grad += grad_sum * weights[12 + 8 * RANK + k]
            totals += (grad_weights[12 + 8 * RANK + k] + grad_sum * features[side],)
        grad_inputs += (grad,)
    return grad_inputs[0], grad_inputs[1], totals


@triton.jit(do_not_specialize=["sample_count", "frame_count", "entries", "rows", "sources"])
def _edge_lstm_backward_kernel(
    grad_frames: tl.tensor,
    partials: tl.tensor,
    grad_output: tl.tensor,
    states: tl.tensor,
    sample_count: tl.tensor,
    frames: tl.tensor,
    weight: tl.tensor,
    rowptr: tl.tensor,
    source: tl.tensor,
    frame_count: tl.tensor,
    entries: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    LENGTH: tl.constexpr,
    SAMPLES: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """`partials` receives each entry's weight gradients, summed over the frames of `SAMPLES` samples."""
    sample_block, entry, mask = _locate_entries(rowptr, rows, ROWS, LENGTH)
    weights = _load_weights(weight + tl.load(source + entry, mask=mask, other=0), mask, sources, RANK, ACC_DTYPE)
    grad_weights = (tl.zeros((ROWS * LENGTH,), ACC_DTYPE),) * (12 + 10 * RANK)
    for sample in range(sample_block * SAMPLES, tl.minimum((sample_block + 1) * SAMPLES, sample_count)):
        grad_h = tl.load(grad_output + sample * entries + entry, mask=mask, other=0).to(ACC_DTYPE)
        grad_cell = tl.zeros((ROWS * LENGTH,), ACC_DTYPE)
        for step in range(frame_count):
            index = ((sample + 1) * frame_count - 1 - step) * entries + entry
            x = tl.load(frames + index, mask=mask, other=0)
            h = tl.load(states + 2 * index, mask=mask, other=0)
            cell_state = tl.load(states + 2 * index + 1, mask=mask, other=0)
            features, input_gate, forget_gate, candidate, output_gate = _compute_gates(
                x, h, weights, RANK, ROWS, LENGTH
            )
            activation = _compute_tanh(forget_gate * cell_state + input_gate * candidate)
            grad_cell += grad_h * output_gate * (1 - activation * activation)
            grad_gates = (
                grad_cell * candidate * input_gate * (1 - input_gate),
                grad_cell * cell_state * forget_gate * (1 - forget_gate),
                grad_cell * input_gate * (1 - candidate * candidate),
                grad_h * activation * output_gate * (1 - output_gate),
            )
            grad_x, grad_h, grad_weights = _backpropagate_gates(
                grad_gates, features, weights, grad_weights, RANK, ROWS, LENGTH
            )
            grad_cell *= forget_gate
            tl.store(grad_frames + index, grad_x, mask=mask)
    for k in tl.static_range(12 + 10 * RANK):
        tl.store(partials + (sample_block * (12 + 10 * RANK) + k) * entries + entry, grad_weights[k], mask=mask)
