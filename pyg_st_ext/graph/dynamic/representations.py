"""The public representations of a dynamic graph.

Their `to_...` methods return each other, so they share one module. The tensor algorithms are in `conversions`.
"""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, overload

import torch
from torch import Tensor

from pyg_st_ext._validation import check_choice, check_counts
from pyg_st_ext.graph.dynamic import conversions, signals
from pyg_st_ext.graph.dynamic.inputs import (
    as_edges,
    as_indices,
    as_tensor,
    as_weights,
    check_length,
    check_shape,
    count_nodes,
    refuse,
)
from pyg_st_ext.graph.dynamic.limits import MAX_DENSE, check_size
from pyg_st_ext.graph.dynamic.log import EventLog
from pyg_st_ext.graph.dynamic.presence import Presence, as_mask
from pyg_st_ext.graph.dynamic.ranges import edge_keys, expand, key_edges, merge_ranges, sum_repeats
from pyg_st_ext.graph.dynamic.times import ENDLESS, Times, align, endless, read_boundaries, read_like, show
from pyg_st_ext.graph.dynamic.windows import make_boundaries
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.graph.validation import check_edge_index


class GraphSequence:
    """The graphs `G_0 .. G_{T−1}` on one numbering of the nodes, in memory linear in their edges.

    `sequence[k]` is a prepared :class:`Graph`, built on first use and then kept; `sequence[a:b]` is a view.
    The constructor trusts its arguments; :meth:`from_graphs`, :meth:`from_edges` and :meth:`from_signal` check theirs.

    Attributes:
        x: The node features `[T, N, ...]`, or None.
        presence: Which nodes exist at which step, or None if all always do.
        boundaries: The `T + 1` times between which the snapshots lie, or None.
    """

    def __init__(self, edge_index: Tensor, edge_weight: Tensor, bounds: Tensor, num_nodes: int) -> None:
        self.num_nodes = num_nodes
        self.x: Tensor | None = None
        self.presence: Presence | None = None
        self.boundaries: Times | None = None
        # Each snapshot's range of edges, `[T, 2]`. Unlike offsets, these let snapshots share one stored graph.
        self._edge_index, self._edge_weight, self._bounds = edge_index, edge_weight, bounds
        self._graphs: dict[Hashable, Graph] = {}

    @classmethod
    def from_graphs(
        cls,
        edge_indices: Sequence[Any],
        edge_weights: Sequence[Any] | None = None,
        num_nodes: int | None = None,
        *,
        present: Any = None,
        x: Any = None,
    ) -> GraphSequence:
        """From a list of graphs. One that is listed several times, as the same object, is stored once.

        Args:
            edge_indices: A `[2, E_k]` array or tensor for each snapshot.
            edge_weights: `[E_k]` for each snapshot; 1 where None.
            num_nodes: By default that of `x` or `present`, or else one more than the largest index.
            present: A `[T, N]` mask; `"active"` for the nodes that have an edge in the snapshot; or `"span"` for
                each node from the first to the last snapshot in which it has one. By default all nodes, always.
            x: The node features, `[T, N, ...]`.
        """
        edge_weights = [None] * len(edge_indices) if edge_weights is None else edge_weights
        check_length("edge_weights", len(edge_weights), len(edge_indices))
        given = list(zip(edge_indices, edge_weights, strict=True))
        seen: dict[tuple[int, int], int] = {}
        origins = [seen.setdefault((id(edges), id(weight)), step) for step, (edges, weight) in enumerate(given)]
        edges = {step: as_edges(given[step][0]) for step in seen.values()}
        x = None if x is None else as_tensor("x", x)
        num_nodes = count_nodes(_stated_nodes(num_nodes, x, present), *edges.values())
        weights, sizes = [torch.empty(0)], torch.zeros(len(given), dtype=torch.long)
        for step, edge_index in edges.items():
            try:
                check_edge_index(edge_index, num_nodes)
                weights.append(as_weights(given[step][1], edge_index.size(1)))
            except ValueError as error:
                raise ValueError(f"In snapshot {step}: {error}") from None
            sizes[step] = edge_index.size(1)
        joined = torch.cat([as_edges(None), *(edge_index.long() for edge_index in edges.values())], dim=1)
        return cls(joined, torch.cat(weights), _bounds(sizes)[origins], num_nodes)._set_nodes(present, x)

    @classmethod
    def from_edges(
        cls,
        edge_index: Any,
        step: Any,
        edge_weight: Any = None,
        num_nodes: int | None = None,
        *,
        num_steps: int,
        present: Any = None,
        x: Any = None,
        boundaries: Any = None,
    ) -> GraphSequence:
        """The inverse of :meth:`edges`: from all edges, `[2, E]`, and the snapshot of each, `[E]`, in any order."""
        check_counts(0, num_steps=num_steps)
        edge_index, step = as_edges(edge_index), as_indices("step", as_tensor("step", step), num_steps)
        x = None if x is None else as_tensor("x", x)
        num_nodes = count_nodes(_stated_nodes(num_nodes, x, present), edge_index)
        check_edge_index(edge_index, num_nodes)
        check_shape("step", step, edge_index.size(1))
        order, bounds = step.argsort(stable=True), _bounds(step.bincount(minlength=num_steps))
        sequence = cls(edge_index.long()[:, order], as_weights(edge_weight, len(step))[order], bounds, num_nodes)
        sequence.boundaries = None if boundaries is None else show(*read_boundaries(boundaries, num_steps))
        return sequence._set_nodes(present, x)

    @classmethod
    def from_signal(cls, signal: Any) -> GraphSequence:
        """From a PyG-T signal, with a static or changing graph and static or changing features.

        The features become `x` where all have one shape. A snapshot with `n` rows of features holds the nodes
        `0 .. n − 1`, unless the extra feature `present` marks them. Targets and other extra features are not read.
        """
        edge_indices, edge_weights = signals.read_graphs(signal)
        num_nodes, present, x = signals.read_nodes(signal)
        return cls.from_graphs(edge_indices, edge_weights, num_nodes)._set_nodes(present, x)

    def _set_nodes(self, present: Any, x: Tensor | None) -> GraphSequence:
        if present is not None:
            self.presence = Presence.of(present, *self.edges()[:2], self.num_nodes, len(self))
        if x is not None:
            check_shape("x", x, len(self), self.num_nodes, more=True)
        self.x = x
        return self

    def with_x(self, x: Any) -> GraphSequence:
        """The same graphs with the node features `x`, `[T, N, ...]`."""
        return self[:]._set_nodes(None, None if x is None else as_tensor("x", x))

    @property
    def present(self) -> Tensor | None:
        """:attr:`presence` as a dense `[T, N]` mask, built on each call."""
        return None if self.presence is None else self.presence.to_dense()

    @property
    def num_edges(self) -> int:
        """Of all snapshots together."""
        return int(self._bounds.diff().sum())

    def edges(self) -> tuple[Tensor, Tensor, Tensor]:
        """All snapshots' edges in order, `[2, ΣE_k]`, with the step and the weight of each."""
        step, position = expand(self._bounds[:, 0], self._bounds[:, 1], held=len(self._edge_weight))
        return self._edge_index[:, position], step, self._edge_weight[position]

    def to_signal(self, features: Any = None, targets: Any = None) -> Any:
        """A `DynamicGraphTemporalSignal`. Where nodes come and go, it has the integer extra feature `present`.

        Args:
            features: `[N, ...]` for each snapshot. By default `x`, or else arrays of shape `[N, 0]`.
            targets: An array for each snapshot.
        """
        bounds = [tuple(pair) for pair in self._bounds.tolist()]
        stored = {pair: tuple(part.numpy().copy() for part in self._stored(*pair)) for pair in set(bounds)}
        features = self.x if features is None else features
        return signals.write_signal([stored[pair] for pair in bounds], self.num_nodes, self.presence, features, targets)

    def to_edge_oriented(self) -> EdgeOrientedGraph:
        """The union of all edges, each with its series of weights."""
        return EdgeOrientedGraph.from_snapshots(self)

    def to_node_oriented(self, cross: bool = False) -> NodeOrientedGraph:
        """A copy of each node for each step at which it exists. `cross` adds `(u, k) → (v, k + 1)` for each edge."""
        return NodeOrientedGraph.from_snapshots(self, cross)

    def to_contacts(self, boundaries: Any = None) -> Contacts:
        """A weighted contact at `τ_k` for each edge of `G_k`. `τ` defaults to :attr:`boundaries`, or `0 .. T`."""
        (times, dated), ((src, dst), step, weight) = self._times(boundaries), self.edges()
        return Contacts(src, dst, show(times[step], dated), weight, num_nodes=self.num_nodes)

    def to_events(self, boundaries: Any = None) -> Events:
        """An event for each run of snapshots that hold an edge, without weights. `τ` is as in :meth:`to_contacts`."""
        return self._runs(*self._times(boundaries))

    def to_stream(self, boundaries: Any = None) -> Stream:
        """The differences of consecutive edge sets at `τ_k`, without the weights. `τ` is as in :meth:`to_contacts`."""
        times, dated = self._times(boundaries)
        # Nothing deletes the edges of the last snapshot.
        times[-1] = endless(times)
        return self._runs(times, dated).to_stream()

    def _times(self, boundaries: Any) -> tuple[Tensor, bool]:
        boundaries = self.boundaries if boundaries is None else boundaries
        return read_boundaries(torch.arange(len(self) + 1) if boundaries is None else boundaries, len(self))

    def _runs(self, times: Tensor, dated: bool) -> Events:
        edge_index, step, _ = self.edges()
        key, first, stop = merge_ranges(edge_keys(edge_index, self.num_nodes), step, step + 1)
        src, dst = key_edges(key, self.num_nodes)
        return Events(src, dst, show(times[first], dated), end=show(times[stop], dated), num_nodes=self.num_nodes)

    def __len__(self) -> int:
        return len(self._bounds)

    def __iter__(self) -> Iterator[Graph]:
        return (self[step] for step in range(len(self)))

    @overload
    def __getitem__(self, index: int) -> Graph: ...
    @overload
    def __getitem__(self, index: slice) -> GraphSequence: ...
    def __getitem__(self, index: int | slice) -> Graph | GraphSequence:
        if isinstance(index, slice):
            return self._sliced(index)
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"Expected the index of one of {len(self)} snapshots, got {index}.")
        step = operator.index(index) % len(self)
        bounds = tuple(self._bounds[step].tolist())
        if bounds not in self._graphs:
            self._graphs[bounds] = Graph(*self._stored(*bounds), self.num_nodes)
        if self.presence is None:
            return self._graphs[bounds]
        key = self.presence.steps[step]
        if key not in self._graphs:
            self._graphs[key] = self._graphs[bounds].with_present(self.presence.mask(step))
        return self._graphs[key]

    def _stored(self, first: int, stop: int) -> tuple[Tensor, Tensor]:
        return self._edge_index[:, first:stop], self._edge_weight[first:stop]

    def _sliced(self, index: slice) -> GraphSequence:
        first, stop, stride = index.indices(len(self))
        if stride != 1:
            raise ValueError(f"Expected a slice of consecutive snapshots, got a stride of {stride}.")
        part, view = slice(first, max(first, stop)), copy.copy(self)
        view._bounds, view._graphs = self._bounds[part], self._graphs
        view.x = None if self.x is None else self.x[part]
        view.presence = None if self.presence is None else self.presence.sliced(part)
        view.boundaries = None if self.boundaries is None else self.boundaries[first : part.stop + 1]
        return view

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graphs": {}}

    def __repr__(self) -> str:
        return f"GraphSequence(num_steps={len(self)}, num_nodes={self.num_nodes}, num_edges={self.num_edges})"


