"""A whole LSTM step as one node of the autograd graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.graph_lstm import compute_lstm_update, lstm_update
from pyg_st_ext.ops.kernels.aten.polynomial_conv import Evaluator, bind_evaluators, convolve, convolve_backward
from pyg_st_ext.ops.kernels.aten.polynomial_conv import differentiable as convolve_differentiable


def _forward(evaluator: Evaluator, *args: Any) -> tuple[Tensor, ...]:
    basis, x, h, cell_state, weight, bias, peepholes = args
    gates, terms = convolve(evaluator, basis, [x, h], weight, bias)
    return *lstm_update(gates, cell_state, peepholes), gates, *terms


def _backward(evaluator: Evaluator, needs_grad: Sequence[bool], *args: Any) -> tuple[Any, ...]:
    basis, x, h, cell_state, weight, _, peepholes, gates, *terms = args[2:]  # After the two outputs' gradients.
    grad_gates, grad_cell_state, grad_peepholes = lstm_update.run_backward(args[:2], gates, cell_state, peepholes)
    grad_x, grad_h, grad_weight, grad_bias = convolve_backward(
        evaluator, basis, [x, h], weight, terms, grad_gates, [*needs_grad[1:3], *needs_grad[4:6]]
    )
    return None, grad_x, grad_h, grad_cell_state, grad_weight, grad_bias, grad_peepholes


def differentiable(basis: Basis, x: Tensor, h: Tensor, cell_state: Tensor, *weights: Any) -> tuple[Tensor, Tensor]:
    weight, bias, peepholes = weights
    gates = convolve_differentiable(basis, torch.cat([x, h], dim=-1), weight, bias)
    return compute_lstm_update(gates, cell_state, peepholes)


sparse, dense, onednn = bind_evaluators(_forward)
sparse_backward, dense_backward, onednn_backward = bind_evaluators(_backward)
