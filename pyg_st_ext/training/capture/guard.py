"""Detecting changes of the host state that a recording has frozen."""

import random
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pyg_st_ext.nn.modules import GLOBAL_HOOKS, has_explainer, is_customized
from pyg_st_ext.training.capture.optimizer import get_constants

SCALAR_TYPES = bool, int, float, str, type(None)


class StateGuard:
    """Remembers the attributes of modules and of an optimizer, and the addresses of their tensors.

    It is checked before every replay, so it compares live views of the containers by identity.
    """

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, tensors: Sequence[Tensor]) -> None:
        self.optimizer = optimizer
        self.tensors = tensors
        # Graphs are derived from such buffers, and cached until they are written.
        self.index_buffers = [buffer for buffer in model.buffers() if buffer.dim() and not buffer.is_floating_point()]
        namespaces = [vars(module) for module in model.modules()]
        attributes = chain.from_iterable(namespace.values() for namespace in namespaces)
        containers = [*namespaces, *GLOBAL_HOOKS, *(value for value in attributes if isinstance(value, dict | list))]
        if optimizer is not None:
            containers += [vars(optimizer), optimizer.state, *optimizer.state.values()]
            containers += [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
        self.empty_containers = [container for container in containers if not container]
        self.views = [each.values() if isinstance(each, dict) else each for each in containers if each]
        self.values = list(chain.from_iterable(self.views))
        self.properties = self._collect_properties()

    def is_valid(self) -> bool:
        values = list(chain.from_iterable(self.views))
        return (
            len(values) == len(self.values)
            and (all(map(is_, values, self.values)) or all(map(_is_same_value, values, self.values)))
            and not any(self.empty_containers)
            and self._collect_properties() == self.properties
        )

    def _collect_properties(self) -> list[Any]:
        return [
            [(tensor.data_ptr(), tensor.requires_grad, _has_hooks(tensor)) for tensor in self.tensors],
            [buffer._version for buffer in self.index_buffers],
            None if self.optimizer is None else get_constants(self.optimizer),
        ]


def find_observer(model: nn.Module, tensors: Iterable[Tensor] = ()) -> str | None:
    """Describe Python code that must run in each pass, which a replay would skip."""
    if is_customized(model) or any(map(_has_hooks, chain(model.parameters(), tensors))):
        return "a module or a parameter has a hook"
    if has_explainer(model):
        return "an explainer is attached to the model"
    return "anomaly detection is enabled" if torch.is_anomaly_enabled() else None


def get_host_random_state(device: torch.device) -> list[Any]:
    """Return the state of the generators that a replay on `device` does not advance."""
    _, numpy_key, *numpy_position = np.random.get_state()
    torch_state = None if device.type == "cpu" else torch.get_rng_state().numpy().tobytes()
    return [random.getstate(), np.asarray(numpy_key).tobytes(), numpy_position, torch_state]


def _has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def _is_same_value(value: Any, other: Any) -> bool:
    return value is other or (type(value) is type(other) and isinstance(value, SCALAR_TYPES) and value == other)
