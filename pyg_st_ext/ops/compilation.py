"""Compilation of a model's cells and blocks by `torch.compile`, which fuses their element-wise operations."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops import modes
from pyg_st_ext.ops.backends import ScopedSetting, backend_setting, can_run_triton, is_cuda

BACKEND: Any = "inductor"
# For each kind of region in a process: every layer width, graph size and batch shape is a variant.
MAX_VARIANTS = 128

compilation_setting = ScopedSetting("compilation", False)
# Maps the `id` of a tensor that a region has read to that tensor and its alias for the next call.
_alias_setting = ScopedSetting[dict[int, tuple[Tensor, Tensor]] | None]("aliases", None)
_failed_keys: set[Hashable] = set()


def use_compilation(enabled: bool = True) -> AbstractContextManager[None]:
    """Compile the built-in cells and models that this thread trains on CUDA within a `with` block.

    Each new shape takes seconds to a minute, and also autotunes the sparse kernels. A cell is compiled once for all of
    its steps. If compilation fails, it warns and runs eagerly. As with `torch.compile`, a pass can be
    differentiated only once.
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"Expected enabled to be True or False, got {enabled!r}.")
    return compilation_setting.override(enabled)


def should_compile(x: Tensor) -> bool:
    # A caller's checkpoint would recompute outside of the `with` block.
    if modes.is_compiling() or not compilation_setting.get() or modes.has_saved_tensor_hooks():
        return False
    is_training = torch.is_grad_enabled() and not (modes.is_exporting() or modes.is_transform_active())
    return is_training and is_cuda(x) and can_run_triton(x) and backend_setting.get() != "reference"


def is_autotuning_enabled() -> bool:
    """A process that has waited for the compiler runs a long job. This is process-wide, for the backward thread."""
    return _get_compiled_call.cache_info().currsize > 0 and torch.cuda.is_initialized()


class RegionCompiler:
    """Runs functions through `torch.compile` during one forward pass.

    Args:
        settings: The values that the functions read and the compiler does not guard.
        merge_gradients: Accumulate the gradients of all tensors that several calls read by one kernel per call.
    """

    def __init__(self, settings: Hashable, merge_gradients: bool) -> None:
        self.settings = settings, backend_setting.get()
        self.aliases: dict[int, tuple[Tensor, Tensor]] | None = {} if merge_gradients else None

    def run[T](self, owner: type, function: Callable[..., T], *inputs: Any) -> T:
        key = owner, self.settings
        if key not in _failed_keys:
            try:
                with (
                    _alias_setting.override(self.aliases),
                    torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS),
                    # Otherwise the backward pass would be compiled later, where no fallback is possible.
                    torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
                ):
                    return _get_compiled_call(key)(function, *inputs)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                reason = str(error).strip().partition("\n")[0]
            # An error in the inputs also ends the trace. It is raised here, and does not disable compilation.
            output = function(*inputs)
            _failed_keys.add(key)
            warnings.warn(f"{owner.__name__} runs without compilation, which failed: {reason}", stacklevel=2)
            return output
        return function(*inputs)


def _call(function: Callable[..., Any], *inputs: Any) -> Any:
    return function(*inputs)


@cache
def _get_compiled_call(_: Hashable) -> Callable[..., Any]:
    # The compiler caches its results per code object.
    call = FunctionType(_call.__code__.replace(), globals())
    return torch.compile(call, backend=_compile_graph, dynamic=False, fullgraph=True)


def _compile_graph(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
    # Our kernels would copy a tensor with padded strides.
    with torch._inductor.config.patch(comprehensive_padding=False):
        return partial(_run_graph, torch._dynamo.lookup_backend(BACKEND)(graph, example_inputs))


def _run_graph(compiled: Callable[..., Any], *args: Any) -> Any:
    """Autograd would launch a kernel for each weight at each step, to add its gradient to that of the later steps."""
    aliases = _alias_setting.get()
    if aliases is None:
        return compiled(*args)
    tensors = [arg for arg in args if isinstance(arg, Tensor) and arg.requires_grad]
    outputs = _Duplicate.apply(*(aliases.get(id(tensor), (None, tensor))[1] for tensor in tensors))
    aliases.update(
        {id(tensor): (tensor, alias) for tensor, alias in zip(tensors, outputs[len(tensors) :], strict=True)}
    )
    current = {id(tensor): alias for tensor, alias in zip(tensors, outputs, strict=False)}
    return compiled(*(current.get(id(arg), arg) for arg in args))


class _Duplicate(torch.autograd.Function):
    """Returns its inputs twice, and adds all pairs of gradients in one launch."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for tensor in tensors * 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        pairs: Sequence[Any] = list(zip(grads[: len(grads) // 2], grads[len(grads) // 2 :], strict=True))
        complete = [pair for pair in pairs if pair[0] is not None and pair[1] is not None]
        sums = iter(torch._foreach_add(*zip(*complete, strict=True)) if complete else ())
        return tuple(second if first is None else first if second is None else next(sums) for first, second in pairs)
