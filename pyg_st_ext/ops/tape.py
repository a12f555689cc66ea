"""Recomputation of a function's results in place, without its Python code and its views."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# For each function, its form that takes `out`.
OUT_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{each: each for each in (torch.cat, torch.stack, torch.column_stack, torch.linalg.vector_norm)},
    **{getattr(Tensor, name): getattr(torch, name) for name in ("add", "div", "sum", "mm", "bmm", "softmax")},
}


class Tape(TorchFunctionMode):
    """Records the calls in a `with` block that allocate a tensor. None may modify a tensor or require a gradient."""

    def __init__(self) -> None:
        super().__init__()
        self._steps: list[Callable[[], Any]] = []

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func in OUT_FUNCTIONS:
            self._steps.append(partial(OUT_FUNCTIONS[func], *args, **kwargs, out=result))
        elif isinstance(result, Tensor) and not result._is_view() and not any(result is arg for arg in args):
            self._steps.append(lambda: result.copy_(func(*args, **kwargs)))
        return result

    def replay(self) -> None:
        """Overwrite every recorded result with the value for the current contents of the inputs."""
        for step in self._steps:
            step()
