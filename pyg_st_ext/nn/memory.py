"""Chunking and activation checkpointing, applied from outside to the blocks that a model declares."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial, wraps
from math import ceil
from typing import Any

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_optional_counts
from pyg_st_ext.nn.modules import isolate
from pyg_st_ext.ops import config
from pyg_st_ext.ops.backends import ScopedSetting
from pyg_st_ext.ops.concatenation import concatenate, split
from pyg_st_ext.ops.modes import is_compiling, is_exporting, is_transform_active
from pyg_st_ext.ops.recompute import count_saved_bytes, exceeds_memory_budget, recompute_setting, run

_chunk_setting = ScopedSetting[int | None]("chunk_numel", None)


def block[F: Callable[..., Tensor]](*axes: int, expansion: float = 1) -> Callable[[F], F]:
    """Declare a method of a module as a block, which may be run in chunks and recomputed in the backward pass.

    Its positional tensor arguments are split, and its keyword arguments are passed to every chunk.

    Args:
        *axes: The axes, of the positional tensors and of the result, whose entries it treats independently. A later
            axis is split only if single entries of the earlier ones are too large.
        expansion: About how many times as large as its inputs its largest activation is.
    """

    def decorate(method: F) -> F:
        @wraps(method)
        def run_method(self: nn.Module, *inputs: Any, **constants: Any) -> Tensor:
            function = partial(run_block, partial(method, self, **constants), owner=self)
            return apply_in_chunks(function, inputs, axes, expansion)

        return run_method  # type: ignore[return-value]

    return decorate


def use_chunk_size(numel: int | None) -> AbstractContextManager[None]:
    """Within a `with` block, run blocks in chunks whose activations have about `numel` elements, or the default."""
    check_optional_counts(numel=numel)
    return _chunk_setting.override(numel)


def get_chunk_numel(x: Tensor) -> int:
    return _chunk_setting.get() or config.get_thresholds(x).chunk_numel


def apply_in_chunks(
    function: Callable[..., Tensor], inputs: Sequence[Any], axes: Sequence[int], expansion: float = 1
) -> Tensor:
    """Return `function(*inputs)`, which treats the entries along `axes` independently. See :func:`block`."""
    x = inputs[0]
    row_count = x.numel() // max(1, x.size(-1))
    input_numel = sum(tensor.numel() for tensor in inputs if isinstance(tensor, Tensor))
    numel = ceil(expansion * max(input_numel, row_count * config.MIN_CHUNK_CHANNELS))
    if not axes or numel <= get_chunk_numel(x) or is_exporting():
        return function(*inputs)
    length = x.size(axes[0])
    if length == 1:
        return apply_in_chunks(function, inputs, axes[1:], expansion)
    size = ceil(length / ceil(length / max(1, get_chunk_numel(x) * length // numel)))
    columns = [
        split(value, size, axes[0]) if isinstance(value, Tensor) else [value] * ceil(length / size) for value in inputs
    ]
    remaining_axes = axes[1:] if size == 1 else ()
    outputs = [apply_in_chunks(function, chunk, remaining_axes, expansion) for chunk in zip(*columns, strict=True)]
    return concatenate(outputs, axes[0])


def run_block[T](function: Callable[..., T], *inputs: Any, owner: nn.Module | None = None) -> T:
    """Return `function(*inputs)`, checkpointed if this pass recomputes. `owner` holds the parameters that it reads."""
    recompute = recompute_setting.get()
    if recompute is None and is_compiling():
        numel = inputs[0].numel() // inputs[0].size(-1) * max(inputs[0].size(-1), config.MIN_CHUNK_CHANNELS)
        recompute = numel > config.COMPILED_CHECKPOINT_CHUNKS * get_chunk_numel(inputs[0])
    return run(function, *inputs, recompute=bool(recompute), owner=owner)


def apply_to_wide_rows(
    function: Callable[[Tensor], Tensor], x: Tensor, channels: int, owner: nn.Module | None = None
) -> Tensor:
    """Apply `function`, which expands each row of `x` to `channels`, in chunks that are always recomputed."""
    size = max(1, get_chunk_numel(x) // channels)
    if x.size(0) <= size:
        return function(x)
    return concatenate([run(function, rows, recompute=True, owner=owner) for rows in split(x, size, 0)], 0)


def should_recompute(module: nn.Module, row_count: int, count_activations: Callable[[], float]) -> bool:
    """Decide for a pass of `module` over `row_count` rows, which saves `count_activations()` elements."""
    forced = recompute_setting.get()
    if forced is not None:
        return forced
    if row_count < config.MIN_MEASURED_ROWS or (parameter := _find_parameter(module)) is None:
        return False
    return exceeds_memory_budget(count_activations() * parameter.element_size(), parameter)


def plan_recompute(decide: Callable[[], bool]) -> AbstractContextManager[None]:
    """Return the context for a pass, in which its blocks are checkpointed if `decide()` says so."""
    if is_compiling() or not torch.is_grad_enabled() or is_transform_active() or is_exporting():
        return nullcontext()
    return recompute_setting.override(decide())


def fit_batch_size(batch_size: int, row_count: int, count_activations: Callable[[], float], gpu_count: int) -> int:
    """Reduce `batch_size` to the most samples of `row_count` rows whose activations fit the devices' fixed budget."""
    if batch_size * row_count < config.MIN_MEASURED_ROWS:
        return batch_size
    budget = (config.GPU if gpu_count else config.CPU).activation_bytes
    per_device = int(budget // max(1, count_activations() * torch.float32.itemsize))
    return min(batch_size, max(1, per_device) * max(1, gpu_count))


def measure_activations[M: nn.Module](module: M, run_pass: Callable[[M], object]) -> float:
    """Return the number of elements that `run_pass(module)` saves for its backward pass, without side effects."""
    if (parameter := _find_parameter(module)) is None:
        return 0
    with recompute_setting.override(False):
        return count_saved_bytes(lambda: run_pass(isolate(module).train()), module) / parameter.element_size()


def _find_parameter(module: nn.Module) -> Tensor | None:
    """Return None also before the first pass of a lazy module, which cannot be measured yet."""
    return None if any(map(nn.parameter.is_lazy, module.parameters())) else next(module.parameters(), None)
