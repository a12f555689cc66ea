"""A GRU step from the stacked weights of its reset gate, update gate and candidate."""

from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
from pyg_st_ext.nn.recurrent.base import State
from pyg_st_ext.nn.recurrent.gru import step_gru
from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.derived_weights import Weights
from pyg_st_ext.ops.graph_gru import compute_gru_step


def split_gru_weights(weight: Tensor, bias: Tensor | None, has_state: bool) -> Weights:
    """Return the weight and bias of the gates and of the candidate, from `weight` `[..., in + C, 3 C]`.

    From a zero state, the reset gate and the state's weights have no effect, so one weight and bias remain.
    """
    channels = weight.size(-1) // 3
    if not has_state:
        return weight[..., :-channels, channels:], None if bias is None else bias[channels:]
    sizes = [2 * channels, channels]
    gate_weight, candidate_weight = weight.split_with_sizes(sizes, dim=-1)
    biases: Any = (None, None) if bias is None else bias.split_with_sizes(sizes)
    return gate_weight, biases[0], candidate_weight, biases[1]


def step_split_gru(basis: Basis, weights: Weights, x: Tensor, state: State) -> Tensor:
    """Return the next state for node-major `x`, from the result of :func:`split_gru_weights`."""
    gates = Polynomial(basis, *weights[:2])
    if state:
        return step_gru(gates, Polynomial(basis, *weights[2:]), state[0].size(-1), x, state)[0]
    return _step_from_zero(gates(x))


def step_linear_gru(weights: Weights, x: Tensor, h: Tensor | None) -> Tensor:
    """:func:`step_split_gru` in plain torch, for 2-D weights and features."""
    if h is None:
        return _step_from_zero(_apply_linear(x, *weights))
    return compute_gru_step(_apply_linear, x, h, *weights)


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


def _step_from_zero(gates: Tensor) -> Tensor:
    update_gate, candidate = gates.chunk(2, dim=-1)
    return update_gate.neg().sigmoid() * candidate.contiguous().tanh()
