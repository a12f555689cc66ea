"""Registration of an operator with `torch.library`, where a graph is its CSR tensors."""

from collections.abc import Callable, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import backend_setting

NAMESPACE = "pyg_st_ext"
SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    int: "SymInt",
    float: "float",
    bool: "bool",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
}

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


class Signature:
    """The schema of a native form, read from its annotations.

    A class with `LIBRARY_TYPES`, `to_library_args` and `from_library_args` expands to several arguments.
    """

    def __init__(self, native: Callable[..., Any]) -> None:
        self.annotations = get_type_hints(native)
        self.returns = SCHEMA_TYPES[self.annotations.pop("return")]
        self.arguments: list[str] = []
        self.slices: list[slice] = []
        for name, annotation in self.annotations.items():
            start = len(self.arguments)
            if annotation in SCHEMA_TYPES:
                self.arguments.append(f"{SCHEMA_TYPES[annotation]} {name}")
            else:
                self.arguments += [f"{kind} {name}_{index}" for index, kind in enumerate(annotation.LIBRARY_TYPES)]
            self.slices.append(slice(start, len(self.arguments)))

    def format_schema(self, *extra_arguments: str) -> str:
        return f"({', '.join([*self.arguments, *extra_arguments])}) -> {self.returns}"

    def unflatten(self, values: Sequence[Any]) -> list[Any]:
        return [
            values[indices.start] if annotation in SCHEMA_TYPES else annotation.from_library_args(*values[indices])
            for annotation, indices in zip(self.annotations.values(), self.slices, strict=True)
        ]


def flatten_args(args: Sequence[Any]) -> list[Any]:
    return [value for arg in args for value in (arg.to_library_args() if hasattr(arg, "LIBRARY_TYPES") else [arg])]


def register_composite_op(name: str, native: Callable[..., Any], dispatch: Callable[..., Any]) -> Any:
    """Register an operator that decomposes under tracing, which supplies its fake and its autograd formula."""
    signature = Signature(native)
    _library.define(name + signature.format_schema())
    _library.impl(name, lambda *values: dispatch(*signature.unflatten(values)), "CompositeImplicitAutograd")
    return getattr(getattr(torch.ops, NAMESPACE), name).default


def register_custom_op(
    name: str, native: Callable[..., Tensor], dispatch: Callable[..., Tensor], gradient: Callable[..., Sequence[Any]]
) -> Any:
    """Register an operator that is opaque to the compiler. Its last argument names the backend."""
    signature = Signature(native)
    # The differentiable tensor of each argument is the last one that it expands to.
    gradient_indices = [indices.stop - 1 for indices in signature.slices]

    def run_forward(*values: Any) -> Tensor:
        with backend_setting.override(values[-1]):
            return dispatch(*signature.unflatten(values)).contiguous()

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in inputs), output)

    def run_backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        *tensors, output = ctx.saved_tensors
        values = [value if tensor is None else tensor for value, tensor in zip(ctx.constants, tensors, strict=True)]
        needs_grad = [ctx.needs_input_grad[index] for index in gradient_indices]
        with backend_setting.override(values[-1]):
            grads = gradient(needs_grad, grad_output, *signature.unflatten(values), output)
        by_index = dict(zip(gradient_indices, grads, strict=False))
        return tuple(by_index.get(index) for index in range(len(values)))

    schema = signature.format_schema("str backend")
    custom_op = torch.library.custom_op(f"{NAMESPACE}::{name}", run_forward, mutates_args=(), schema=schema)
    custom_op.register_fake(lambda *values: native(*signature.unflatten(values)).contiguous())
    custom_op.register_autograd(run_backward, setup_context=setup_context)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
