"""Dense layers over many rows, on features whose channels come last."""

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext.ops.backends import is_cpu, is_cuda
from pyg_st_ext.ops.config import CPU_CAPABILITY, MAX_ROW_SPLITS, MIN_ONEDNN_WORK, MIN_SPLIT_ROWS, MIN_TAP_WORK
from pyg_st_ext.ops.dispatch import Operator


def compute_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


def grouped_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """A linear map for each group: `[G, R, in]`, `[G, in, out]` and `[G, out]` to `[G, R, out]`."""
    if len(x) == 1:
        return linear(x, weight[0].T, bias[0])
    if not is_cuda(x) or x.size(1) < MIN_SPLIT_ROWS:
        return torch.baddbmm(bias.unsqueeze(1), x, weight)
    split_count = max(count for count in range(1, MAX_ROW_SPLITS + 1) if x.size(1) % count == 0)
    out = (x.unflatten(1, (split_count, -1)) @ weight.unsqueeze(1)).flatten(1, 2)
    return out + bias.unsqueeze(1).to(out.dtype)


def compute_temporal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, axis: int, stride: int, padding: int
) -> Tensor:
    """`conv1d` with `weight` `[out, in, kernel]` along axis 1 or 2 of a 4-D `x`, read as channels-last images."""
    strides, paddings = ((stride, 1), (padding, 0)) if axis == 1 else ((1, stride), (0, padding))
    out = functional.conv2d(x.permute(0, 3, 1, 2), weight.unsqueeze(4 - axis), bias, strides, paddings)
    return out.permute(0, 2, 3, 1).contiguous()


def _prefers_taps(x: Tensor, weight: Tensor, *_: object) -> bool:
    return is_cpu(x) and x.numel() * weight.size(0) >= MIN_TAP_WORK and CPU_CAPABILITY == "AVX2"


def supports_onednn(x: Tensor, *_: object) -> bool:
    return is_cpu(x) and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def prefers_onednn(x: Tensor, out_channels: int) -> bool:
    is_enabled = CPU_CAPABILITY == "AVX512" and is_cpu(x) and bool(torch.backends.mkldnn.enabled)
    return is_enabled and x.numel() * out_channels >= MIN_ONEDNN_WORK


linear = Operator("linear", compute_linear, autocast=True)
linear.register("auto", "onednn", supports=supports_onednn, prefers=lambda x, weight, _: prefers_onednn(x, len(weight)))

temporal_conv = Operator("temporal_conv", compute_temporal_conv, autocast=True)
temporal_conv.register("auto", "by_taps", prefers=_prefers_taps)
