"""Making an optimizer's step capturable, while schedulers and checkpoints still see a float learning rate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

# Their fused kernels read the learning rate from a tensor.
CAPTURABLE_TYPES = Adam, AdamW, SGD


def is_capturable(optimizer: Optimizer) -> bool:
    if type(optimizer) not in CAPTURABLE_TYPES:
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    return all(
        not group["differentiable"]
        and not any(isinstance(beta, Tensor) for beta in group.get("betas", ()))
        and all(parameter.is_floating_point() and parameter.is_contiguous() for parameter in group["params"])
        for group in optimizer.param_groups
    )


def get_constants(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the settings that a recording freezes."""
    return [
        group | {"lr": None, "initial_lr": None, "params": len(group["params"])} for group in optimizer.param_groups
    ]


class DeviceLearningRates:
    """Switches `optimizer` to its fused kernel, and mirrors each group's learning rate in a tensor."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        # The CUDA kernels read a float32.
        dtype = torch.float64 if device.type == "cpu" else torch.float32
        self.tensors = [torch.zeros((), dtype=dtype, device=device) for _ in optimizer.param_groups]
        self.is_written = False
        for group in optimizer.param_groups:
            group.update(fused=True, foreach=False)
        for parameter, state in optimizer.state.items():
            if "step" in state:
                state["step"] = state["step"].to(parameter.device, torch.float32)

    def update_tensors(self) -> None:
        for group, tensor in zip(self.optimizer.param_groups, self.tensors, strict=True):
            lr = group["lr"]
            tensor.fill_(lr.reshape(()) if isinstance(lr, Tensor) else float(lr))

    @contextmanager
    def substitute_tensors(self, is_recording: bool = False) -> Iterator[None]:
        """Put the tensors into the parameter groups. Set `is_written` if the block assigns a learning rate."""
        groups = self.optimizer.param_groups
        originals: list[dict[str, Any]] = [
            {name: group[name] for name in ("lr", "capturable") if name in group} for group in groups
        ]
        versions = [tensor._version for tensor in self.tensors]
        for group, tensor in zip(groups, self.tensors, strict=True):
            group["lr"] = tensor
            # A fused step only checks this flag: it must be set in a capture, and warns outside of one.
            if "capturable" in group:
                group["capturable"] = is_recording
        try:
            yield
        finally:
            for group, original, tensor, version in zip(groups, originals, self.tensors, versions, strict=False):
                if group["lr"] is not tensor or tensor._version != version:
                    self.is_written = True
                    original["lr"] = float(group["lr"])
                group.update(original)
