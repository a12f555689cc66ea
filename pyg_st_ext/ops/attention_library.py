"""The fused attention kernels as custom operators, which compiled code calls instead of tracing them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.library import NAMESPACE, Signature


def register_kernel_op(operator: Operator, create_outputs: Callable[..., tuple[Tensor, Tensor]]) -> Any:
    """Register the Triton kernel of `operator`, whose residuals are its output and the log-sum-exps.

    The custom operator returns those two, as `create_outputs(*args)` allocates them. Its arguments of type `Tensor`
    get contiguous gradients, and the others are constant.
    """
    kernel = next(kernel for kernel in operator.kernels if kernel.backend == "triton")
    signature = Signature(operator.native)
    pairs = zip(signature.annotations.values(), signature.slices, strict=True)
    gradient_indices = [indices.start for annotation, indices in pairs if annotation is Tensor]
    name = f"{NAMESPACE}::fused_{operator.name}"
    arguments = ", ".join(signature.arguments)

    def run_forward(*values: Any) -> tuple[Tensor, Tensor]:
        output, _, logsumexp = kernel.forward(*signature.unflatten(values))
        return output, logsumexp

    def run_backward(grad_output: Tensor, output: Tensor, logsumexp: Tensor, *values: Any) -> list[Tensor]:
        args = signature.unflatten(values)
        grads = kernel.backward([True] * len(args), grad_output, *args, output, logsumexp)
        return [grad for grad in grads if grad is not None]

    def create_gradients(grad_output: Tensor, output: Tensor, logsumexp: Tensor, *values: Any) -> list[Tensor]:
        return [values[index].new_empty(values[index].shape) for index in gradient_indices]

    def setup_context(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
        ctx.constants = [None if isinstance(value, Tensor) else value for value in inputs]
        ctx.save_for_backward(*output, *(value if isinstance(value, Tensor) else None for value in inputs))
        ctx.mark_non_differentiable(output[1])

    def compute_gradients(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        output, logsumexp, *tensors = ctx.saved_tensors
        values = [value if tensor is None else tensor for value, tensor in zip(ctx.constants, tensors, strict=True)]
        by_index = dict(zip(gradient_indices, backward_op(grad_output, output, logsumexp, *values), strict=True))
        return tuple(by_index.get(index) for index in range(len(values)))

    schema = f"(Tensor grad_output, Tensor output, Tensor logsumexp, {arguments}) -> Tensor[]"
    backward_op = torch.library.custom_op(f"{name}_backward", run_backward, mutates_args=(), schema=schema)
    backward_op.register_fake(create_gradients)
    forward_op = torch.library.custom_op(
        name, run_forward, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor)"
    )
    forward_op.register_fake(lambda *values: create_outputs(*signature.unflatten(values)))
    forward_op.register_autograd(compute_gradients, setup_context=setup_context)
    return getattr(getattr(torch.ops, NAMESPACE), f"fused_{operator.name}").default
