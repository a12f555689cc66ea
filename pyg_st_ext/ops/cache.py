"""Memoization of the values that are derived from a graph, also across `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from pyg_st_ext.ops.modes import is_compiling, suspend_modes

MAX_RESULTS = 32
ATTRIBUTE_PREFIX = "_derived_"

_tokens = count()
_instances: WeakValueDictionary[int, Cached] = WeakValueDictionary()
# Each derivation that compiled code reads: its function, which options are tokens of instances, and the options.
_recipes: list[tuple[Callable[..., Any], tuple[bool, ...], tuple[Any, ...]]] = []


class Cached:
    """An immutable object that memoizes functions of itself.

    Compiled code reads each result as an attribute. When its guards look that attribute up on another instance,
    `__getattr__` computes it there, outside the traced region, so a new instance needs no recompilation.
    """

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}
        self._token = -1
        self._handle: Tensor | None = None
        if not is_compiling():
            self._token = next(_tokens)
            _instances[self._token] = self
            # The compiler guards on the identity of an object that it passes on, but not on the value of a tensor.
            with suspend_modes():
                self._handle = torch.full((), self._token, device="cpu")

    def get_or_compute[T](self, build: Callable[..., T], *options: Hashable) -> T:
        """Return `build(self, *options)`, computed once."""
        if is_compiling():
            if self._handle is None:
                return build(self, *options)
            is_token = tuple(isinstance(option, Cached) for option in options)
            values = [option._token if isinstance(option, Cached) else option for option in options]
            constants = [guard_scalar(value) if isinstance(value, (int, float)) else value for value in values]
            return getattr(self, _register_recipe(self._handle, build, is_token, *constants))
        key = (build, options)
        try:
            return self._results[key]
        except KeyError:
            pass
        with suspend_modes():
            result = build(self, *options)
        if len(self._results) >= MAX_RESULTS:
            self._results.pop(next(iter(self._results)), None)
        return self._results.setdefault(key, result)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(ATTRIBUTE_PREFIX):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        build, is_token, values = _recipes[int(name.removeprefix(ATTRIBUTE_PREFIX))]
        options = (_instances[value] if flag else value for flag, value in zip(is_token, values, strict=True))
        self.__dict__[name] = self.get_or_compute(build, *options)
        return self.__dict__[name]

    def __getstate__(self) -> dict[str, Any]:
        """Copies start with an empty cache."""
        excluded = (ATTRIBUTE_PREFIX, "_results", "_token", "_handle")
        return {name: value for name, value in self.__dict__.items() if not name.startswith(excluded)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        Cached.__init__(self)


@torch.compiler.assume_constant_result
def _register_recipe(handle: Tensor, build: Callable[..., Any], is_token: tuple[bool, ...], *values: Any) -> str:
    """Compute a result and return the name of its attribute. The compiler runs this instead of tracing it."""
    recipe = (build, is_token, values)
    if recipe not in _recipes:
        _recipes.append(recipe)
    name = f"{ATTRIBUTE_PREFIX}{_recipes.index(recipe)}"
    getattr(_instances[int(handle)], name)
    return name
