"""A skip connection around a model that passes on a node's own inputs poorly."""

import torch
from torch import Tensor, nn

from pyg_st_ext.ops.fill import forward_fill_nan

# Fixed, because a learned gain falls to 0 before the model's output becomes useful.
GAIN = 0.3


class Shortcut(nn.Module):
    """`Y = W X + 0.3 · forecast`, where `W` maps each node's own steps to the horizon, and starts as the last value.

    Shapes:
        `x` is `[B, steps, N, F + C]`; the forecast and the result are `[B, horizon, N, F]`.
    """

    def __init__(self, steps: int, horizon: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.eye(steps)[-1].repeat(horizon, 1))

    def forward(self, x: Tensor, forecast: Tensor) -> Tensor:
        history = forward_fill_nan(x[..., : forecast.size(3)].to(self.weight.dtype))
        return torch.einsum("ht,btnf->bhnf", self.weight, history) + GAIN * forecast
