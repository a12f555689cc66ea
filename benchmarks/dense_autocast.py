"""Casts that autocast omits for in-place operators, or would repeat at every use of a matrix."""

import torch
from torch import Tensor


def to_autocast_dtype(tensor: Tensor) -> Tensor:
    device = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else tensor
