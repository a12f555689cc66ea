"""The kernel registry: the only code that decides which implementation of an operator runs."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

from pyg_st_ext.ops import modes
from pyg_st_ext.ops.backends import ScopedSetting, backend_setting, can_run_numba, can_run_triton
from pyg_st_ext.ops.config import MIN_NUMBA_NUMEL
from pyg_st_ext.ops.library import flatten_args, register_composite_op, register_custom_op
from pyg_st_ext.ops.sparse import SparseMatrix

type Predicate = Callable[..., bool]
# "explicit": by the kernel's backward function, or else by the operator's gradient formula.
# "autograd": the kernel consists of differentiable operations. "first_order": those have no second derivative.
type Differentiation = Literal["explicit", "autograd", "first_order"]

NATIVE = "native"
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
OPERATORS: dict[str, Operator] = {}

_selection_log = ScopedSetting[list[tuple[str, str]] | None]("selection_log", None)


@dataclass(frozen=True)
class Kernel:
    """A function, or its name in `kernels/<package>/<module_name>.py`, where `<name>_backward` may accompany it.

    The forward function returns the outputs, followed by any residuals that its backward pass needs. The backward
    function takes `(needs_grad, *grad_outputs, *args, *residuals)` and returns the gradients of the leading `args`.
    """

    module_name: str
    function: Callable[..., Any] | str
    backend: str
    supports: Predicate | None
    prefers: Predicate | None
    differentiation: Differentiation

    @property
    def name(self) -> str:
        return self.function if isinstance(self.function, str) else self.function.__name__

    @cached_property
    def module(self) -> Any:
        package = self.backend if self.backend in ("numba", "triton") else "aten"
        return import_module(f"pyg_st_ext.ops.kernels.{package}.{self.module_name}")

    @cached_property
    def forward(self) -> Callable[..., Any]:
        return getattr(self.module, self.function) if isinstance(self.function, str) else self.function

    @cached_property
    def backward(self) -> Any:
        return getattr(self.module, f"{self.function}_backward", None) if isinstance(self.function, str) else None

    def is_preferred(self, args: Sequence[Any], tensor: Tensor) -> bool:
        if self.prefers is not None:
            return self.prefers(*args)
        return self.backend != "numba" or tensor.numel() >= MIN_NUMBA_NUMEL

    def is_supported(self, args: Sequence[Any], tensor: Tensor) -> bool:
        if self.backend == "numba":
            has_one_dtype = all(arg.dtype == tensor.dtype for arg in args if isinstance(arg, Tensor))
            if not (has_one_dtype and can_run_numba(tensor)):
                return False
        elif self.backend == "triton" and not can_run_triton(tensor):
            return False
        return self.supports is None or self.supports(*args)

    def __str__(self) -> str:
        return f"{self.backend}.{self.name}"


@dataclass(eq=False)
class Operator:
    """A function with a native form in plain differentiable torch, and kernels in order of priority.

    Args:
        name: The name in `torch.ops.pyg_st_ext`, and that of its kernels' modules.
        native: The definition, and the fallback.
        gradient: A differentiable formula, `(needs_grad, grad_output, *args, output) -> gradients`. An operator that
            has one is opaque to `torch.compile`, and the others are traced.
        should_save: From the arguments, which of them, and last whether the output, `gradient` reads.
        traced: The kernel that compilation and export trace, if the native form needs too much memory.
        autocast: Cast the floating-point tensors as autocast does for a matrix product.
        num_outputs: The number of results.
        module: The name of its kernels' modules, if it shares them with another operator.
    """

    name: str
    native: Callable[..., Any]
    _: KW_ONLY
    gradient: Callable[..., Sequence[Tensor | None]] | None = None
    should_save: Callable[..., Sequence[bool]] | None = None
    traced: Callable[..., Any] | None = None
    autocast: bool = False
    num_outputs: int = 1
    module: str | None = None

    def __post_init__(self) -> None:
        self.kernels: list[Kernel] = []
        if self.gradient is None:
            self.library_op = register_composite_op(self.name, self.native, self)
        else:
            self.library_op = register_custom_op(self.name, self.native, self, self.gradient)
        OPERATORS[self.name] = self

    def register(
        self,
        backend: str,
        function: Callable[..., Any] | str | None = None,
        *,
        supports: Predicate | None = None,
        prefers: Predicate | None = None,
        differentiation: Differentiation = "explicit",
    ) -> None:
        """Add a kernel below the existing ones. It is correct where it `supports` the arguments, and fastest where it
        `prefers` them. The backend `"auto"` marks a kernel that no forced backend selects."""
        names = self.module or self.name, function or self.name
        self.kernels.append(Kernel(*names, backend, supports, prefers, differentiation))

    def __call__(self, *args: Any) -> Any:
        tensor = _find_first_tensor(args)
        if self.autocast and (dtype := modes.get_autocast_dtype(tensor)) is not None:
            args = tuple(_cast_argument(arg, dtype) for arg in args)
        if modes.is_compiling() or type(tensor) not in ORDINARY_TYPES or modes.is_exporting():
            if self.gradient is None or modes.is_exporting() or modes.is_transform_active():
                return (self.traced or self.native)(*args)
            return self.library_op(*flatten_args(args), backend_setting.get())
        kernel = self.select_kernel(*args)
        if (log := _selection_log.get()) is not None:
            log.append((self.name, str(kernel or NATIVE)))
        return self.native(*args) if kernel is None else self.run_kernel(kernel, *args)

    def select_kernel(self, *args: Any) -> Kernel | None:
        """Return the kernel for these arguments, or None for the native form."""
        backend = backend_setting.get()
        if backend == "reference" or modes.is_transform_active():
            return None
        tensor = _find_first_tensor(args)
        if backend == "auto":
            for kernel in self.kernels:
                if kernel.is_preferred(args, tensor) and kernel.is_supported(args, tensor):
                    return kernel
            return None
        for forced in (backend, "torch"):
            supported = [each for each in self.kernels if each.backend == forced and each.is_supported(args, tensor)]
            if supported:
                return next((kernel for kernel in supported if kernel.is_preferred(args, tensor)), supported[-1])
        return None

    def run_kernel(self, kernel: Kernel, *args: Any) -> Any:
        if kernel.differentiation == "autograd":
            return kernel.forward(*args)
        if torch.is_grad_enabled():
            tensors = [_get_differentiable_tensor(arg) for arg in args]
            if any(tensor is not None and tensor.requires_grad for tensor in tensors):
                output = kernel.forward(*args) if kernel.differentiation == "first_order" else None
                return _KernelFunction.apply(self, kernel, args, output, *tensors)
        return self.split_results(kernel.forward(*args))[0]

    def run_backward(self, grad_outputs: Sequence[Any], *args: Any) -> Sequence[Any]:
        """Return all gradients of a stage without residuals, within the backward function of a larger kernel."""
        kernel = self.select_kernel(*args)
        if kernel is None:
            return _differentiate_native(self, [isinstance(arg, Tensor) for arg in args], grad_outputs, args)
        return kernel.backward([True] * len(args), *grad_outputs, *args)

    def split_results(self, results: Any) -> tuple[Any, Sequence[Any]]:
        """Return a kernel's output or outputs, and its residuals."""
        if isinstance(results, Tensor):
            return results, ()
        return results[0] if self.num_outputs == 1 else results[: self.num_outputs], results[self.num_outputs :]


