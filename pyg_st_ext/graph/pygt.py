"""Helpers for constructing PyG-T signals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

# PyG-T is optional, and its signal classes have no common base class.
type Signal = Any


def import_signal_class(name: str) -> Signal:
    try:
        return getattr(import_module("torch_geometric_temporal.signal"), name)
    except ImportError as error:
        raise ImportError("A signal needs PyTorch Geometric Temporal: install the extra [pygt].") from error


@dataclass(frozen=True)
class LazyList(Sequence[Any]):
    """`[read(source, index) for index in indices]`, with each item computed on access."""

    read: Callable[[Any, int], Any]
    source: Any
    indices: range

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return replace(self, indices=self.indices[index])
        return self.read(self.source, self.indices[index])
