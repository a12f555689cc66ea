"""A convolution along time whose weight gradient is one matrix product per tap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv_transpose2d

from pyg_st_ext.ops.kernels.aten.linear import Products
from pyg_st_ext.ops.linear import compute_temporal_conv


def by_taps(x: Tensor, weight: Tensor, bias: Tensor | None, axis: int, stride: int, padding: int) -> Tensor:
    # Detached, the result is not a view, so callers may modify it in place.
    return compute_temporal_conv(x, weight, bias, axis, stride, padding).detach()


def by_taps_backward(needs_grad: Sequence[bool], grad_output: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    x, weight, _, axis, stride, padding = args
    grad_x = grad_weight = None
    if needs_grad[0]:
        order = 1 if axis == 1 else -1
        remainder = (x.size(axis) + 2 * padding - weight.size(2)) % stride
        geometry = (stride, 1)[::order], (padding, 0)[::order], (remainder, 0)[::order]
        images = conv_transpose2d(grad_output.permute(0, 3, 1, 2), weight.unsqueeze(4 - axis), None, *geometry)
        grad_x = images.permute(0, 2, 3, 1)
    if needs_grad[1]:
        taps = (_compute_tap_gradient(x, grad_output, tap - padding, axis, stride) for tap in range(weight.size(2)))
        grad_weight = torch.stack(list(taps), dim=2)
    return grad_x, grad_weight, grad_output.flatten(0, 2).sum(0) if needs_grad[2] else None


def _compute_tap_gradient(x: Tensor, grad_output: Tensor, offset: int, axis: int, stride: int) -> Tensor:
    """Output step `t` reads input step `t · stride + offset`, unless that is padding."""
    first = max(0, -(offset // stride))
    inputs = x.movedim(axis, 0)[first * stride + offset :: stride][: max(0, grad_output.size(axis) - first)]
    grads = grad_output.movedim(axis, 0)[first : first + len(inputs)]
    # The products are batched over the samples or the steps, whichever leaves their rows uncopied.
    if axis == 1 and len(x) > 1:
        inputs, grads = inputs.transpose(0, 1), grads.transpose(0, 1)
    if len(inputs) <= 1 or inputs.shape[1:3].numel() < grads.size(3):  # The results would be larger than the copies.
        return Products().compute_weight_gradient(grads.flatten(0, 2), inputs.flatten(0, 2))
    return torch.bmm(grads.flatten(1, 2).mT, inputs.flatten(1, 2)).sum(0)
