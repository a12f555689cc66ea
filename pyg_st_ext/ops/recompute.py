"""Checkpointing of one call, and the measurement of memory. `nn.memory` decides where they apply."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import copy_context
from typing import Any
from weakref import WeakSet

import psutil
import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from pyg_st_ext.ops.allocation import trim_heap
from pyg_st_ext.ops.backends import ScopedSetting, jit_setting
from pyg_st_ext.ops.config import CUDA_FREE_MEMORY_FRACTION, FREE_MEMORY_FRACTION, MIN_ACTIVATION_BYTES, get_thresholds
from pyg_st_ext.ops.modes import is_compiling, is_transform_active

STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked")

recompute_setting = ScopedSetting[bool | None]("recompute", None)


def use_recompute(enabled: bool | None) -> AbstractContextManager[None]:
    """Enable or disable activation checkpointing for the passes that this thread starts within a `with` block.

    By default, and with None, a model recomputes its activations when they would take more than a third of a GPU's
    free memory, or on the CPU more than half or 5 GB. Results are the same either way.
    """
    if not isinstance(enabled, bool | None):
        raise TypeError(f"Expected True, False or None, got {enabled!r}.")
    return recompute_setting.override(enabled)


def exceeds_memory_budget(activation_bytes: float, parameter: Tensor) -> bool:
    """Whether activations of this size should be recomputed on the device of `parameter`."""
    if activation_bytes < MIN_ACTIVATION_BYTES:
        return False
    if parameter.is_cuda:
        device = parameter.device
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return activation_bytes > CUDA_FREE_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes)
    free_bytes = psutil.virtual_memory().available
    return activation_bytes > min(FREE_MEMORY_FRACTION * free_bytes, get_thresholds(parameter).activation_bytes)


def count_saved_bytes(run_pass: Callable[[], object], module: nn.Module) -> int:
    """Return the bytes that `run_pass()` saves for its backward pass, apart from the parameters of `module`.

    The tensors are discarded at once, and the random number generators are restored.
    """
    parameters = list(module.parameters())
    storages = WeakSet(parameter.untyped_storage() for parameter in parameters)
    byte_counts = []

    def count_and_discard(tensor: Tensor) -> None:
        if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in storages:
            storages.add(storage)
            byte_counts.append(storage.nbytes())
            trim_heap()

    device = parameters[0].device
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.autograd.graph.saved_tensors_hooks(count_and_discard, lambda _: parameters[0]),
        jit_setting.override(False),
    ):
        run_pass()
    return sum(byte_counts)


def run[T](function: Callable[..., T], *inputs: object, recompute: bool, owner: nn.Module | None = None) -> T:
    """Return `function(*inputs)`. With `recompute`, the backward pass calls it again instead of saving activations.

    If `function` reads the parameters of a module, pass that module as `owner`.
    """
    # `torch.func` does not support the hooks on which checkpointing is built.
    if not (recompute and torch.is_grad_enabled()) or is_transform_active():
        return function(*inputs)
    if is_compiling():
        return checkpoint(function, *inputs, use_reentrant=False)
    with recompute_setting.override(False):
        context = copy_context()
    bound = function if owner is None else _BoundFunction(function, owner).call

    def run_once(*args: object) -> T:
        trim_heap()
        return context.copy().run(bound, *args)

    return checkpoint(run_once, *inputs, use_reentrant=False)


class _BoundFunction(nn.Module):
    """Calls a function with the tensors that `owner` had at first, which `functional_call` may have restored since."""

    def __init__(self, function: Callable[..., Any], owner: nn.Module) -> None:
        super().__init__()
        self.owner = owner
        self.functions = [function]
        self.tensors = self._get_tensors()

    def _get_tensors(self) -> dict[str, Tensor]:
        return dict(self.named_parameters()) | dict(self.named_buffers())

    def forward(self, *inputs: object) -> Any:
        return self.functions[0](*inputs)

    def call(self, *inputs: object) -> Any:
        tensors = self.tensors
        # Later calls update copies of a batch norm's statistics.
        self.tensors = {name: value.clone() if name.endswith(STATISTICS) else value for name, value in tensors.items()}
        # Substitution modifies the owner, which other threads may be using.
        if all(tensor is tensors.get(name) for name, tensor in self._get_tensors().items()):
            return self.forward(*inputs)
        return functional_call(self, tensors, inputs)
