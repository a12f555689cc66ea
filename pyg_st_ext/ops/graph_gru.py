"""One step of a GRU whose gates are polynomial convolutions, and its two element-wise stages."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.polynomial_conv import polynomial_conv, register_polynomial_kernels


def compute_gru_gates(gates: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Return `r ⊙ h` and `u`, from the pre-activations `[..., 2 C]` of the reset and update gates."""
    reset_gate, update_gate = gates.sigmoid().chunk(2, dim=-1)
    return reset_gate * h.to(gates.dtype), update_gate


def compute_gru_update(candidate: Tensor, h: Tensor, update_gate: Tensor) -> Tensor:
    """Return `u ⊙ h + (1 − u) ⊙ tanh(candidate)`."""
    return torch.lerp(candidate.tanh(), h.to(candidate.dtype), update_gate.to(candidate.dtype))


def compute_gru_step(convolve: Callable[..., Tensor], x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    """:func:`compute_graph_gru` without operator dispatch, for gates that are `convolve(features, weight, bias)`."""
    reset_h, update_gate = compute_gru_gates(convolve(torch.cat([x, h], dim=-1), *weights[:2]), h)
    return compute_gru_update(convolve(torch.cat([x, reset_h], dim=-1), *weights[2:]), h, update_gate)


def compute_graph_gru(
    basis: Basis,
    x: Tensor,
    h: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    candidate_weight: Tensor,
    candidate_bias: Tensor | None,
) -> Tensor:
    """Return the next state, for node-major `x` and `h`. The weights are `[terms, in + C, out]`."""
    gates = polynomial_conv(basis, torch.cat([x, h], dim=-1), gate_weight, gate_bias)
    reset_h, update_gate = gru_gates(gates, h)
    candidate = polynomial_conv(basis, torch.cat([x, reset_h], dim=-1), candidate_weight, candidate_bias)
    return gru_update(candidate, h, update_gate)


gru_gates = Operator("gru_gates", compute_gru_gates, num_outputs=2, module="graph_gru")
gru_update = Operator("gru_update", compute_gru_update, module="graph_gru")
for stage, name in ((gru_gates, "explicit_gates"), (gru_update, "explicit_update")):
    stage.register("numba")
    # The cell's kernels call a stage without autograd, and then its backward function.
    stage.register("torch", name, prefers=lambda *_: not torch.is_grad_enabled())

graph_gru = Operator("graph_gru", compute_graph_gru, autocast=True)
register_polynomial_kernels(graph_gru, 2, compute_graph_gru)