class Contacts(EventLog):
    """Contacts `(u, v, t)`, each from the source `u` to the target `v`.

    Args:
        src: The sources, `[E]`.
        dst: The targets, `[E]`.
        t: Numbers or dates, `[E]`, in any order.
        weight: `[E]`; kept as the attribute `"weight"`.
        num_nodes: By default, one more than the largest node.
        attributes: Further values by name, each with a row for each contact.
    """

    def __init__(
        self,
        src: Any,
        dst: Any,
        t: Any,
        weight: Any = None,
        *,
        num_nodes: int | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        self._read(src, dst, t, num_nodes, attributes if weight is None else {**(attributes or {}), "weight": weight})
        if weight is not None:
            as_weights(weight, len(self))

    @property
    def weight(self) -> Tensor | None:
        return None if "weight" not in self.attributes else as_weights(self.attributes["weight"], len(self))

    def to_snapshots(
        self,
        boundaries: Any = None,
        *,
        step: Any = None,
        start: Any = None,
        weight: Literal["count", "binary", "sum"] = "count",
        cumulative: bool = False,
        present: Any = None,
    ) -> GraphSequence:
        """Snapshot `k` holds the contacts in `[τ_k, τ_{k+1})`. Those outside the boundaries are left out.

        Args:
            boundaries: The increasing times `τ_0 .. τ_T`.
            step: In their place, the length of a window. The windows then hold every contact.
            start: Where the steps begin; by default at the first contact.
            weight: The number of an edge's contacts, 1, or the sum of their weights.
            cumulative: Whether a snapshot also holds the contacts of the windows before it.
            present: A `[T, N]` mask, `"active"` or `"span"`, as in :meth:`GraphSequence.from_graphs`.
        """
        check_choice("weight", weight, ("count", "binary", "sum"))
        values = self.weight if weight == "sum" else as_weights(None, len(self))
        if values is None:
            raise ValueError("Expected contacts with weights to sum, got none. Pass weight= to Contacts.")
        t, boundaries = align(self._t, make_boundaries(self._t, self._t, self._dated, boundaries, step, start))
        key, window, total = conversions.discretize_contacts(self._keys(), t, values, boundaries, cumulative)
        return _build_sequence(
            self, key, window, None if weight == "binary" else total.to(values.dtype), boundaries, present
        )

    def to_events(self, duration: Any = 0) -> Events:
        """Events that start at the contacts, and last one `duration` for all or one each."""
        return Events(self.src, self.dst, self.t, duration, num_nodes=self.num_nodes, attributes=self.attributes)


class Events(EventLog):
    """Events `(u, v, t, Δ)`: the edge `u → v` is active during `[t, t + Δ)`. With `Δ = 0` it is a contact.

    The other arguments are those of :class:`Contacts`.

    Args:
        duration: `[E]`, or one for all. An event without an end has `inf`, or NaT among timedeltas.
        end: In place of `duration`, the times `t + Δ`.
    """

    _columns = ("duration", "end")

    def __init__(
        self,
        src: Any,
        dst: Any,
        t: Any,
        duration: Any = None,
        *,
        end: Any = None,
        num_nodes: int | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        if (duration is None) == (end is None):
            raise ValueError(f"Expected either duration or end, got {'neither' if end is None else 'both'}.")
        order = self._read(src, dst, t, num_nodes, attributes)
        name, values = ("duration", duration) if end is None else ("end", end)
        given = read_like(name, values, self._dated, "m" if end is None else "M", may_be_endless=True)
        given = given if given.dim() else given.expand(len(self))
        check_shape(name, given, len(self))
        # In the caller's order, so that an error names the caller's row.
        t, given = align(self._t.scatter(0, order, self._t), given)
        is_open = given == endless(given)
        if end is None:
            refuse(show(given, self._dated, "m"), given < 0, "durations of 0 or more")
            duration, end = given, (t + given).masked_fill(is_open, endless(t))
        else:
            refuse(show(given, self._dated), given < t, "ends no earlier than their starts")
            duration, end = (given - t).masked_fill(is_open, endless(t)), given
        refuse(t, (end < t) | (duration < 0), "events whose end and duration fit int64")
        # Both are kept, as in floats neither gives back the other exactly.
        self._t, self._duration, self._end, self._given = t[order], duration[order], end[order], name

    @property
    def end(self) -> Times:
        """Exact, in the type of :attr:`t`. Without an end it is `inf`, NaT among dates, or 2⁶³ − 1 among integers."""
        return show(self._end, self._dated)

    @property
    def duration(self) -> Times:
        """Without an end it is `inf`, which makes integers float64, or NaT among timedeltas."""
        if self._dated or self._duration.is_floating_point() or not (self._duration == ENDLESS).any():
            return show(self._duration, self._dated, "m")
        return self._duration.double().masked_fill(self._duration == ENDLESS, math.inf)

    def _own_columns(self) -> dict[str, Tensor]:
        return {self._given: self._duration if self._given == "duration" else self._end}

    def to_snapshots(
        self,
        boundaries: Any = None,
        *,
        step: Any = None,
        start: Any = None,
        weight: Literal["binary", "overlap"] = "binary",
        present: Any = None,
    ) -> GraphSequence:
        """Snapshot `k` holds the edges that are active in `[τ_k, τ_{k+1})`. Events are cut off at `τ_0` and `τ_T`.

        The other arguments are those of :meth:`Contacts.to_snapshots`. Steps reach every start and finite end.

        Args:
            weight: 1, or for how long in the window the edge is active: in seconds, if the times are dates. Time in
                which its events overlap each other counts once.
        """
        check_choice("weight", weight, ("binary", "overlap"))
        boundaries = make_boundaries(self._t, self._end, self._dated, boundaries, step, start)
        t, end, boundaries = align(self._t, self._end, boundaries)
        key, window, overlap = conversions.discretize_events(self._keys(), t, end, boundaries)
        if weight == "binary":
            return _build_sequence(self, key, window, None, boundaries, present)
        refuse(overlap, overlap < 0, "overlaps that fit int64")
        return _build_sequence(self, key, window, overlap.double() / (1e9 if self._dated else 1), boundaries, present)

    def to_stream(self) -> Stream:
        """An insertion at each start and a deletion at each end.

        A pair's overlapping or touching events are merged first, so the attributes are left behind.
        """
        key, t, sign = conversions.convert_intervals_to_updates(self._keys(), self._t, self._end)
        src, dst = key_edges(key, self.num_nodes)
        return Stream(src, dst, show(t, self._dated), sign, num_nodes=self.num_nodes)

    def to_contacts(self) -> Contacts:
        """A contact at the start of each event, with its attributes and without its duration."""
        return Contacts(self.src, self.dst, self.t, num_nodes=self.num_nodes, attributes=self.attributes)


class Stream(EventLog):
    """Updates `(u, v, t, δ)` to a graph that starts empty. Those at one time apply in the order given.

    The other arguments are those of :class:`Contacts`.

    Args:
        sign: `[E]`: +1 inserts the edge `u → v`, and −1 deletes it.
        strict: Whether to refuse inserting a present edge or deleting an absent one. Otherwise they change nothing.
    """

    _columns = ("sign",)

    def __init__(
        self,
        src: Any,
        dst: Any,
        t: Any,
        sign: Any,
        *,
        strict: bool = False,
        num_nodes: int | None = None,
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        order = self._read(src, dst, t, num_nodes, attributes)
        sign = as_tensor("sign", sign)
        check_shape("sign", sign, len(self))
        refuse(sign, sign.double().abs() != 1, "a sign of +1 or −1")
        self.sign = sign.long()[order]
        if strict:
            by_edge, changes = conversions.find_effective_updates(self._keys(), self.sign)
            if not changes.all():
                row = int(by_edge[~changes].min())
                what = "an insertion of the present" if self.sign[row] > 0 else "a deletion of the absent"
                raise ValueError(
                    f"Expected each update to change the graph, got {what} edge {int(self.src[row])} -> "
                    f"{int(self.dst[row])} at position {int(order[row])}."
                )

    def _own_columns(self) -> dict[str, Tensor]:
        return {"sign": self.sign}

    def to_snapshots(
        self, boundaries: Any = None, *, step: Any = None, start: Any = None, present: Any = None
    ) -> GraphSequence:
        """Snapshot `k` is the graph after all updates before `τ_{k+1}`, also those before `τ_0`. Weights are 1.

        The arguments are those of :meth:`Contacts.to_snapshots`.
        """
        boundaries = make_boundaries(self._t, self._t, self._dated, boundaries, step, start)
        key, t, end = conversions.convert_updates_to_intervals(self._keys(), self._t, self.sign)
        t, end, boundaries = align(t, end, boundaries)
        key, window = conversions.discretize_stream(key, t, end, boundaries)
        return _build_sequence(self, key, window, None, boundaries, present)

    def to_events(self) -> Events:
        """An event from each insertion to its deletion, or without an end. The attributes are left behind."""
        key, t, end = conversions.convert_updates_to_intervals(self._keys(), self._t, self.sign)
        src, dst = key_edges(key, self.num_nodes)
        return Events(src, dst, show(t, self._dated), end=show(end, self._dated), num_nodes=self.num_nodes)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StaticForm:
    """The fields that both static representations keep from a `GraphSequence`."""

    edge_index: Tensor
    x: Tensor | None
    num_nodes: int
    num_steps: int
    presence: Presence | None
    boundaries: Times | None

    @staticmethod
    def _frame(sequence: GraphSequence) -> dict[str, Any]:
        names = "num_nodes", "presence", "boundaries"
        return {"num_steps": len(sequence), **{name: getattr(sequence, name) for name in names}}

    def _snapshots(self, edge_index: Tensor, step: Tensor, weight: Tensor, x: Tensor | None) -> GraphSequence:
        return GraphSequence.from_edges(
            edge_index,
            step,
            weight,
            self.num_nodes,
            num_steps=self.num_steps,
            present=self.presence,
            x=x,
            boundaries=self.boundaries,
        )

    def __repr__(self) -> str:
        sizes = f"num_steps={self.num_steps}, num_nodes={self.num_nodes}, num_edges={self.edge_index.size(1)}"
        return f"{type(self).__name__}({sizes})"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EdgeOrientedGraph(StaticForm):
    """The union of the snapshots, with their weights as sorted triples `(edge, step, weight)`.

    Attributes:
        edge_index: `[2, E_union]`, sorted by source and then target.
        edge: Each triple's column in `edge_index`. An edge that a snapshot repeats has one triple, with the sum.
        x: The node features `[N, T, ...]`, or None.
    """

    edge: Tensor
    step: Tensor
    weight: Tensor

    @classmethod
    def from_snapshots(cls, sequence: GraphSequence) -> EdgeOrientedGraph:
        edge_index, step, weight = sequence.edges()
        key, step, weight = sum_repeats(edge_keys(edge_index, sequence.num_nodes), step, weight)
        key, edge = key.unique_consecutive(return_inverse=True)
        x = None if sequence.x is None else sequence.x.transpose(0, 1)
        edge_index = key_edges(key, sequence.num_nodes)
        return cls(edge_index=edge_index, edge=edge, step=step, weight=weight, x=x, **cls._frame(sequence))

    @classmethod
    def from_dense(
        cls, edge_index: Any, weight: Any, mask: Any = None, num_nodes: int | None = None
    ) -> EdgeOrientedGraph:
        """The inverse of :meth:`to_dense`. Without a mask, an edge exists where its weight is not 0."""
        edge_index, weight = as_edges(edge_index), as_tensor("weight", weight)
        num_nodes = count_nodes(num_nodes, edge_index)
        check_edge_index(edge_index, num_nodes)
        check_shape("weight", weight, edge_index.size(1), weight.size(-1) if weight.dim() else 1)
        mask = weight != 0 if mask is None else as_mask("mask", mask, *weight.shape)
        edge, step = mask.nonzero().T
        sequence = GraphSequence.from_edges(edge_index[:, edge], step, weight[mask], num_nodes, num_steps=mask.size(1))
        return cls.from_snapshots(sequence)

    def to_dense(self) -> tuple[Tensor, Tensor]:
        """The weights `[E_union, T]`, 0 where an edge is absent, and the mask of where it exists."""
        shape = self.edge_index.size(1), self.num_steps
        check_size(shape[0] * shape[1], MAX_DENSE, "dense weights")
        weight, mask = self.weight.new_zeros(shape), torch.zeros(shape, dtype=torch.bool)
        weight[self.edge, self.step], mask[self.edge, self.step] = self.weight, True
        return weight, mask

    def to_snapshots(self) -> GraphSequence:
        x = None if self.x is None else self.x.transpose(0, 1)
        return self._snapshots(self.edge_index[:, self.edge], self.step, self.weight, x)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class NodeOrientedGraph(StaticForm):
    """The copies `(i, k)`, numbered `k · N + i` with the absent ones skipped. No edge leads back in time.

    Attributes:
        node: Each copy's node, `[C]`.
        step: Each copy's step, `[C]`.
        edge_index: The edges between copies, type by type.
        edge_type: `SPATIAL` for a snapshot's edge `(u, k) → (v, k)`; `TEMPORAL`, with weight 1, from a copy to its
            node's next one; `CROSS` for a snapshot's edge again, as `(u, k) → (v, k + 1)`.
        x: The copies' features `[C, ...]`, or None.
    """

    SPATIAL: ClassVar[int] = 0
    TEMPORAL: ClassVar[int] = 1
    CROSS: ClassVar[int] = 2

    node: Tensor
    step: Tensor
    edge_weight: Tensor
    edge_type: Tensor

    @classmethod
    def from_snapshots(cls, sequence: GraphSequence, cross: bool = False) -> NodeOrientedGraph:
        """With `cross`, each edge also leads to its target's copy at the next step, where there is one."""
        node, step, temporal = conversions.create_node_copies(sequence.presence, sequence.num_nodes, len(sequence))
        edge_index, edge_step, weight = sequence.edges()
        spatial = (edge_index + edge_step * sequence.num_nodes).contiguous()
        if sequence.presence is not None:
            spatial = torch.searchsorted(step * sequence.num_nodes + node, spatial)
        edges = [spatial, temporal]
        weights = [weight, weight.new_ones(temporal.size(1))]
        if cross:
            cross_edges, exists = conversions.create_cross_edges(spatial, temporal, step)
            edges.append(cross_edges)
            weights.append(weight[exists])
        return cls(
            node=node,
            step=step,
            edge_index=torch.cat(edges, dim=1),
            edge_weight=torch.cat(weights),
            edge_type=torch.repeat_interleave(torch.tensor([len(part) for part in weights])),
            x=None if sequence.x is None else sequence.x[step, node],
            **cls._frame(sequence),
        )

    @property
    def num_copies(self) -> int:
        return len(self.node)

    def to_graph(self, edge_type: int | None = None) -> Graph:
        """The prepared graph of all edges, or of one type. `SPATIAL` propagates all snapshots in one product."""
        check_choice("edge_type", edge_type, (None, self.SPATIAL, self.TEMPORAL, self.CROSS))
        chosen = slice(None) if edge_type is None else self.edge_type == edge_type
        return Graph(self.edge_index[:, chosen], self.edge_weight[chosen], self.num_copies)

    def to_snapshots(self) -> GraphSequence:
        """An absent node has no copy, so its features come back as 0."""
        spatial, x = self.edge_type == self.SPATIAL, None
        if self.x is not None:
            x = self.x.new_zeros(self.num_steps, self.num_nodes, *self.x.shape[1:])
            x[self.step, self.node] = self.x
        ends = self.edge_index[:, spatial]
        return self._snapshots(self.node[ends], self.step[ends[0]], self.edge_weight[spatial], x)


def _build_sequence(
    log: EventLog, key: Tensor, step: Tensor, weight: Tensor | None, boundaries: Tensor, present: Any
) -> GraphSequence:
    return GraphSequence.from_edges(
        key_edges(key, log.num_nodes),
        step,
        weight,
        log.num_nodes,
        num_steps=len(boundaries) - 1,
        present=present,
        boundaries=show(boundaries, log._dated),
    )


def _bounds(sizes: Tensor) -> Tensor:
    stop = sizes.cumsum(0)
    return torch.stack([stop - sizes, stop], dim=1)


def _stated_nodes(num_nodes: int | None, x: Tensor | None, present: Any) -> int | None:
    """The number of nodes that the caller has given, in so many words or by a shape."""
    if num_nodes is not None:
        return num_nodes
    if x is not None and x.dim() > 1:
        return x.size(1)
    if isinstance(present, Presence):
        return present.num_nodes
    return None if isinstance(present, str | None) or not len(present) else as_tensor("present", present[0]).numel()
