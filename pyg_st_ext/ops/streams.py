"""Queries of the current CUDA stream. None of them synchronizes or initializes CUDA."""

import torch
from torch import Tensor


def is_capturing() -> bool:
    """Whether the current stream is being captured in a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def get_stream_key(tensor: Tensor) -> tuple[int, int]:
    """Return the device index of `tensor` and the handle of that device's current stream."""
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index) if tensor.is_cuda else 0
