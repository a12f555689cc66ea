"""Gated linear units, dropout and RReLU."""

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.backends import is_cpu
from pyg_st_ext.ops.config import MIN_RANDOM_NUMEL
from pyg_st_ext.ops.dispatch import Operator

RRELU_MIN_SLOPE = 1 / 8
RRELU_MAX_SLOPE = 1 / 3


def compute_glu_max(x: Tensor, running_max: Tensor) -> tuple[Tensor, Tensor]:
    """Return the GLU of `[G, slices, R, 2 C]`, and the maximum of its middle slice and `running_max` `[G, R, C]`."""
    out = functional.glu(x)
    return out, compute_maximum(running_max.to(out.dtype), out[:, out.size(1) // 2])


def compute_maximum(first: Tensor, second: Tensor) -> Tensor:
    """Return the element-wise maximum. At a tie the gradient goes to `first`."""
    return first.where((first >= second) | first.isnan(), second)


def compute_dropout(x: Tensor, probability: float) -> Tensor:
    return functional.dropout(x, probability)


def compute_rrelu(x: Tensor) -> Tensor:
    """RReLU in training. torch's saves its noise before drawing it, which checkpointing does not reproduce."""
    slopes = torch.rand_like(x.detach()) * (RRELU_MAX_SLOPE - RRELU_MIN_SLOPE) + RRELU_MIN_SLOPE
    return x * slopes.masked_fill(x > 0, 1)


def dropout_int16(x: Tensor, probability: float) -> Tensor:
    drop_count = round(probability * 2**16)
    threshold = drop_count - 2**15 - 1
    # Clamping is vectorized, unlike a comparison into a boolean mask.
    mask = _draw_int16(x).clamp_(threshold, threshold + 1).sub_(threshold)
    return x * allocate_like(x).copy_(mask).div_(1 - drop_count / 2**16)


def rrelu_int16(x: Tensor) -> Tensor:
    slopes = allocate_like(x).copy_(_draw_int16(x))
    slopes.mul_((RRELU_MAX_SLOPE - RRELU_MIN_SLOPE) / 2**16).add_((RRELU_MIN_SLOPE + RRELU_MAX_SLOPE) / 2)
    return x * slopes.clamp_min_(x.detach().sign())


def _draw_int16(x: Tensor) -> Tensor:
    """A CPU draws 16 random bits per element several times faster than torch's floats."""
    words = torch.empty(-(-x.numel() // 4), dtype=torch.long, device=x.device).random_(-(2**63), None)
    return words.view(torch.int16)[: x.numel()].view(x.shape)


def _fits_int16(x: Tensor, probability: float) -> bool:
    return 0 < round(probability * 2**16) < 2**16


def _prefers_int16(x: Tensor, *_: float) -> bool:
    return is_cpu(x) and x.numel() >= MIN_RANDOM_NUMEL


glu_max = Operator("glu_max", compute_glu_max, num_outputs=2)
glu_max.register("numba")

dropout = Operator("dropout", compute_dropout)
dropout.register("auto", dropout_int16, supports=_fits_int16, prefers=_prefers_int16, differentiation="autograd")

rrelu = Operator("rrelu", compute_rrelu)
rrelu.register("auto", rrelu_int16, prefers=_prefers_int16, differentiation="autograd")
