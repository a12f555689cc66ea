"""A whole GRU step as one node of the autograd graph, and the gradients of its element-wise stages."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.graph_gru import compute_gru_gates, compute_gru_step, compute_gru_update, gru_gates, gru_update
from pyg_st_ext.ops.kernels.aten.polynomial_conv import Evaluator, bind_evaluators, convolve, convolve_backward
from pyg_st_ext.ops.kernels.aten.polynomial_conv import differentiable as convolve_differentiable


def _forward(evaluator: Evaluator, *args: Any) -> tuple[Tensor, ...]:
    basis, x, h, gate_weight, gate_bias, candidate_weight, candidate_bias = args
    # Neither convolution is wide enough to save its terms.
    gates, _ = convolve(evaluator, basis, [x, h], gate_weight, gate_bias)
    reset_h, update_gate = gru_gates(gates, h)
    candidate, _ = convolve(evaluator, basis, [x, reset_h], candidate_weight, candidate_bias)
    return gru_update(candidate, h, update_gate), gates, candidate


def _backward(evaluator: Evaluator, needs_grad: Sequence[bool], grad_output: Tensor, *args: Any) -> tuple[Any, ...]:
    basis, x, h, gate_weight, _, candidate_weight, _, gates, candidate = args
    _, needs_x, _, *needs_parameters = needs_grad
    reset_h, update_gate = gru_gates(gates, h)
    grad_candidate, grad_h, grad_update_gate = gru_update.run_backward([grad_output], candidate, h, update_gate)
    grad_x, grad_reset_h, *candidate_grads = convolve_backward(
        evaluator, basis, [x, reset_h], candidate_weight, [], grad_candidate, [needs_x, True, *needs_parameters[2:]]
    )
    grad_gates, grad_h_by_reset = gru_gates.run_backward([grad_reset_h, grad_update_gate], gates, h)
    grad_x_by_gates, grad_h_by_gates, *gate_grads = convolve_backward(
        evaluator, basis, [x, h], gate_weight, [], grad_gates, [needs_x, True, *needs_parameters[:2]]
    )
    if grad_x is not None and grad_x_by_gates is not None:
        grad_x += grad_x_by_gates
    return None, grad_x, grad_h.add_(grad_h_by_reset).add_(grad_h_by_gates), *gate_grads, *candidate_grads


def differentiable(basis: Basis, x: Tensor, h: Tensor, *weights: Any) -> Tensor:
    return compute_gru_step(partial(convolve_differentiable, basis), x, h, *weights)


def explicit_gates_backward(
    _: Sequence[bool], grad_reset_h: Tensor, grad_update_gate: Tensor, gates: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    activations = gates.sigmoid()
    grad_activations = torch.cat([grad_reset_h * h, grad_update_gate], dim=-1)
    return torch.ops.aten.sigmoid_backward(grad_activations, activations), grad_reset_h * activations[..., : h.size(-1)]


def explicit_update_backward(
    _: Sequence[bool], grad_output: Tensor, candidate: Tensor, h: Tensor, update_gate: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    activation = candidate.tanh()
    grad_h = grad_output * update_gate
    return torch.ops.aten.tanh_backward(grad_output - grad_h, activation), grad_h, (h - activation).mul_(grad_output)


explicit_gates = compute_gru_gates
explicit_update = compute_gru_update
sparse, dense, onednn = bind_evaluators(_forward)
sparse_backward, dense_backward, onednn_backward = bind_evaluators(_backward)
