"""The element-wise stages of the GRU, each in one pass. Recomputing activations costs less than reading them."""

from collections.abc import Sequence

from numba import prange
from torch import Tensor

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.kernels.numba.functions import ONE, sigmoid, tanh
from pyg_st_ext.ops.kernels.numba.launching import Array, compile_kernel, to_rows


def gru_gates(gates: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    outputs = allocate_like(h), allocate_like(h)
    _gates_kernel(to_rows(gates, 2, h.size(-1)), *map(to_rows, (h, *outputs)))
    return outputs


def gru_gates_backward(
    _: Sequence[bool], grad_reset_h: Tensor, grad_update_gate: Tensor, gates: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    grads = allocate_like(gates), allocate_like(h)
    by_gate = (to_rows(tensor, 2, h.size(-1)) for tensor in (gates, grads[0]))
    _gates_backward_kernel(*by_gate, *map(to_rows, (h, grad_reset_h, grad_update_gate, grads[1])))
    return grads


def gru_update(candidate: Tensor, h: Tensor, update_gate: Tensor) -> Tensor:
    out = allocate_like(h)
    _update_kernel(*(tensor.reshape(-1) for tensor in (candidate, h, update_gate, out)))
    return out


def gru_update_backward(_: Sequence[bool], grad_output: Tensor, *inputs: Tensor) -> list[Tensor]:
    grads = [allocate_like(tensor) for tensor in inputs]
    _update_backward_kernel(*(tensor.reshape(-1) for tensor in (*inputs, grad_output, *grads)))
    return grads


@compile_kernel
def _gates_kernel(gates: Array, h: Array, reset_h: Array, update_gate: Array) -> None:
    for r in prange(len(h)):
        for c in range(h.shape[1]):
            reset_h[r, c] = sigmoid(gates[r, 0, c]) * h[r, c]
            update_gate[r, c] = sigmoid(gates[r, 1, c])


@compile_kernel
def _gates_backward_kernel(
    gates: Array, grad_gates: Array, h: Array, grad_reset_h: Array, grad_update_gate: Array, grad_h: Array
) -> None:
    for r in prange(len(h)):
        for c in range(h.shape[1]):
            reset_gate = sigmoid(gates[r, 0, c])
            update_gate = sigmoid(gates[r, 1, c])
            grad_h[r, c] = grad_reset_h[r, c] * reset_gate
            grad_gates[r, 0, c] = grad_reset_h[r, c] * h[r, c] * reset_gate * (ONE - reset_gate)
            grad_gates[r, 1, c] = grad_update_gate[r, c] * update_gate * (ONE - update_gate)


@compile_kernel
def _update_kernel(candidate: Array, h: Array, update_gate: Array, out: Array) -> None:
    for i in prange(len(h)):
        activation = tanh(candidate[i])
        out[i] = activation + update_gate[i] * (h[i] - activation)


@compile_kernel
def _update_backward_kernel(
    candidate: Array,
    h: Array,
    update_gate: Array,
    grad_output: Array,
    grad_candidate: Array,
    grad_h: Array,
    grad_update_gate: Array,
) -> None:
    for i in prange(len(h)):
        activation = tanh(candidate[i])
        grad = grad_output[i]
        gate = update_gate[i]
        grad_update_gate[i] = grad * (h[i] - activation)
        grad_candidate[i] = grad * (ONE - gate) * (ONE - activation * activation)
        grad_h[i] = grad * gate
