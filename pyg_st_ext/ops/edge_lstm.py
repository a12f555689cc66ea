"""An LSTM with a scalar state per entry of a pattern. The entries of a row interact through sums of rank `r`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops import config
from pyg_st_ext.ops.backends import backend_setting, can_run_triton
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.graph_lstm import lstm_update
from pyg_st_ext.ops.library import NAMESPACE
from pyg_st_ext.ops.modes import get_accumulation_dtype, is_compiling, is_exporting
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm import sddmm, spmm


def run_edge_lstm(pattern: Pattern, frames: Tensor, weight: Tensor) -> Tensor:
    """Call `edge_lstm`. Where its kernel cannot run, the compiler traces and fuses the native form instead."""
    is_custom_op = not is_compiling() or (
        not is_exporting() and can_run_triton(frames) and _supports_triton(pattern, frames, weight)
    )
    return (edge_lstm if is_custom_op else compute_edge_lstm)(pattern, frames, weight)


def compute_edge_lstm(pattern: Pattern, frames: Tensor, weight: Tensor) -> Tensor:
    """Map `[B, frames, E]` to the last output, `[B, E]`.

    `weight` is `[12 + 10 r, sources]`. It has four rows, one per gate, for each of `x`, `h`, 1, the `r` row sums of `x`
    and the `r` row sums of `h`. The factors of those `2 r` sums follow.
    """
    rank = get_rank(weight)
    batch_size = frames.size(0)
    diagonals, factors, *sum_factors = weight.split([12, 8 * rank, rank, rank])
    w, u, b = diagonals.index_select(1, pattern.source)[:, None].chunk(3)
    factors = factors.unflatten(0, (2 * rank, 4)).permute(1, 2, 0)[:, None].repeat(1, batch_size, 1, 1).flatten(0, 1)
    Gamma, Lambda = (factor.T.contiguous().expand(batch_size, -1, -1) for factor in sum_factors)
    h = cell_state = torch.zeros_like(frames[:, 0])
    for x in frames.unbind(1):
        sums = [spmm(SparseMatrix(pattern, x), Gamma, False), spmm(SparseMatrix(pattern, h), Lambda, False)]
        mixed = sddmm(pattern, factors, torch.cat(sums, dim=2).repeat(4, 1, 1)).unflatten(0, (4, batch_size))
        gates = (mixed + b).addcmul(w, x).addcmul(u, h)
        h, cell_state = lstm_update(gates.transpose(0, 1).flatten(1), cell_state, None)
    return h


def get_rank(weight: Tensor) -> int:
    return (weight.size(0) - 12) // 10


def get_max_row_length(pattern: Pattern) -> int:
    return int(pattern.rowptr.diff().max())


def _supports_triton(pattern: Pattern, frames: Tensor, weight: Tensor) -> bool:
    """A thread keeps one entry's weights and their gradients in registers, and a row must fit one thread block."""
    return (
        frames.numel() > 0
        and frames.dtype == get_accumulation_dtype(weight.dtype)
        and weight.size(0) * frames.element_size() <= config.MAX_EDGE_LSTM_WEIGHT_BYTES
        and pattern.get_or_compute(get_max_row_length) <= config.MAX_EDGE_LSTM_ROW
    )


def _compute_gradient(
    needs_grad: Sequence[bool], grad_output: Tensor, pattern: Pattern, frames: Tensor, weight: Tensor, _: Tensor | None
) -> Sequence[Tensor | None]:
    if torch.is_grad_enabled() or backend_setting.get() == "reference" or not can_run_triton(frames):
        with backend_setting.override("reference"):
            return edge_lstm.run_backward([grad_output], pattern, frames, weight)
    return None, *_run_backward_kernel(grad_output, frames, weight, *pattern.to_library_args())


@torch.library.custom_op(f"{NAMESPACE}::edge_lstm_backward", mutates_args=())
def _run_backward_kernel(
    grad_output: Tensor, frames: Tensor, weight: Tensor, rowptr: Tensor, source: Tensor, target: Tensor, sources: int
) -> tuple[Tensor, Tensor]:
    """Keeps the backward pass opaque to the compiler."""
    pattern = Pattern.from_library_args(rowptr, source, target, sources)
    return edge_lstm.kernels[0].backward((), grad_output.contiguous(), pattern, frames, weight, None)[1:]


@_run_backward_kernel.register_fake
def _allocate_gradients(grad_output: Tensor, frames: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return frames.new_empty(frames.shape), weight.new_empty(weight.shape)


edge_lstm = Operator(
    "edge_lstm", compute_edge_lstm, gradient=_compute_gradient, should_save=lambda *_: (False, True, True, False)
)
edge_lstm.register("triton", supports=_supports_triton)


@torch.library.register_fake(edge_lstm.library_op)
def _allocate_output(*args: Any) -> Tensor:
    """Spares the compiler a pass over the frames of the native form."""
    frames, weight, _ = args[-3:]
    dtype = get_accumulation_dtype(torch.promote_types(frames.dtype, weight.dtype))
    return frames.new_empty(frames.size(0), frames.size(2), dtype=dtype)
