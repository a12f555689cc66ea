"""Layer normalization over the last axes."""

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext.ops.backends import is_cuda
from pyg_st_ext.ops.config import MIN_LONG_ROW
from pyg_st_ext.ops.dispatch import Operator


def compute_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, num_axes: int, eps: float) -> Tensor:
    """`weight` and `bias` broadcast over the last `num_axes` axes."""
    shape = x.shape[-num_axes:]
    if weight.shape == shape:
        return functional.layer_norm(x, shape, weight, bias, eps)
    return torch.addcmul(bias, functional.layer_norm(x, shape, eps=eps), weight)


def var_mean(x: Tensor, weight: Tensor, bias: Tensor, num_axes: int, eps: float) -> Tensor:
    """CUDA's layer norm gives each row one thread block, and these reductions use the whole device."""
    variance, mean = torch.var_mean(x.to(weight.dtype), tuple(range(-num_axes, 0)), correction=0, keepdim=True)
    return torch.addcmul(bias, (x - mean) * (variance + eps).rsqrt(), weight)


def _prefers_var_mean(x: Tensor, weight: Tensor, bias: Tensor, num_axes: int, eps: float) -> bool:
    return is_cuda(x) and x.shape[-num_axes:].numel() >= MIN_LONG_ROW


layer_norm = Operator("layer_norm", compute_layer_norm)
layer_norm.register("auto", var_mean, prefers=_prefers_var_mean, differentiation="autograd")
