"""Modules with parameters that belong to particular nodes or pairs of nodes."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.ops.cache import Cached
from pyg_st_ext.ops.modes import is_compiling, unwrap_transforms


class TransductiveModule(nn.Module):
    """Names its parameters and buffers per node and per pair, each with the axis that indexes them.

    `node_lists` names buffers `[N, k]` that hold, for each node, the indices of other nodes.
    """

    node_axes: Mapping[str, int] = {}
    pair_axes: Mapping[str, int] = {}
    node_lists: tuple[str, ...] = ()
    _buffer_cache: "_BufferCache"

    def __init__(self) -> None:
        super().__init__()
        self.clear_buffer_graph()

    def get_buffer_graph(self, name: str, build: Callable[[Tensor], Graph]) -> Graph:
        """Return `build` of a buffer, cached until it is written or replaced, so that no pass compares its values."""
        if not is_compiling():
            buffer = unwrap_transforms(getattr(self, name))
            if buffer.is_inference():
                return build(buffer)
            if self._buffer_cache.source is not buffer or self._buffer_cache.version != buffer._version:
                self._buffer_cache = _BufferCache(self._buffers, buffer)
        return self._buffer_cache.get_or_compute(_build_from_buffer, name, build)

    def clear_buffer_graph(self) -> None:
        """Call this after writing such a buffer, which compiled code does not detect."""
        self._buffer_cache = _BufferCache(self._buffers, None)

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        self.clear_buffer_graph()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self.clear_buffer_graph()
        return super()._apply(*args, **kwargs)


class _BufferCache(Cached):
    def __init__(self, buffers: dict[str, Any], source: Tensor | None) -> None:
        super().__init__()
        self.buffers = buffers
        self.source = source
        self.version = None if source is None else source._version


def _build_from_buffer(cache: _BufferCache, name: str, build: Callable[[Tensor], Graph]) -> Graph:
    return build(cache.buffers[name] if cache.source is None else cache.source)


def select_nodes(replica: nn.Module, nodes: Tensor, pairs: Tensor) -> None:
    """Replace the parameters and buffers of a replica by their entries for some of its nodes and pairs."""
    for module in replica.modules():
        if not isinstance(module, TransductiveModule):
            continue
        for axes, index in ((module.node_axes, nodes), (module.pair_axes, pairs)):
            for name, axis in axes.items():
                # A pruned parameter is recomputed from the other two.
                for stored in (name, f"{name}_orig", f"{name}_mask"):
                    if (tensor := getattr(module, stored, None)) is not None:
                        _replace_tensor(module, stored, tensor.index_select(axis, index))
        for name in module.node_lists:
            if (lists := getattr(module, name)) is not None:
                _replace_tensor(module, name, _relabel_lists(lists, nodes))


def _replace_tensor(module: nn.Module, name: str, tensor: Tensor) -> None:
    stores: list[Any] = [module._parameters, module._buffers]
    next((store for store in stores if name in store), module.__dict__)[name] = tensor


def _relabel_lists(lists: Tensor, nodes: Tensor) -> Tensor:
    """Return the lists of `nodes` in their own numbering. An excluded node is replaced by the list's owner."""
    local = torch.arange(len(nodes), device=nodes.device)
    relabeled = lists.new_full((len(lists),), -1).index_put_((nodes,), local)[lists[nodes]]
    return relabeled.where(relabeled >= 0, local[:, None])
