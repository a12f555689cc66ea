"""Settings per thread: which backend the user has selected, and which backends can run."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from pyg_st_ext._validation import check_choice

BACKENDS = ("auto", "torch", "dense", "numba", "triton", "reference")
MIN_TRITON_CAPABILITY = (8, 0)


class ScopedSetting[T]:
    """A context variable whose overrides may exit in any order."""

    def __init__(self, name: str, default: T) -> None:
        self._stack: ContextVar[tuple[list[T], ...]] = ContextVar(name, default=([default],))

    @torch.compiler.assume_constant_result
    def get(self) -> T:
        return self._stack.get()[-1][0]

    @contextmanager
    def override(self, value: T) -> Iterator[None]:
        entry = [value]
        self._stack.set((*self._stack.get(), entry))
        try:
            yield
        finally:
            self._stack.set(tuple(other for other in self._stack.get() if other is not entry))


backend_setting = ScopedSetting("backend", "auto")
# False during a short job, which would end before numba has compiled a kernel.
jit_setting = ScopedSetting("allow_jit", True)
# Selects kernels for CPU tensors as for CUDA tensors, so that the CUDA path can be counted and tested without a GPU.
cuda_emulation_setting = ScopedSetting("emulate_cuda", False)

_inherited_thread_pool = False


def is_cpu(tensor: Tensor) -> bool:
    return tensor.is_cpu and not cuda_emulation_setting.get()


def is_cuda(tensor: Tensor) -> bool:
    return tensor.is_cuda or cuda_emulation_setting.get()


def use_backend(name: str) -> AbstractContextManager[None]:
    """Select the backend of the operators that this thread calls within a `with` block, and of their backward passes.

    `"auto"` selects each kernel by device and size. `"torch"` (ATen and cuSPARSE), `"dense"` (dense matrix products),
    `"numba"` (CPU) and `"triton"` (GPU) select that backend's kernels at any size, and `"torch"` for the remaining
    operators. `"reference"` runs the native forms, which hold a message per edge.
    """
    check_choice("the backend", name, BACKENDS)
    if name == "triton" and not find_spec("triton"):
        raise ImportError("The backend 'triton' needs the package triton, which comes with torch's CUDA builds.")
    return backend_setting.override(name)


def can_run_numba(tensor: Tensor) -> bool:
    return (
        is_cpu(tensor)
        and tensor.dtype in (torch.float32, torch.float64)
        and jit_setting.get()
        and not _inherited_thread_pool
        and _can_import_numba()
    )


def can_run_triton(tensor: Tensor) -> bool:
    # A forced backend also takes CPU tensors, for Triton's interpreter.
    if backend_setting.get() == "triton" or cuda_emulation_setting.get():
        return True
    return tensor.is_cuda and _can_compile_triton(tensor.device)


@cache
def _can_import_numba() -> bool:
    # Only on Linux do numba and torch share one thread pool.
    if sys.platform != "linux":
        return False
    try:
        import numba
    except ImportError:
        return False
    return not numba.config.DISABLE_JIT


@torch.compiler.assume_constant_result
def _can_compile_triton(device: torch.device) -> bool:
    # The compiler would trace through a cache.
    return _find_triton_requirements(device)


@cache
def _find_triton_requirements(device: torch.device) -> bool:
    # Triton builds its launcher with a C compiler and Python's headers.
    has_headers = (Path(sysconfig.get_path("include")) / "Python.h").exists()
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return (
        bool(compiler and has_headers and find_spec("triton"))
        # The kernels use NVIDIA's options and precisions.
        and torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= MIN_TRITON_CAPABILITY
    )


def _detect_inherited_thread_pool() -> None:
    """numba's OpenMP threads do not survive a fork."""
    global _inherited_thread_pool
    _inherited_thread_pool = "numba.np.ufunc.omppool" in sys.modules


if sys.platform == "linux":
    os.register_at_fork(after_in_child=_detect_inherited_thread_pool)
