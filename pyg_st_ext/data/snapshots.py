"""Reading the snapshots of a PyG-T signal, as samples or as the series behind them."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_st_ext.data.layout import SnapshotLayout
from pyg_st_ext.data.samples import BLOCK_NUMEL, Indices, SampleDataset, SampleTensors, to_float64_tensor
from pyg_st_ext.graph import Graph, as_graph, fold_copies
from pyg_st_ext.graph.pygt import LazyList, Signal

COMPARED_SNAPSHOTS = 8


class SnapshotDataset(SampleDataset):
    """A signal's snapshots as ready-cut samples.

    The signal is read by index, so its own loop position is left alone. Where it is a batch of copies of one
    graph, `graph` is that one graph; where its graphs differ, `holds_unequal_graphs` is set. Where each snapshot has
    its own graph, they are `graphs`, and snapshots with fewer nodes than the largest are padded with absent ones.
    """

    def __init__(self, signal: Signal, features: bool = False) -> None:
        changes = hasattr(signal, "edge_indices")
        if changes and hasattr(signal, "feature"):
            signal = copy.copy(signal)
            signal.features = [signal.feature] * signal.snapshot_count
        needed = "snapshot_count", "edge_indices" if changes else "edge_index", "features", "targets"
        if not all(hasattr(signal, name) for name in needed):
            hint = " Call its to_signal(window, horizon)." if hasattr(signal, "to_signal") else ""
            kinds = "StaticGraphTemporalSignal or DynamicGraphTemporalSignal"
            raise TypeError(f"Expected a {kinds}, got {type(signal).__name__}.{hint}")
        if signal.snapshot_count == 0:
            raise ValueError("Expected a signal with snapshots, got an empty one.")
        self.signal = signal
        self.layout = SnapshotLayout.of(np.shape(signal.features[0]), np.shape(signal.targets[0]), features)
        self.has_calendar = "calendar" in signal.additional_feature_keys
        self.has_mask = "mask" in signal.additional_feature_keys and _is_target_mask(signal.mask[0], signal.targets[0])
        self.graph: Graph | None = None
        self.graphs: list[Graph] | None = None
        self.holds_unequal_graphs = False
        # Only a signal from `to_signal` knows which steps it holds.
        windows = signal.features.source if isinstance(signal.features, LazyList) else None
        self.input_offsets = None if windows is None else windows.offsets.tolist()
        self.steps_per_day = None if windows is None else windows.steps_per_day
        sizes = [len(x) for x in signal.features] if changes and windows is None else [len(signal.features[0])]
        self.num_nodes = self.num_rows = max(sizes)
        self._is_cut_from_series = windows is not None
        if changes:
            self.graphs = [self._build_snapshot_graph(index, sizes[index % len(sizes)]) for index in range(len(self))]
        elif signal.edge_index is not None:
            self._read_graph()
        is_batch = getattr(signal, "batches", None) is not None if changes else self.holds_unequal_graphs
        # Otherwise a row need not be the same node in every snapshot, or in a later one.
        self.has_fixed_nodes = len(set(sizes)) == 1 and not is_batch

    def _build_snapshot_graph(self, index: int, nodes: int) -> Graph:
        signal = self.signal
        try:
            graph = Graph(*_to_edge_tensors(signal.edge_indices[index], signal.edge_weights[index]), self.num_nodes)
            marked = signal.present[index] if "present" in signal.additional_feature_keys else np.ones(nodes)
            present = torch.from_numpy(np.pad(marked, (0, self.num_nodes - nodes)) != 0)
            graph = graph if present.shape == (self.num_nodes,) and present.all() else graph.with_present(present)
        except ValueError as error:
            raise ValueError(f"In snapshot {index}: {error}") from None
        if getattr(signal, "batches", None) is None:
            return graph
        return graph.with_batch(torch.from_numpy(np.pad(signal.batches[index], (0, self.num_nodes - nodes), "edge")))

    def _read_graph(self) -> None:
        signal = self.signal
        self.graph = as_graph(*_to_edge_tensors(signal.edge_index, signal.edge_weight), self.num_nodes)
        if getattr(signal, "batches", None) is not None:
            batch = torch.from_numpy(np.array(signal.batches)).long()
            single = fold_copies(self.graph, int(batch.max()) + 1, batch)
            self.holds_unequal_graphs = single is None
            self.graph = single or self.graph.with_batch(batch)
            self.num_nodes = self.graph.num_nodes

    def check_offsets(self, expected: list[int]) -> None:
        if self.input_offsets not in (None, expected):
            raise ValueError(
                f"Expected snapshots of the steps {expected}, got {self.input_offsets}. "
                "Cut them with to_signal(horizon=..., input_offsets=model.input_offsets)."
            )

    def check_regression_targets(self) -> None:
        """Reject integer targets, unless they are counts: values that the next snapshot has as inputs."""
        dtype = np.asarray(self.signal.targets[0]).dtype
        if dtype.kind not in "biu" or self._is_cut_from_series:
            return
        x, y, _ = self.read_tensors(range(min(len(self), COMPARED_SNAPSHOTS)))
        copies = self.num_rows // self.num_nodes
        differences = x[copies:, -1, :, 0] - y[:-copies, 0, :, 0]
        if differences.numel() == 0 or differences.nan_to_num().any():
            raise ValueError(
                f"The signal's targets have dtype {dtype}, which PyG-T treats as class labels. Forecaster does "
                "regression: classify with SnapshotModel and your own loss, or convert counts to float."
            )

    def __len__(self) -> int:
        return self.signal.snapshot_count

    def read_tensors(self, indices: Indices, nodes: np.ndarray | None = None, masked: bool = True) -> SampleTensors:
        x = self.layout.inputs(self._stack("features", indices).flatten(0, 1), self.num_nodes)
        y = self._stack("targets", indices)
        if self.has_mask and masked:
            mask = self._stack("mask", indices)
            y = y.masked_fill(mask.view(*mask.shape, *[1] * (y.dim() - mask.dim())) == 0, torch.nan)
        y = self.layout.targets(y, self.num_nodes)
        calendar = None
        if self.has_calendar:
            calendar = self._stack("calendar", indices).float().repeat_interleave(len(x) // len(indices), dim=0)
        if self.graphs is not None and "present" in self.signal.additional_feature_keys:
            masks = [self.graphs[index].present for index in indices]
            present = torch.stack([torch.ones(self.num_nodes) > 0 if mask is None else mask for mask in masks])
            x = x.where(present[:, None, :, None], torch.nan)
            # A series has already masked the nodes that are absent at the targets' own steps.
            y = y if self._is_cut_from_series else y.where(present[:, None, :, None], torch.nan)
        return (x, y, calendar) if nodes is None else (x[:, :, nodes], y[:, :, nodes], calendar)

    def get_graphs(self, indices: Indices) -> list[list[Graph]] | None:
        return None if self.graphs is None else [[self.graphs[index]] for index in indices]

    def iterate_scaling_blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        return (tensors[:2] for tensors in self._iterate_blocks())

    def iterate_contents(self) -> Iterator[Any]:
        for tensors in self._iterate_blocks():
            yield from tensors
        for graph in self.graphs or []:
            yield from (graph.edge_index, graph.edge_weight)

    def _iterate_blocks(self) -> Iterator[SampleTensors]:
        size = max(1, BLOCK_NUMEL // np.size(self.signal.features[0]))
        for first in range(0, len(self), size):
            yield self.read_tensors(range(first, min(first + size, len(self))))

    def recover_series(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The targets' series `[T, N, F]`, and the time of day of its steps if that is known.

        Snapshots that are not windows of one series give the first step of each one's targets.
        """
        copies = self.num_rows // self.num_nodes
        try:
            values, lead = _merge_windows(self)[0], self.layout.steps
        except ValueError:
            values = np.stack([self.read_tensors([index])[1][:, 0].flatten(0, 1) for index in range(len(self))])
            lead = 0
        fraction = None
        if self.steps_per_day and self.has_calendar:
            latest = np.array([calendar[-1, 0] for calendar in self.signal.calendar], dtype=np.float64)
            origin = np.arange(len(values)) - lead
            nearest, gap = origin.clip(0, len(self) - 1), -(self.input_offsets or [-1])[-1]
            fraction = np.tile((latest[nearest] + (origin - nearest + gap) / self.steps_per_day) % 1, copies)
        return np.concatenate(np.split(values, copies, axis=1)), fraction

    def _stack(self, name: str, indices: Indices) -> Tensor:
        sequence = getattr(self.signal, name)
        arrays, expected = [sequence[index] for index in indices], np.shape(sequence[0])
        if self.graphs is not None and name != "calendar":
            nodes = [len(self.signal.features[index]) for index in indices]
            arrays = [_pad_rows(array, self.num_nodes - count) for array, count in zip(arrays, nodes, strict=True)]
            expected = self.num_nodes, *expected[1:]
        for index, array in zip(indices, arrays, strict=True):
            if np.shape(array) != expected:
                shape = list(np.shape(array))
                raise ValueError(f"Expected {name} of shape {list(expected)}, got {shape} in snapshot {index}.")
        return to_float64_tensor(np.stack(arrays))


