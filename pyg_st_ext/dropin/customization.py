"""Detection of hooks on the layers that normally only hold weights."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

from pyg_st_ext.nn.modules import GLOBAL_HOOKS, HOOKS, MESSAGE_HOOKS, is_customized
from pyg_st_ext.ops.modes import is_compiling

_get_hooks = itemgetter(*HOOKS)
_get_message_hooks = itemgetter(*MESSAGE_HOOKS)


def is_any_customized(layers: Iterable[Any]) -> bool:
    """`any(map(is_customized, layers))` without a Python call per submodule, since it runs for every snapshot."""
    if is_compiling():
        return any(is_customized(layer) for layer in layers)
    modules = list(layers)
    for module in modules:
        if module is not None:
            attributes = module.__dict__
            if any(_get_hooks(attributes)):
                return True
            is_message_passing = MESSAGE_HOOKS[0] in attributes
            if is_message_passing and (any(_get_message_hooks(attributes)) or module.flow != "source_to_target"):
                return True
            modules += attributes["_modules"].values()
    return any(GLOBAL_HOOKS)
