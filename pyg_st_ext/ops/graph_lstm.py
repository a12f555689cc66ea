"""One step of an LSTM whose gates are a polynomial convolution, and its element-wise stage."""

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import can_run_numba
from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.config import MIN_NUMBA_NUMEL
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.polynomial_conv import polynomial_conv, register_polynomial_kernels


def compute_lstm_update(gates: Tensor, cell_state: Tensor, peepholes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the output and the next cell state, from the input, forget, cell and output gates `[..., 4 C]`.

    `peepholes` is `[3, C]`, for the input, forget and output gates.
    """
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=-1)
    cell_state = cell_state.to(gates.dtype)
    if peepholes is not None:
        input_peephole, forget_peephole, output_peephole = peepholes.to(gates.dtype).unbind()
        input_gate = input_gate.addcmul(cell_state, input_peephole)
        forget_gate = forget_gate.addcmul(cell_state, forget_peephole)
    next_cell_state = torch.addcmul(input_gate.sigmoid() * candidate.tanh(), forget_gate.sigmoid(), cell_state)
    if peepholes is not None:
        output_gate = output_gate.addcmul(next_cell_state, output_peephole)
    return output_gate.sigmoid() * next_cell_state.tanh(), next_cell_state


def compute_graph_lstm(
    basis: Basis,
    x: Tensor,
    h: Tensor,
    cell_state: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    peepholes: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the next output and cell state, for node-major features. `weight` is `[terms, in + C, 4 C]`."""
    return lstm_update(polynomial_conv(basis, torch.cat([x, h], dim=-1), weight, bias), cell_state, peepholes)


lstm_update = Operator("lstm_update", compute_lstm_update, num_outputs=2, module="graph_lstm")
lstm_update.register("numba")

graph_lstm = Operator("graph_lstm", compute_graph_lstm, autocast=True, num_outputs=2)
# The kernels recompute the element-wise stage, which pays only where that is fused.
register_polynomial_kernels(
    graph_lstm, 2, compute_graph_lstm, lambda h: 4 * h.numel() >= MIN_NUMBA_NUMEL and can_run_numba(h)
)
