"""Readings over time on the nodes of a graph."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from itertools import compress, pairwise
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_st_ext.data import timeline
from pyg_st_ext.data.arguments import as_numbers, changing_graph, checked_covariates, checked_ids, prepared_graph
from pyg_st_ext.data.files import PathLike
from pyg_st_ext.data.ids import listed, positions
from pyg_st_ext.data.reading.options import Options, Readings
from pyg_st_ext.data.reading.sources import read_graph, read_series
from pyg_st_ext.data.signals import window_signal
from pyg_st_ext.data.snapshots import signal_series
from pyg_st_ext.data.timeline import Time
from pyg_st_ext.data.windows import WindowDataset
from pyg_st_ext.data.writing import write_csv
from pyg_st_ext.graph import GraphSequence
from pyg_st_ext.graph.partitioning import induce_sequence, induce_subgraph
from pyg_st_ext.graph.pygt import Signal


class GraphSeries:
    """A series of readings on the nodes of a graph. NaN means missing, and zero means zero.

    Args:
        values: What to forecast, `[T, N]` or `[T, N, F]`: an array, a tensor or a memory map. It is not copied.
            A DataFrame also supplies `times` and `node_ids`.
        edge_index: The graph, as a `[2, E]` array or in any format that the operators take. For a changing
            graph, a list or a :class:`GraphSequence` with one for each step. The readings of absent nodes are missing.
        edge_weight: `[E]`; 1 where absent.
        times: `T` evenly spaced timestamps.
        node_ids: `N` distinct names.
        covariates: Further inputs, `[T, C]` or `[T, N, C]`.
        missing: A value that stands for a missing reading, such as 0. The values are then copied.
        channel_names: `F` names, by which a forecaster finds its channels in any order.

    Attributes:
        coordinates: Latitudes and longitudes `[N, 2]`, if the graph was read from them.
        conventions: The options to :meth:`read` another file of the same kind with, such as `missing` and `day_first`.
    """

    def __init__(
        self,
        values: Any,
        edge_index: Any = None,
        edge_weight: Any = None,
        *,
        times: Any = None,
        node_ids: Iterable[Any] | None = None,
        covariates: Any = None,
        missing: float | None = None,
        channel_names: Iterable[str] | None = None,
    ) -> None:
        if isinstance(values, pd.DataFrame):
            if times is None and isinstance(values.index, pd.DatetimeIndex):
                times = values.index
            if node_ids is None and not isinstance(values.columns, pd.RangeIndex):
                node_ids = values.columns
        values = as_numbers(values, "values")
        if values.ndim not in (2, 3) or values.size == 0:
            raise ValueError(f"Expected values [steps, nodes] or [steps, nodes, channels], got {list(values.shape)}.")
        if missing is not None:
            values = np.where(values == missing, np.nan, values)
        steps, nodes = values.shape[:2]
        self._values = values if values.ndim == 3 else values[:, :, None]
        self._covariates = None if covariates is None else checked_covariates(covariates, steps, nodes)
        self._times = None if times is None else timeline.regular_times(times, steps)
        # A part of a split keeps the steps before it, for its inputs to reach back into.
        self._start = 0
        self.node_ids = None if node_ids is None else checked_ids(node_ids, nodes)
        # Whether `node_ids` are the indices that `select_nodes` took from a series without ids.
        self.has_index_ids = False
        self.channel_names = None if channel_names is None else list(channel_names)
        if self.channel_names is not None and len(set(self.channel_names)) != self.num_channels:
            raise ValueError(f"Expected {self.num_channels} distinct channel names, got {self.channel_names}.")
        self.coordinates: np.ndarray | None = None
        self.conventions: dict[str, Any] = {} if missing is None else {"missing": missing}
        self._graphs = changing_graph(edge_index, edge_weight, steps, nodes)
        self.graph = prepared_graph(edge_index, edge_weight, nodes) if self._graphs is None else None
        if self._graphs is not None and (present := self._graphs.present) is not None:
            self._values = np.where(present.numpy()[..., None], self._values, np.nan)
            if self._covariates is not None and self._covariates.ndim == 3:
                self._covariates = np.where(present.numpy()[..., None], self._covariates, np.nan)

    @classmethod
    def read(cls, path: PathLike, graph: PathLike | pd.DataFrame | None = None, **options: Any) -> GraphSeries:
        """Read a series, and match a graph to its nodes. An ambiguous file gives an error that names an option.

        Args:
            path: A wide or long CSV or Parquet file, `.npz`, `.npy` (mapped, not loaded), HDF5, or a LibCity folder.
            graph: A matrix, an edge list or coordinates, in CSV, Parquet, `.npy`, `.npz` or DCRNN's `.pkl`.
            **options: See :class:`Options`.
        """
        return cls._from_sources(path, path if graph is None and Path(path).expanduser().is_dir() else graph, options)

    @classmethod
    def from_frame(
        cls, frame: pd.DataFrame, graph: PathLike | pd.DataFrame | None = None, **options: Any
    ) -> GraphSeries:
        """As :meth:`read`, from a wide or long DataFrame. `graph` may be one too, of edges or of coordinates."""
        if not isinstance(frame, pd.DataFrame):
            raise TypeError(f"Expected a DataFrame, got {type(frame).__name__}.")
        return cls._from_sources(frame, graph, options)

    @classmethod
    def _from_sources(cls, source: Any, graph: Any, given: dict[str, Any]) -> GraphSeries:
        options = Options.of(given)
        readings = read_series(source, options)
        network = None if graph is None else read_graph(graph, readings, options)
        *edges, ids, coordinates = network or (None, None, readings.node_ids, None)
        values, times, _, names = readings
        data = cls(values, *edges, times=times, node_ids=ids, missing=options.missing, channel_names=names)
        data.coordinates, data.conventions = coordinates, options.conventions
        return data

    @classmethod
    def from_signal(cls, signal: Signal) -> GraphSeries:
        """Recover the series behind a PyG-T signal whose snapshots are windows one step apart."""
        values, covariates = signal_series(signal)
        return cls(values, signal.edge_index, signal.edge_weight, covariates=covariates)

    @property
    def values(self) -> np.ndarray:
        """`[T, N, F]`."""
        return self._values[self._start :]

    @property
    def covariates(self) -> np.ndarray | None:
        return None if self._covariates is None else self._covariates[self._start :]

    @property
    def times(self) -> pd.DatetimeIndex | None:
        return None if self._times is None else self._times[self._start :]

    @property
    def graphs(self) -> GraphSequence | None:
        """The graph of each step, if it changes. Otherwise see `graph`."""
        return None if self._graphs is None else self._graphs[self._start :]

    @property
    def edge_index(self) -> Tensor | None:
        return None if self.graph is None else self.graph.edge_index.clone()

    @property
    def edge_weight(self) -> Tensor | None:
        return None if self.graph is None else self.graph.edge_weight.clone()

    @property
    def num_nodes(self) -> int:
        return self._values.shape[1]

    @property
    def num_channels(self) -> int:
        return self._values.shape[2]

    @property
    def num_covariates(self) -> int:
        return 0 if self._covariates is None else self._covariates.shape[-1]

    @property
    def steps_per_day(self) -> int | None:
        return None if self._times is None else timeline.steps_per_day(self._times)

    def __len__(self) -> int:
        return len(self._values) - self._start

    def __getitem__(self, steps: slice) -> GraphSeries:
        """A slice of time that stands alone: unlike a part of a split, it does not reach back."""
        if not isinstance(steps, slice) or steps.step not in (None, 1):
            raise TypeError(f"Expected a slice of consecutive steps, such as data[10:20], got {steps!r}.")
        first, stop, _ = steps.indices(len(self))
        if stop <= first:
            raise ValueError(f"The slice [{steps.start}:{steps.stop}] holds none of the {len(self)} steps.")
        return self._part(self._start + first, self._start + first, self._start + stop)

    def split(self, train: float | Time = 0.7, val: float | Time | None = None) -> tuple[GraphSeries, ...]:
        """Training, validation and test parts, in time order.

        A part's targets lie inside it; its inputs may reach back into earlier parts.

        Args:
            train: The training fraction, or the timestamp at which validation starts.
            val: The validation fraction, 0.1 by default, or the timestamp at which the test part starts.

        Returns:
            Three parts. With fractions that sum to 1, or with one timestamp, there is no test part.
        """
        if val is not None and isinstance(train, Real) != isinstance(val, Real):
            raise TypeError(f"Expected two fractions or two timestamps, got train={train!r} and val={val!r}.")
        if isinstance(train, Real):
            boundaries = _compute_split_boundaries(len(self), train, 0.1 if val is None else val)
        elif self._times is None:
            raise ValueError(f"Expected fractions, as the series has no times; got {train!r}.")
        else:
            boundaries = [self._find_step(time) - self._start for time in ([train] if val is None else [train, val])]
        ranges = list(pairwise([0, *boundaries, len(self)]))
        sizes = [stop - first for first, stop in ranges]
        if min(sizes) <= 0:
            arguments = f"{train}" if val is None else f"{train} and {val}"
            listing = f"{', '.join(map(str, sizes[:-1]))} and {sizes[-1]}"
            raise ValueError(f"Splitting {len(self)} steps by {arguments} gives parts of {listing} steps.")
        return tuple(self._part(0, self._start + first, self._start + stop) for first, stop in ranges)

    def since(self, step: int | Time) -> GraphSeries:
        """The steps from this index or timestamp on. As in a part of a split, inputs may reach back."""
        first = max(self._start, self._find_step(step))
        if first == len(self._values):
            raise ValueError(f"There is no step {step} among these {len(self)}.")
        return self._part(0, first, len(self._values))

    def until(self, step: int | Time) -> GraphSeries:
        """All steps before this index or timestamp, those that a part of a split may reach back to included."""
        return self._part(0, 0, self._find_step(step))

    def select_nodes(self, ids: Iterable[Any]) -> GraphSeries:
        """The series of the induced subgraph, with the nodes in the given order. The values are copied.

        Args:
            ids: Some of `node_ids`, or indices if there are none, which become the result's ids. Or a boolean mask.
        """
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        ids = [ids] if isinstance(ids, str | Integral) else list(ids)
        known = self.node_ids or list(range(self.num_nodes))
        if ids and all(isinstance(item, bool | np.bool_) for item in ids):
            if len(ids) != len(known):
                raise ValueError(f"Expected a mask with one entry for each of {len(known)} nodes, got {len(ids)}.")
            ids = list(compress(known, ids))
        nodes = positions(ids, known) if ids else np.empty(0, int)
        if (nodes < 0).any():
            raise ValueError(f"The series has no node {listed(compress(ids, nodes < 0))}. Its ids are {listed(known)}.")
        if not 0 < len(nodes) == len(np.unique(nodes)):
            raise ValueError(f"Expected distinct ids and at least one, got {len(np.unique(nodes))} among {len(ids)}.")
        data = self.reordered(nodes)
        data.node_ids = [known[index] for index in nodes]
        data.has_index_ids = self.has_index_ids or self.node_ids is None
        return data

    def get_reference_ids(self, node_ids: list[Any] | None, num_nodes: int) -> list[Any] | None:
        # The ids to match this series against, for other data with these `node_ids`.
        return node_ids or (list(range(num_nodes)) if self.has_index_ids else None)

    def windows(self, input_offsets: int | Sequence[int] = 12, horizon: int = 12) -> WindowDataset:
        """The samples whose targets lie in this series, as a torch `Dataset`.

        Args:
            input_offsets: The window length, or the input steps relative to the first target, such as `[-7, -1]`.
            horizon: The number of target steps. With 0, the last sample is the input for a forecast.
        """
        offsets = range(-input_offsets, 0) if isinstance(input_offsets, int | np.integer) else input_offsets
        return WindowDataset(self._values, self._covariates, self._times, self._start, offsets, horizon, self._graphs)

    def to_signal(self, window: int = 12, horizon: int = 12, *, input_offsets: Sequence[int] | None = None) -> Signal:
        """A PyG-T `StaticGraphTemporalSignal` that cuts each snapshot when it is read.

        `x` is `[N, F + C, window]`; `y` is `[N, horizon]`, or `[N, F, horizon]` for several channels. A model's
        `input_offsets`, with its daily and weekly steps, replace `window`. A changing graph gives a
        `DynamicGraphTemporalSignal`, whose snapshots have the graph of their latest input step.
        """
        offsets = range(-window, 0) if input_offsets is None else input_offsets
        return window_signal(self.windows(offsets, horizon), self.graph)

    def to_frame(self) -> pd.DataFrame:
        """A row per step and a column per node, or per node and channel where there are several."""
        columns = pd.Index(self.node_ids or range(self.num_nodes), name="node", tupleize_cols=False)
        if self.num_channels > 1:
            columns = pd.MultiIndex.from_product(
                [columns, self.channel_names or range(self.num_channels)], names=["node", "channel"]
            )
        return pd.DataFrame(self.values.reshape(len(self), -1), index=self.times, columns=columns, copy=True)

    def to_csv(self, path: PathLike | TextIO) -> None:
        """Write a file that :meth:`read` takes back: wide, or long for several channels. It replaces `path` whole."""
        write_csv(Readings(self.values, self.times, self.node_ids, self.channel_names), path)

    def in_zone(self, zone: str) -> GraphSeries:
        """With the same instants on another clock."""
        data = copy.copy(self)
        data._times = None if self._times is None else self._times.tz_convert(zone)
        return data

    def reordered(self, nodes: np.ndarray | None, channels: np.ndarray | None = None) -> GraphSeries:
        """With the nodes and the channels at the given indices, in that order. The values are copied."""
        data = copy.copy(self)
        if channels is not None:
            data._values = data._values[:, :, channels]
            data.channel_names = self.channel_names and [self.channel_names[index] for index in channels]
        if nodes is None:
            return data
        data._values = data._values[:, nodes]
        data.node_ids = self.node_ids and [self.node_ids[index] for index in nodes]
        data.coordinates = None if self.coordinates is None else self.coordinates[nodes]
        if self._covariates is not None and self._covariates.ndim == 3:
            data._covariates = self._covariates[:, nodes]
        data.graph = None if self.graph is None else induce_subgraph(self.graph, torch.from_numpy(nodes))
        data._graphs = None if self._graphs is None else induce_sequence(self._graphs, torch.from_numpy(nodes))
        return data

    def __repr__(self) -> str:
        edges = "changing" if self._graphs is not None else None if self.graph is None else self.graph.num_edges
        return f"GraphSeries(steps={len(self)}, nodes={self.num_nodes}, channels={self.num_channels}, edges={edges})"

    def _find_step(self, step: Any) -> int:
        """Return the index in the stored arrays of a step, or of the first step at or after a timestamp."""
        if isinstance(step, Integral):
            return self._start + len(range(len(self))[:step])
        if self._times is None:
            raise ValueError(f"Expected an index, as the series has no times; got {step!r}.")
        return timeline.find_step(self._times, step)

    def _part(self, earliest: int, first: int, stop: int) -> GraphSeries:
        part = copy.copy(self)
        part._values = self._values[earliest:stop]
        part._covariates = None if self._covariates is None else self._covariates[earliest:stop]
        part._times = None if self._times is None else self._times[earliest:stop]
        part._graphs = None if self._graphs is None else self._graphs[earliest:stop]
        part._start = first - earliest
        return part


def _compute_split_boundaries(step_count: int, train: Any, val: Any) -> list[int]:
    # Rounding keeps 0.7 + 0.1 = 0.7999... from moving a step to the test part.
    total = round(train + val, 12)
    if not 0 < train < total <= 1:
        raise ValueError(f"Expected fractions above 0 with a sum of at most 1, got train={train} and val={val}.")
    return [int(round(step_count * fraction, 6)) for fraction in (train, total) if fraction < 1]


def check_series(data: object) -> None:
    if not isinstance(data, GraphSeries):
        raise TypeError(f"Expected a GraphSeries, got {type(data).__name__}. Use GraphSeries.from_signal.")
