"""Queries of torch's execution modes: compilation, tracing, function transforms and autocast."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import debug_unwrap
from torch.utils._python_dispatch import _disable_current_modes

from pyg_st_ext.ops.backends import is_cpu

is_compiling = torch.compiler.is_dynamo_compiling
suspend_autocast = torch._C._DisableAutocast


# Traced by torch 2.11, `torch.compiler.is_exporting` would be True in any compilation.
@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_transform_active() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def has_saved_tensor_hooks() -> bool:
    """Whether a checkpoint or other hooks take the saved tensors, so that a recomputation must save the same ones."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_batched_gradient(grad: Tensor) -> bool:
    """Whether `torch.autograd.grad(is_grads_batched=True)` has vectorized the backward pass."""
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_differentiable(tensor: Tensor) -> bool:
    """Whether reverse mode, forward mode or a function transform tracks `tensor`."""
    if tensor.requires_grad or is_compiling() or not is_transform_active():
        return tensor.requires_grad
    return debug_unwrap(tensor) is not tensor or forward_ad.unpack_dual(tensor).tangent is not None


def unwrap_transforms(tensor: Tensor) -> Tensor:
    """Return the tensor underneath `torch.func`'s wrappers, to read its values on the host."""
    return tensor if is_compiling() else debug_unwrap(tensor)


@contextmanager
def suspend_modes() -> Iterator[None]:
    """Create ordinary tensors, which may be cached and used in any later mode."""
    export_modes = _disable_current_modes() if torch.compiler.is_exporting() else nullcontext()
    tracing_state = torch._C._get_tracing_state()
    if tracing_state is not None:
        torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        with export_modes, torch.inference_mode(False), torch._C._DisableFuncTorch(), suspend_autocast():
            yield
    finally:
        if tracing_state is not None:
            torch._C._set_tracing_state(tracing_state)  # type: ignore[attr-defined]


def check_condition(condition: Tensor, message: str, synchronize: bool = False) -> bool:
    """Return whether `condition` holds.

    Under compilation, and on an accelerator unless `synchronize` is set, assert it on the device and return True.
    """
    if not (is_compiling() or torch.compiler.is_exporting()) and (synchronize or is_cpu(condition)):
        return bool(unwrap_transforms(condition).all())
    torch._assert_async(unwrap_transforms(condition).all(), message)
    return True


def get_accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def cast_to_accumulation_dtype(tensor: Tensor) -> Tensor:
    return tensor.to(get_accumulation_dtype(tensor.dtype))


def get_autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype to which autocast converts `tensor` for a matrix product, or None if it does not."""
    device_type = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return None