def _to_edge_tensors(edge_index: Any, edge_weight: Any) -> tuple[Tensor, Tensor | None]:
    edges = np.array(edge_index) if np.size(edge_index) and edge_index is not None else np.empty((2, 0), int)
    # Snapshots carry float32 weights, whatever the signal stores.
    return torch.from_numpy(edges), None if edge_weight is None else torch.from_numpy(np.array(edge_weight, np.float32))


def _is_target_mask(mask: Any, target: Any) -> bool:
    return np.shape(mask) in (np.shape(target), np.shape(target)[:1]) and bool(np.isin(mask, (0, 1)).all())


def _pad_rows(array: Any, rows: int) -> Any:
    return np.concatenate([array, np.full((rows, *np.shape(array)[1:]), np.nan)]) if rows else array


def signal_series(signal: Signal) -> tuple[np.ndarray, np.ndarray | None]:
    """The values and covariates behind snapshots that are windows one step apart."""
    if hasattr(signal, "edge_indices"):
        raise ValueError(
            "A signal does not say which of a snapshot's lags its graph belongs to. "
            "Use GraphSeries(values, GraphSequence.from_signal(signal)), with the values of each graph's step."
        )
    return _merge_windows(SnapshotDataset(signal))


def _merge_windows(snapshots: SnapshotDataset) -> tuple[np.ndarray, np.ndarray | None]:
    layout, nodes = snapshots.layout, snapshots.num_rows
    window, channels = layout.steps, layout.out_channels
    series = np.full((len(snapshots) + window + layout.horizon - 1, nodes, max(channels, layout.in_channels)), np.nan)
    known = np.zeros((len(series), 1, series.shape[2]), dtype=bool)
    is_masked = np.zeros((len(series), nodes, channels), dtype=bool)
    for index in range(len(snapshots)):
        x, y, _ = snapshots.read_tensors([index], masked=False)
        if snapshots.has_mask:
            is_missing = snapshots.read_tensors([index])[1].isnan().transpose(0, 1).flatten(1, 2).numpy()
            is_masked[index + window : index + window + layout.horizon] |= is_missing
        for first, part in ((index, x), (index + window, y)):
            block = part.transpose(0, 1).flatten(1, 2).numpy()
            region = np.s_[first : first + len(block), :, : block.shape[2]]
            if not (np.isclose(series[region], block, rtol=1e-6, atol=0, equal_nan=True) | ~known[region]).all():
                raise ValueError(
                    f"Expected snapshots that are windows of one series, a step apart, but snapshot {index} "
                    "disagrees with those before it."
                )
            series[region], known[region] = block, True
    series[..., :channels][is_masked] = np.nan
    return series[..., :channels], series[..., channels:] if layout.in_channels > channels else None
