"""The element-wise stage of the LSTM in one pass. Recomputing activations costs less than reading them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import prange, uint64
from torch import Tensor

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.kernels.numba.functions import ONE, ZERO, sigmoid, tanh
from pyg_st_ext.ops.kernels.numba.launching import Array, compile_kernel, inline_function, to_rows

# Reductions have this many partial sums, so that results do not depend on the number of threads.
PARTITIONS = 64


def lstm_update(gates: Tensor, cell_state: Tensor, peepholes: Tensor | None) -> tuple[Tensor, Tensor]:
    outputs = allocate_like(cell_state), allocate_like(cell_state)
    _forward_kernel(to_rows(gates, 4, cell_state.size(-1)), peepholes, *map(to_rows, (cell_state, *outputs)))
    return outputs


def lstm_update_backward(_: Sequence[bool], *tensors: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    grad_output, grad_next_cell_state, gates, cell_state, peepholes = tensors
    grad_gates = allocate_like(gates)
    grad_cell_state = allocate_like(cell_state)
    partial_sums = None if peepholes is None else peepholes.new_zeros(PARTITIONS, *peepholes.shape)
    by_gate = (to_rows(tensor, 4, cell_state.size(-1)) for tensor in (gates, grad_gates))
    states = map(to_rows, (cell_state, grad_output, grad_next_cell_state, grad_cell_state))
    _backward_kernel(*by_gate, peepholes, partial_sums, *states)
    return grad_gates, grad_cell_state, None if partial_sums is None else partial_sums.sum(0)


@inline_function
def _activate_gate(gates: Array, gate: int, state: Any, peepholes: Array, r: int, c: int) -> Any:
    """The input, forget or output gate. The candidate, at index 2, has no peephole."""
    return sigmoid(gates[r, gate, c] + (ZERO if peepholes is None else peepholes[min(gate, 2), c] * state))


@inline_function
def _update_state(gates: Array, state: Any, peepholes: Array, r: int, c: int) -> tuple[Any, ...]:
    input_gate = _activate_gate(gates, 0, state, peepholes, r, c)
    forget_gate = _activate_gate(gates, 1, state, peepholes, r, c)
    candidate = tanh(gates[r, 2, c])
    return input_gate, forget_gate, candidate, forget_gate * state + input_gate * candidate


@compile_kernel
def _forward_kernel(gates: Array, peepholes: Array, cell_state: Array, out: Array, next_state: Array) -> None:
    for r in prange(len(out)):
        # The processor overlaps more iterations of two short loops than of one long one.
        for c in range(out.shape[1]):
            next_state[r, c] = _update_state(gates, cell_state[r, c], peepholes, r, c)[3]
        for c in range(out.shape[1]):
            out[r, c] = _activate_gate(gates, 3, next_state[r, c], peepholes, r, c) * tanh(next_state[r, c])


@compile_kernel
def _backward_kernel(
    gates: Array,
    grad_gates: Array,
    peepholes: Array,
    grad_peepholes: Array,
    cell_state: Array,
    grad_output: Array,
    grad_next_cell_state: Array,
    grad_cell_state: Array,
) -> None:
    rows, columns = cell_state.shape
    for partition in prange(PARTITIONS):
        next_states = np.empty(0 if peepholes is None else columns, cell_state.dtype)
        for r in range(uint64(rows * partition // PARTITIONS), uint64(rows * (partition + 1) // PARTITIONS)):
            for c in range(columns):
                state = cell_state[r, c]
                input_gate, forget_gate, candidate, next_state = _update_state(gates, state, peepholes, r, c)
                output_gate = _activate_gate(gates, 3, next_state, peepholes, r, c)
                activation = tanh(next_state)
                grad_output_gate = grad_output[r, c] * activation * output_gate * (ONE - output_gate)
                grad_next = grad_output[r, c] * output_gate * (ONE - activation * activation)
                grad_next += grad_next_cell_state[r, c]
                if peepholes is not None:
                    grad_next += grad_output_gate * peepholes[2, c]
                grad_input_gate = grad_next * candidate * input_gate * (ONE - input_gate)
                grad_forget_gate = grad_next * state * forget_gate * (ONE - forget_gate)
                grad_state = grad_next * forget_gate
                if peepholes is not None:
                    grad_state += grad_input_gate * peepholes[0, c] + grad_forget_gate * peepholes[1, c]
                    next_states[c] = next_state
                grad_gates[r, 0, c] = grad_input_gate
                grad_gates[r, 1, c] = grad_forget_gate
                grad_gates[r, 2, c] = grad_next * input_gate * (ONE - candidate * candidate)
                grad_gates[r, 3, c] = grad_output_gate
                grad_cell_state[r, c] = grad_state
            # Separate loops, because the compiler does not vectorize one with more arrays that might alias.
            if peepholes is not None:
                for gate in range(2):
                    for c in range(columns):
                        grad_peepholes[partition, gate, c] += grad_gates[r, gate, c] * cell_state[r, c]
                for c in range(columns):
                    grad_peepholes[partition, 2, c] += grad_gates[r, 3, c] * next_states[c]
