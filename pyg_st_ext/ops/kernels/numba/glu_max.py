"""A gated linear unit and its running maximum in one pass."""

from collections.abc import Sequence

from numba import prange, uint64
from torch import Tensor

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.kernels.numba.functions import ONE, ZERO, sigmoid
from pyg_st_ext.ops.kernels.numba.launching import Array, compile_kernel


def glu_max(x: Tensor, running_max: Tensor) -> tuple[Tensor, Tensor]:
    outputs = allocate_like(x, (*x.shape[:-1], x.size(-1) // 2)), allocate_like(running_max)
    _forward_kernel(x.unflatten(-1, (2, -1)), running_max, *outputs)
    return outputs


def glu_max_backward(
    _: Sequence[bool], grad_output: Tensor, grad_next_max: Tensor, x: Tensor, running_max: Tensor
) -> tuple[Tensor, Tensor]:
    grads = allocate_like(x), allocate_like(running_max)
    halves = (tensor.unflatten(-1, (2, -1)) for tensor in (x, grads[0]))
    _backward_kernel(*halves, running_max, grads[1], grad_output, grad_next_max)
    return grads


@compile_kernel
def _forward_kernel(x: Array, running_max: Array, out: Array, next_max: Array) -> None:
    groups, slices, rows, channels = out.shape
    for index in prange(groups * rows):
        g, r = divmod(uint64(index), uint64(rows))
        for s in range(slices):
            for c in range(channels):
                out[g, s, r, c] = x[g, s, r, 0, c] * sigmoid(x[g, s, r, 1, c])
        for c in range(channels):
            value = out[g, slices // 2, r, c]
            previous = running_max[g, r, c]
            next_max[g, r, c] = previous if previous >= value or previous != previous else value


@compile_kernel
def _backward_kernel(
    x: Array, grad_x: Array, running_max: Array, grad_running_max: Array, grad_output: Array, grad_next_max: Array
) -> None:
    groups, slices, rows, channels = grad_output.shape
    for index in prange(groups * rows):
        g, r = divmod(uint64(index), uint64(rows))
        for s in range(slices):
            for c in range(channels):
                value = x[g, s, r, 0, c]
                gate = sigmoid(x[g, s, r, 1, c])
                grad = grad_output[g, s, r, c]
                if s == slices // 2:
                    is_max = ZERO if running_max[g, r, c] >= value * gate else ONE
                    grad += is_max * grad_next_max[g, r, c]
                    grad_running_max[g, r, c] = (ONE - is_max) * grad_next_max[g, r, c]
                grad_x[g, s, r, 0, c] = grad * gate
                grad_x[g, s, r, 1, c] = grad * gate * value * (ONE - gate)
