"""Compiling a kernel, and running it on tensors with torch's threads."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import torch
from torch import Tensor

type Array = Any

# Sums may be reordered, so that they vectorize. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc"}, "error_model": "numpy"}
inline_function = numba.njit(forceinline=True, **OPTIONS)

# Not every threading layer of numba is reentrant.
_launch_lock = threading.Lock()

# Starting numba's pool resets OpenMP's thread count, which is torch's too.
_thread_count = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_thread_count)


def compile_kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Convert a parallel function of arrays to one of tensors. Results must be contiguous."""
    compiled = numba.njit(parallel=True, **OPTIONS)(function)
    with suppress(RuntimeError):  # No cache directory is writable.
        compiled.enable_caching()

    def launch(*args: object) -> None:
        arrays = [arg.contiguous().numpy(force=True) if isinstance(arg, Tensor) else arg for arg in args]
        with _launch_lock:
            numba.set_num_threads(min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS))
            compiled(*arrays)

    return launch


def to_rows(x: Tensor, *shape: int) -> Tensor:
    """Flatten the leading axes of `x`, and split its last one as `shape`."""
    return x.reshape(-1, *(shape or x.shape[-1:]))