@contextmanager
def record_kernels() -> Iterator[list[tuple[str, str]]]:
    """Within a `with` block, list `(operator, kernel)` for each operator that this thread calls.

    A kernel is named `"<backend>.<function>"`, or `"native"`.
    """
    log: list[tuple[str, str]] = []
    with _selection_log.override(log):
        yield log


class _KernelFunction(torch.autograd.Function):
    """Connects a kernel to autograd. `output` is the result of a `"first_order"` kernel, and otherwise None."""

    @staticmethod
    def forward(
        ctx: Any, operator: Operator, kernel: Kernel, args: Sequence[Any], output: Any, *tensors: Tensor | None
    ) -> Any:
        output, residuals = operator.split_results(kernel.forward(*args) if output is None else output)
        if operator.should_save is not None:
            pairs = zip((*tensors, output), operator.should_save(*args), strict=True)
            tensors = tuple(tensor if is_needed else None for tensor, is_needed in pairs)
        ctx.save_for_backward(*tensors, *residuals)
        ctx.constants = [None if isinstance(arg, Tensor) else arg for arg in args]
        ctx.operator = operator
        ctx.kernel = kernel
        # On CUDA the backward pass runs on another thread, which has its own settings.
        ctx.backend = backend_setting.get()
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        operator: Operator = ctx.operator
        kernel: Kernel = ctx.kernel
        saved = ctx.saved_tensors
        args = [tensor if value is None else value for value, tensor in zip(ctx.constants, saved, strict=False)]
        residuals = saved[len(args) :]
        needs_grad = ctx.needs_input_grad[4:]
        is_vectorized = modes.is_transform_active() or any(map(modes.is_batched_gradient, grad_outputs))
        is_first_order = not (is_vectorized or torch.is_grad_enabled())
        if is_first_order and kernel.differentiation == "first_order":
            return None, None, None, *grad_outputs, *[None] * len(args)
        with backend_setting.override("reference" if is_vectorized else ctx.backend), modes.suspend_autocast():
            if is_first_order and kernel.backward is not None:
                grads = kernel.backward(needs_grad, *map(Tensor.contiguous, grad_outputs), *args, *residuals)
            elif operator.gradient is not None:
                grads = operator.gradient(needs_grad, *grad_outputs, *args, *residuals)
            else:
                grads = _differentiate_native(operator, needs_grad, grad_outputs, args)
        return None, None, None, None, *grads, *[None] * (len(args) - len(grads))


def _differentiate_native(
    operator: Operator, needs_grad: Sequence[bool], grad_outputs: Sequence[Tensor], args: Sequence[Any]
) -> list[Tensor | None]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep an input that depends on another input from being counted twice.
        pairs = zip(args, needs_grad, strict=True)
        views = [arg.view_as(arg).requires_grad_() if needed else arg for arg, needed in pairs]
        outputs = operator.native(*views)
    inputs = [view for view, needed in zip(views, needs_grad, strict=True) if needed]
    grads = iter(torch.autograd.grad(outputs, inputs, grad_outputs, create_graph=create_graph, allow_unused=True))
    return [next(grads) if needed else None for needed in needs_grad]


def _find_first_tensor(args: Sequence[Any]) -> Tensor:
    for arg in args:
        if isinstance(arg, Tensor):
            return arg
        if isinstance(arg, list):
            return arg[0]
    raise TypeError(f"Expected a tensor among the arguments, got {[type(arg).__name__ for arg in args]}.")


def _get_differentiable_tensor(arg: Any) -> Tensor | None:
    return arg if isinstance(arg, Tensor) else arg.weight if isinstance(arg, SparseMatrix) else None


def _cast_argument(arg: Any, dtype: torch.dtype) -> Any:
    if isinstance(arg, list):
        return [tensor.to(dtype) for tensor in arg]
    return arg.to(dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else arg
