"""Handing arrays to another process without copying those that are mapped from a file."""

import mmap
from typing import Any, NamedTuple

import numpy as np


class _Mapped(NamedTuple):
    """Unpickles as the array that it describes."""

    filename: str
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]

    def __reduce__(self) -> tuple[Any, tuple[Any, ...]]:
        return _reopen, tuple(self)


def _reopen(filename: str, offset: int, shape: tuple[int, ...], dtype: np.dtype, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(filename, mode="r"), offset, strides)


def by_reference(value: Any) -> Any:
    """A stand-in for a view of a memory map whose file holds its values. Anything else is returned as it is."""
    whole = value
    while isinstance(whole, np.ndarray) and isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (
        isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename and whole.mode != "c"
    ):
        return value
    offset = whole.offset + value.ctypes.data - whole.ctypes.data
    return _Mapped(str(whole.filename), offset, value.shape, value.dtype, value.strides)
