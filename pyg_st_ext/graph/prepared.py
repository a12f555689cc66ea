"""The prepared graph: validated and sorted once, with a cache of what is derived from it."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable

import torch
from torch import Tensor
from torch_geometric import EdgeIndex

from pyg_st_ext._validation import check_tensor
from pyg_st_ext.graph.validation import check_edge_index, check_edge_weight, check_node_count, check_present
from pyg_st_ext.ops.cache import Cached
from pyg_st_ext.ops.modes import (
    get_accumulation_dtype,
    is_compiling,
    is_differentiable,
    suspend_modes,
    unwrap_transforms,
)
from pyg_st_ext.ops.sparse import Pattern


class Graph(Cached):
    """A directed graph, ready for the sparse operators. Repeated edges add their weights.

    The arguments are copied, except weights that require a gradient, now or later: those are read in every pass.

    Args:
        edge_index: Sources and targets, `[2, E]`.
        edge_weight: `[E]` or `[E, 1]`; 1 where absent.
        num_nodes: By default the size of an `EdgeIndex`, or else one more than the largest index.
    """

    # False if it probably serves one pass only, which does not repay the costlier derived forms.
    is_static = True

    def __init__(self, edge_index: Tensor, edge_weight: Tensor | None = None, num_nodes: int | None = None) -> None:
        super().__init__()
        check_tensor("edge_index", edge_index)
        edge_index, num_nodes = unpack_edge_index(edge_index, num_nodes)
        with suspend_modes():
            if num_nodes is None:
                num_nodes = int(edge_index.double().nan_to_num().max()) + 1 if edge_index.numel() else 0
            check_node_count(num_nodes)
            check_edge_index(edge_index, num_nodes)
            self.edge_index = edge_index.to(torch.long, copy=True)
            source, target = self.edge_index
            self.pattern, self._entry_index = Pattern.from_pairs(source, target, num_nodes, num_nodes)
        self.num_nodes = num_nodes
        self.num_edges = edge_index.size(1)
        self.edge_mask: Tensor | None = None
        self.batch: Tensor | None = None
        self.present: Tensor | None = None
        self._set_weight(edge_weight)

    def _set_weight(self, edge_weight: Tensor | None) -> None:
        if edge_weight is None:
            with suspend_modes():
                edge_weight = torch.ones(self.num_edges, device=self.edge_index.device)
        check_edge_weight(edge_weight, self.num_edges)
        self.dtype = get_accumulation_dtype(edge_weight.dtype)
        self._caller_weight = edge_weight
        self._weight_copy: Tensor | None = None
        if not (is_compiling() or is_differentiable(edge_weight)):
            with suspend_modes():
                self._weight_copy = edge_weight.clone()

    def _get_learned_weight(self) -> Tensor | None:
        if self._weight_copy is None:
            return self._caller_weight
        for weight in (self._caller_weight, self._weight_copy):
            if weight.requires_grad:
                if not is_compiling():
                    # Permanently: a parameter that is frozen for a while may change again.
                    self._caller_weight = weight
                    self._weight_copy = None
                return weight
        return None

    @property
    def edge_weight(self) -> Tensor:
        """The weights in the caller's edge order."""
        learned = self._get_learned_weight()
        weight = self._weight_copy if learned is None else learned
        assert weight is not None
        return weight.flatten().to(self.edge_index.device, self.dtype)

    @property
    def is_constant(self) -> bool:
        return self._get_learned_weight() is None and self.edge_mask is None

    def merged(self, values: Tensor) -> Tensor:
        """Sum values given in the caller's edge order into the entries of :attr:`pattern`."""
        return values.new_zeros(self.pattern.num_entries).index_add(0, self._entry_index, values)

    def masked(self, values: Tensor) -> Tensor:
        """As :meth:`merged`, after an explainer's edge mask has scaled each value."""
        return self.merged(values if self.edge_mask is None else values * self.edge_mask)

    def mask_on(self, pattern: Pattern) -> Tensor:
        """Return an explainer's mask on the entries of `pattern` that are edges, and 1 on the others."""
        entry_index, is_found = pattern.locate(self.pattern.source, self.pattern.target)
        ones = torch.ones_like(self.edge_weight)
        mask = (self.masked(ones) / self.merged(ones))[is_found]
        return mask.new_ones(pattern.num_entries).index_copy(0, entry_index[is_found], mask)

    def with_weight(self, edge_weight: Tensor | None) -> Graph:
        """Return the same edges, without sorting them again, with other weights."""
        graph = self._copy()
        graph._set_weight(edge_weight)
        return graph

    def with_batch(self, batch: Tensor) -> Graph:
        """Return the graph as a disjoint union, whose parts are normalized separately. `batch` is PyG's vector."""
        graph = self._copy()
        graph.batch = unwrap_transforms(batch)
        if (batch.device, batch.dtype) != (self.edge_index.device, torch.long):
            with suspend_modes():
                graph.batch = graph.batch.to(self.edge_index.device, torch.long)
        return graph

    def with_present(self, present: Tensor | None) -> Graph:
        """Return the graph at a step when only the nodes in `present`, a boolean `[N]`, exist. None means all."""
        graph = self._copy()
        graph.present = None
        graph.is_static = self.is_static and present is None
        if present is not None:
            check_present(present, self.edge_index, self.num_nodes)
            with suspend_modes():
                graph.present = unwrap_transforms(present).to(self.edge_index.device, copy=True)
        return graph

    def with_mask(self, edge_mask: Tensor) -> Graph:
        """Return the graph under an explainer's mask, which scales messages and leaves degrees unchanged."""
        if edge_mask.shape != (self.num_edges,):
            raise ValueError(f"Expected a mask over {self.num_edges} edges, got shape {list(edge_mask.shape)}.")
        graph = self._copy()
        graph.edge_mask = edge_mask
        return graph

    def to(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Graph:
        """Return the graph on `device`, computing in `dtype` or float32, whichever is wider. It is moved only once."""
        dtype = self.dtype if dtype is None else torch.float64 if dtype == torch.float64 else torch.float32
        if device == self.edge_index.device and dtype == self.dtype:
            return self
        graph = self.get_or_compute(_move_graph, torch.device(device), dtype, self._get_learned_weight() is None)
        return graph if self.edge_mask is None else graph.with_mask(self.edge_mask.to(device))

    def derive[T](self, build: Callable[..., T], *options: Hashable) -> T:
        """Return `build(self, *options)`, computed once if the weights are constant and no option is a tensor."""
        if not self.is_constant or any(isinstance(option, Tensor) for option in options):
            return build(self, *options)
        return self.get_or_compute(build, *options)

    def derive_from_structure[T](self, build: Callable[..., T], *options: Hashable) -> T:
        """Return `build(self.pattern, *options)`, computed once for all weights."""
        return self.pattern.get_or_compute(build, *options)

    def check_same_edges(self, other: Graph, owner: str) -> None:
        """Reject a graph with other edges than this one, to which the parameters of `owner` belong."""
        own = self.to(other.edge_index.device, other.dtype).pattern
        if own is not other.pattern and not other.derive_from_structure(Pattern.is_equal, own):
            raise ValueError(
                f"{owner} has parameters for the nodes and edges of its own graph ({self.num_nodes} nodes, "
                f"{self.num_edges} edges), and got another graph ({other.num_nodes} nodes, {other.num_edges} edges). "
                "Build a new one for that graph."
            )

    def check_same_weights(self, other: Graph, owner: str) -> None:
        """Reject a graph with these edges but other weights, beyond float32's rounding."""
        own = self.to(other.edge_index.device, other.dtype)
        if own is not other and not other.derive(_has_same_weights, own):
            raise ValueError(f"{owner} was prepared on its own graph's edge weights, and got others. Pass those.")

    def checksum(self) -> int:
        """Return a checksum of the edges, independent of their order and weights."""
        return zlib.crc32(self.pattern.edge_index.as_tensor().numpy(force=True).astype("<i8"))

    def _copy(self) -> Graph:
        graph = object.__new__(Graph)
        Cached.__init__(graph)
        for name in _FIELDS:
            setattr(graph, name, getattr(self, name))
        graph.is_static = False
        return graph

    def __repr__(self) -> str:
        return f"Graph(num_nodes={self.num_nodes}, num_edges={self.num_edges})"


_FIELDS = (
    *("num_nodes", "num_edges", "edge_index", "pattern", "_entry_index", "edge_mask", "batch", "present"),
    *("dtype", "_caller_weight", "_weight_copy"),
)


def unpack_edge_index(edge_index: Tensor, num_nodes: int | None) -> tuple[Tensor, int | None]:
    """Return an ordinary tensor, and the number of nodes that the caller or an `EdgeIndex` declares."""
    if not isinstance(edge_index, EdgeIndex):
        return unwrap_transforms(edge_index), num_nodes
    declared = max((size for size in edge_index.sparse_size() if size is not None), default=None)
    if declared is not None and num_nodes is not None and declared > num_nodes:
        raise ValueError(f"Expected features for the {declared} nodes of the EdgeIndex's sparse_size, got {num_nodes}.")
    tensor = edge_index.as_tensor()
    if num_nodes is None and declared is not None:
        num_nodes = max(declared, int(tensor.max()) + 1 if tensor.numel() else 0)
    return tensor, num_nodes


def _move_graph(graph: Graph, device: torch.device, dtype: torch.dtype, is_constant: bool) -> Graph:
    """`is_constant` is part of the cache key, since weights may start to require a gradient."""
    is_same_device = device == graph.edge_index.device
    moved = graph._copy() if is_same_device else Graph(graph.edge_index.to(device), num_nodes=graph.num_nodes)
    moved.dtype = dtype
    moved.is_static = graph.is_static
    moved.edge_mask = None
    learned = graph._get_learned_weight()
    moved._caller_weight = graph._caller_weight if learned is None else learned
    moved._weight_copy = None if not is_constant or graph._weight_copy is None else graph._weight_copy.to(device)
    moved.present = None if graph.present is None else graph.present.to(device)
    moved.batch = None if graph.batch is None else graph.batch.to(device)
    return moved


def _has_same_weights(first: Graph, second: Graph) -> bool:
    return torch.allclose(first.merged(first.edge_weight), second.merged(second.edge_weight), atol=0)
