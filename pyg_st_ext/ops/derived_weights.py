"""Weights that are derived from parameters in every call, but differentiated once per backward pass.

No version counter sees an update through `.data` or by a CUDA graph replay, so values are never reused. Only the
autograd node is: the gradients of all calls are summed there, and then propagated to the parameters together.
On CUDA, where host time dominates, the calls also share their tensors, which each call overwrites.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from threading import get_ident
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import backend_setting, is_cuda
from pyg_st_ext.ops.modes import (
    has_saved_tensor_hooks,
    is_compiling,
    is_exporting,
    is_transform_active,
    suspend_autocast,
)
from pyg_st_ext.ops.streams import get_stream_key
from pyg_st_ext.ops.tape import Tape

type Weights = Sequence[Any]


@dataclass
class _Derivation:
    """One function of one set of parameters. The autograd graph of its first call owns it."""

    build: Callable[..., Weights]
    groups: Sequence[Sequence[Tensor]]
    options: tuple[Hashable, ...]
    saved: Sequence[Tensor]
    copied: Sequence[Tensor]
    # Those of `saved`, and then those of `copied`.
    versions: list[int]
    copies: Sequence[Tensor] = ()

    def update_copies(self) -> None:
        if self.copies:
            with torch.no_grad():
                torch._foreach_copy_(list(self.copies), list(self.copied))


@dataclass
class _Entry:
    derivation: _Derivation
    shared_weights: Weights | None = None
    tape: Tape | None = None


_entries: WeakValueDictionary[Hashable, _Entry] = WeakValueDictionary()


def derive_weights(
    build: Callable[..., Weights],
    groups: Sequence[Sequence[Tensor]],
    *options: Hashable,
    saved: Sequence[Tensor] = (),
    copied: Sequence[Tensor] = (),
) -> Weights:
    """Return `build(*groups, *options)`.

    Args:
        build: A pure function without in-place operations. It returns a tuple of None and of tensors that do not
            alias the parameters.
        groups: Lists of parameters.
        *options: Further arguments of `build`.
        saved: Parameters that the gradient reads. Changing one in place before the backward pass raises an error.
        copied: The other parameters that the gradient reads. They are copied, and so may change.
    """
    if is_compiling() or is_exporting() or is_transform_active():
        return build(*groups, *options)
    with suspend_autocast():
        if not torch.is_grad_enabled() or has_saved_tensor_hooks():
            return build(*groups, *options)
        parameters = list(chain.from_iterable(groups))
        versions = _get_versions(parameters)
        # A node runs on the stream of its forward call, which must not be outside a capture.
        key = (build, options, get_stream_key(parameters[0]), *map(id, parameters), *versions)
        if is_taped := is_cuda(parameters[0]) and backend_setting.get() == "auto":
            # A tape reads fixed addresses, and has no node per call whose edges would reveal a frozen parameter.
            # Another thread would read its results while they are being overwritten.
            key += (get_ident(), *[(each.data_ptr(), each.stride(), each.requires_grad) for each in parameters])
        entry = _entries.get(key)
        if entry is None:
            # A loop with a backward pass per call only ever gets here, where autograd needs no Python.
            weights = build(*groups, *options)
            if (node := _find_node(weights)) is not None:
                derivation = _Derivation(build, groups, options, saved, copied, _get_versions([*saved, *copied]))
                entry = _entries[key] = _Entry(derivation)
                node.register_prehook(partial(_remove_entry, key, entry))
            return weights
        if (shared_weights := entry.shared_weights) is not None:
            entry.derivation.update_copies()
            if entry.tape is not None:
                entry.tape.replay()
                return shared_weights
            weights = _Recompute.apply(entry.derivation, *parameters, *shared_weights)
            # Freezing a parameter, or moving it to another device and back, replaces its gradient accumulator.
            if _get_edges(weights)[: len(parameters)] == _get_edges(shared_weights):
                return weights
        tape = Tape() if is_taped else None
        weights = _SharedNode.apply(entry.derivation, tape, *parameters)
        entry.tape = tape
        entry.shared_weights = weights
        return weights


def _find_node(weights: Weights) -> Any:
    for weight in weights:
        if weight is not None and weight.requires_grad:
            return weight.grad_fn
    return None


def _get_edges(weights: Weights) -> tuple[Any, ...]:
    node = _find_node(weights)
    return () if node is None else node.next_functions


def _get_versions(parameters: Sequence[Tensor]) -> list[int]:
    return [0 if each.is_inference() else each._version for each in parameters]


def _replace_value(tensor: Tensor, value: Tensor | None) -> Tensor:
    """Return a tensor with the autograd history of `tensor`, and `value` if there is one."""
    if value is not None:
        tensor = tensor.clone()
        tensor.detach().copy_(value)
    return tensor


def _remove_entry(key: Hashable, entry: _Entry, grad_outputs: object) -> None:
    """`entry` is an argument so that the hook keeps it alive."""
    _entries.pop(key, None)


class _SharedNode(torch.autograd.Function):
    """Saves no tensors, so that it serves any number of backward passes."""

    @staticmethod
    def forward(ctx: Any, derivation: _Derivation, tape: Tape | None, *parameters: Tensor) -> Weights:
        ctx.derivation = derivation
        derivation.copies = [each.clone() for each in derivation.copied]
        if tape is None:
            return derivation.build(*derivation.groups, *derivation.options)
        # The aliases keep the parameters' storages alive, so that no other tensor gets their addresses.
        groups = [[each.detach() for each in group] for group in derivation.groups]
        with tape:
            weights = derivation.build(*groups, *derivation.options)
        # `.data` has its own version counter, so a replay does not invalidate the earlier calls' saved tensors.
        return tuple(None if weight is None else weight.data for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        derivation: _Derivation = ctx.derivation
        parameters = list(chain.from_iterable(derivation.groups))
        saved_count = len(derivation.saved)
        if derivation.versions[:saved_count] != _get_versions(derivation.saved):
            raise RuntimeError(
                "A parameter needed for gradient computation has been modified by an inplace operation since the "
                "forward pass. Call backward() before optimizer.step(), and detach the state that is carried over."
            )
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), suspend_autocast():
            # Differentiating the parameters themselves would run their hooks twice.
            views = [each.view_as(each).requires_grad_() for each in parameters]
            if derivation.versions[saved_count:] != _get_versions(derivation.copied):
                copies = dict(zip(derivation.copied, derivation.copies, strict=True))
                views = [_replace_value(view, copies.get(each)) for view, each in zip(views, parameters, strict=True)]
            remaining = iter(views)
            groups = [list(islice(remaining, len(group))) for group in derivation.groups]
            weights = derivation.build(*groups, *derivation.options)
        outputs = [weight for weight in weights if weight is not None]
        grads = [grad for grad in grad_outputs if grad is not None]
        return None, None, *torch.autograd.grad(outputs, views, grads, create_graph=create_graph)


class _Recompute(torch.autograd.Function):
    """Returns the current values, and passes their gradients to the shared node."""

    @staticmethod
    def forward(ctx: Any, derivation: _Derivation, *parameters_and_shared_weights: Any) -> Weights:
        return derivation.build(*derivation.groups, *derivation.options)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> tuple[Tensor | None, ...]:
        return *[None] * (len(ctx.needs_input_grad) - len(grad_outputs)), *grad_outputs
