"""Forward filling of missing inputs."""

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import is_cpu
from pyg_st_ext.ops.dispatch import Operator


def compute_forward_fill(x: Tensor) -> Tensor:
    """Replace each NaN in `[B, T, N, F]` by the latest value before it, or else by the first one after it.

    A node without any value in the window gets 0, the mean of standardized data.
    """
    steps = torch.arange(x.size(1), device=x.device).view(-1, 1, 1)
    is_missing = x.isnan()
    first = steps.masked_fill(is_missing, x.size(1) - 1).amin(dim=1, keepdim=True)
    latest = first.where(is_missing, steps).cummax(dim=1).values
    return x.gather(1, latest).nan_to_num(0, torch.inf, -torch.inf)


def copy_if_complete(x: Tensor) -> Tensor:
    return compute_forward_fill(x) if x.detach().sum().isnan() else x.clone()


forward_fill_nan = Operator("forward_fill_nan", compute_forward_fill)
# On an accelerator, the check would synchronize with the host.
forward_fill_nan.register("auto", copy_if_complete, prefers=is_cpu, differentiation="autograd")
