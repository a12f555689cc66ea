"""torch's dense layers on our operators, for features whose channels come last."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops.activation import dropout
from pyg_st_ext.ops.layer_norm import layer_norm
from pyg_st_ext.ops.linear import linear, temporal_conv


class Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p) if self.training and self.p > 0 else input


class TimeConv(nn.Conv1d):
    """A convolution along axis 1 or 2 of 4-D features."""

    def __init__(
        self, in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, padding: int = 0, axis: int = 1
    ) -> None:
        super().__init__(in_channels, out_channels, kernel_size, stride, padding)
        self.axis = axis

    def forward(self, input: Tensor) -> Tensor:
        return temporal_conv(input, self.weight, self.bias, self.axis, self.stride[0], int(self.padding[0]))


class BatchNorm(nn.BatchNorm1d):
    """Over all axes but the last. A single row has no variance, and is normalized by the running statistics."""

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, input.size(-1))
        if len(rows) > 1:
            return super().forward(rows).view(input.shape)
        out = functional.batch_norm(rows, self.running_mean, self.running_var, self.weight, self.bias)
        return out.view(input.shape)


class LayerNorm(TransductiveModule):
    """Over the last `num_axes` axes of `[..., N, C]`, with a weight and a bias of the given shape."""

    def __init__(self, shape: tuple[int, ...], num_axes: int = 1, eps: float = 1e-5) -> None:
        super().__init__()
        self.num_axes = num_axes
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(shape))
        self.bias = nn.Parameter(torch.zeros(shape))
        if len(shape) > 1:
            self.node_axes = {"weight": -2, "bias": -2}

    def forward(self, x: Tensor) -> Tensor:
        return layer_norm(x, self.weight, self.bias, self.num_axes, self.eps)


def pad_window(x: Tensor, steps: int) -> Tensor:
    """Prepend `steps` copies of the oldest step to `[B, T, N, F]`, for a model that needs a longer window."""
    return torch.cat([x[:, :1]] * steps + [x], dim=1) if steps else x
