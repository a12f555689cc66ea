"""Recognition of unchanged CUDA tensors without host synchronization.

Identity and version counters miss writes through `.data`, DLPack, a custom kernel or a CUDA graph replay. So the values
are still compared, by an assertion on the device that precedes every kernel that would read a stale result.
"""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import is_cuda
from pyg_st_ext.ops.modes import is_transform_active, suspend_modes, unwrap_transforms
from pyg_st_ext.ops.streams import is_capturing

# CUDA's assertion takes fewer than 255 characters.
UNTRACKED_WRITE_MESSAGE = (
    "{} was modified without updating its version counter (through .data, DLPack, a custom kernel or a CUDA graph). "
    "Pass a clone, or call torch.autograd.graph.increment_version on it."
)


class IdentityCache[T]:
    """Maps CUDA tensors to a value until one of them is freed or its version counter changes."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[list[int | None], T, list[Any]]] = {}

    def get(self, tensors: Sequence[Tensor]) -> T | None:
        entry = self._entries.get(_get_key(tensors))
        if entry is None:
            return None
        if None not in entry[0]:
            return entry[1] if entry[0] == [tensor._version for tensor in tensors] else None
        # A tensor without a reliable version is compared on the host wherever that is legal.
        return entry[1] if is_capturing() and entry[0] == _get_versions(tensors) else None

    def put(self, tensors: Sequence[Tensor], value: T) -> None:
        key = _get_key(tensors)
        entries = self._entries
        # Both the `id` of a freed tensor and the address of a freed storage are reused.
        owners = [owner for tensor in tensors for owner in (_get_base(tensor), tensor.untyped_storage())]
        references = [weakref.ref(owner, lambda _: entries.pop(key, None)) for owner in owners]
        entries[key] = (_get_versions(tensors), value, references)


def supports_identity(tensor: Tensor) -> bool:
    """Whether `tensor` may be a key of an :class:`IdentityCache`."""
    return is_cuda(tensor) and type(tensor) in (Tensor, torch.nn.Parameter) and not is_transform_active()


def check_host_read(name: str) -> None:
    if is_capturing():
        raise RuntimeError(
            f"Cannot read {name} during a CUDA graph capture. Run a warm-up step with the same tensors, and leave "
            "them unchanged."
        )


_host_copies = IdentityCache[tuple[Tensor, tuple[Any, ...]]]()
# The tensors that captured assertions read in every replay.
_captured_copies: set[Tensor] = set()


def read_values(name: str, tensor: Tensor) -> tuple[Any, ...]:
    """Return the elements of a constant tensor. Only the first read of an unchanged CUDA tensor synchronizes."""
    if not supports_identity(tensor):
        return tuple(unwrap_transforms(tensor).flatten().tolist())
    entry = _host_copies.get([tensor])
    if entry is None:
        check_host_read(name)
        with suspend_modes():
            entry = tensor.clone(), tuple(tensor.flatten().tolist())
        # NaN would fail the comparison, instead of the caller's validation.
        if not tensor.is_floating_point() or all(value == value for value in entry[1]):
            _host_copies.put([tensor], entry)
    else:
        torch._assert_async((entry[0] == tensor).all(), UNTRACKED_WRITE_MESSAGE.format(name))
        if is_capturing():
            _captured_copies.add(entry[0])
    return entry[1]


def _get_base(tensor: Tensor) -> Tensor:
    """Views share the version counter of their base, so a new view of a known tensor is recognized too."""
    return tensor if tensor._base is None else tensor._base


def _get_key(tensors: Sequence[Tensor]) -> Hashable:
    return tuple([(id(_get_base(each)), each.data_ptr(), each.shape, each.stride(), each.dtype) for each in tensors])


def _get_versions(tensors: Sequence[Tensor]) -> list[int | None]:
    return [tensor._version if _has_reliable_version(tensor) else None for tensor in tensors]


def _has_reliable_version(tensor: Tensor) -> bool:
    # Weight averaging updates frozen parameters through `.data`.
    if tensor.is_inference() or isinstance(_get_base(tensor), torch.nn.Parameter):
        return False
    # Other memory belongs to another library or process, or to Inductor's CUDA graphs.
    return tensor.untyped_storage().resizable()
