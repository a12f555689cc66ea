"""Memory for the large results of CPU kernels, whose page faults would cost more than their arithmetic."""

import ctypes
import sys
import weakref
from collections.abc import Sequence
from math import prod

import numpy as np
import psutil
import torch
from torch import Tensor

from pyg_st_ext.ops.backends import is_cpu
from pyg_st_ext.ops.config import MAX_CACHE_BYTES, MAX_HEAP_GROWTH, MIN_CACHED_BYTES

ALIGNMENT = 64

# Unused buffers by `id`, oldest first. Finalizers write it from any thread, so only atomic operations touch it.
_free_buffers: dict[int, np.ndarray] = {}
_min_resident_bytes = 0


def allocate_like(tensor: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """Return `tensor.new_empty(shape)`, by default of its own shape. numpy, unlike torch, asks for huge pages."""
    shape = tensor.shape if shape is None else shape
    byte_count = prod(shape) * tensor.element_size()
    if byte_count < MIN_CACHED_BYTES or not is_cpu(tensor):
        return tensor.new_empty(shape)
    for key, buffer in reversed(_free_buffers.copy().items()):
        if buffer.size == byte_count + ALIGNMENT and _free_buffers.pop(key, None) is buffer:
            break
    else:
        buffer = np.empty(byte_count + ALIGNMENT, np.uint8)
    aligned = buffer[-buffer.ctypes.data % ALIGNMENT :][:byte_count]
    weakref.finalize(aligned, _release_buffer, buffer).atexit = False
    return torch.from_numpy(aligned).view(tensor.dtype).view(shape).detach()


def _release_buffer(buffer: np.ndarray) -> None:
    _free_buffers[id(buffer)] = buffer
    byte_count = 0
    for key, cached in reversed(_free_buffers.copy().items()):
        if (byte_count := byte_count + cached.size) > MAX_CACHE_BYTES:
            _free_buffers.pop(key, None)


def trim_heap(max_growth: int = MAX_HEAP_GROWTH) -> None:
    """Return free blocks to the system if the process has grown. Small allocations keep glibc from reusing them."""
    global _min_resident_bytes
    resident_bytes = psutil.Process().memory_info().rss if sys.platform == "linux" else 0
    if resident_bytes > _min_resident_bytes + max_growth and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)
        _min_resident_bytes = resident_bytes = psutil.Process().memory_info().rss
    _min_resident_bytes = min(_min_resident_bytes, resident_bytes)


def empty_cache() -> None:
    """Free the CPU memory, up to 1 GB, that is held for the kernels' next results."""
    _free_buffers.clear()
