"""Matching later data to the training data: its shapes, time zone, nodes and channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_st_ext.data import GraphSeries, timeline
from pyg_st_ext.data.ids import positions
from pyg_st_ext.data.layout import SnapshotLayout
from pyg_st_ext.data.samples import SampleDataset, concatenate_datasets
from pyg_st_ext.data.sequences import Source, align_labels
from pyg_st_ext.data.snapshots import SnapshotDataset
from pyg_st_ext.graph import Graph
from pyg_st_ext.models import ForecastModel


class DataMetadata(NamedTuple):
    """What later data must share with the training data."""

    layout: SnapshotLayout
    features: bool
    num_nodes: int
    node_ids: list[Any] | None = None
    channel_names: list[str] | None = None
    frequency: pd.DateOffset | None = None
    coordinates: np.ndarray | None = None
    zone: str | None = None

    @classmethod
    def from_series(cls, data: GraphSeries, step_count: int, horizon: int, features: bool) -> Self:
        y_shape = (horizon,) if data.num_channels == 1 else (data.num_channels, horizon)
        layout = SnapshotLayout(data.num_channels + data.num_covariates, step_count, y_shape)
        frequency = getattr(data.times, "freq", None)
        zone = timeline.zone_name(data.times)
        return cls(
            layout, features, data.num_nodes, data.node_ids, data.channel_names, frequency, data.coordinates, zone
        )


class MatchedData(NamedTuple):
    """Samples that suit a model, with the `graph` and `n_id` of their batches. `sources` are the aligned sequences."""

    dataset: SampleDataset
    graph: Graph | None
    n_id: Tensor | None
    sources: list[Source]


@dataclass
class DataMatcher:
    model: ForecastModel
    metadata: DataMetadata

    def match(self, sequences: Sequence[Source], horizon: int | None = None) -> MatchedData:
        """Validate and align the result of `to_sequences`. `horizon` replaces the model's for a series."""
        sources: list[Source] = []
        datasets: list[SampleDataset] = []
        for index, source in enumerate(sequences):
            try:
                if isinstance(source, GraphSeries):
                    source = self.align_series(source)
                    datasets.append(
                        source.windows(self.model.input_offsets, self.model.horizon if horizon is None else horizon)
                    )
                else:
                    self._check_snapshots(source)
                    datasets.append(source)
            except ValueError as error:
                if len(sequences) == 1:
                    raise
                raise ValueError(f"In sequence {index}: {error}") from error
            sources.append(source)
        return MatchedData(concatenate_datasets(datasets), sources[0].graph, self._match_nodes(sources[0]), sources)

    def infer_node_indices(self, num_nodes: int, graph: Graph | list[Graph] | None) -> Tensor | None:
        """Match nodes by position in each graph of the training data's size. The nodes of other graphs are unseen."""
        graph = graph[0] if isinstance(graph, list) else graph
        batch = None if graph is None else graph.batch
        if not self.model.inductive:
            self._check_node_count(num_nodes)
            return None
        if batch is None:
            return None if num_nodes == self.metadata.num_nodes else torch.full((num_nodes,), -1)
        sizes = batch.bincount()
        local_index = batch.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[batch]
        return local_index.where(sizes[batch] == self.metadata.num_nodes, -1)

    def align_series(self, data: GraphSeries) -> GraphSeries:
        """Return a series with the time zone and the order of nodes and channels of the training data."""
        metadata = self.metadata
        channel_count = self.model.out_channels
        covariate_count = metadata.layout.in_channels - channel_count
        if (data.num_channels, data.num_covariates) != (channel_count, covariate_count):
            raise ValueError(
                f"Expected {channel_count} channels and {covariate_count} covariates, as in training; "
                f"got {data.num_channels} and {data.num_covariates}."
            )
        if data.graphs is not None:
            self.model.require_dynamic_graphs()
        node_ids = (
            None if self._accepts_any_nodes(data) else data.get_reference_ids(metadata.node_ids, metadata.num_nodes)
        )
        data = align_labels(data, metadata.zone, metadata.frequency, node_ids, metadata.channel_names)
        self._check_nodes(data)
        return data

    def match_times(self, data: GraphSeries) -> pd.DatetimeIndex | None:
        """Return the times of a series, which must have the frequency of the training data."""
        if data.times is None or self.metadata.frequency is None:
            return data.times
        return timeline.with_step(data.times, self.metadata.frequency)

    def _match_nodes(self, data: Source) -> Tensor | None:
        if isinstance(data, GraphSeries) and data.node_ids and self.model.inductive:
            known = data.get_reference_ids(self.metadata.node_ids, self.metadata.num_nodes)
            if known:
                return None if data.node_ids == known else torch.from_numpy(positions(data.node_ids, known))
        graph = data.graphs[0] if isinstance(data, SnapshotDataset) and data.graphs else data.graph
        return self.infer_node_indices(data.num_nodes, graph)

    def _accepts_any_nodes(self, data: Source) -> bool:
        has_graph = data.graph is not None or data.graphs is not None
        return self.model.inductive and (has_graph or not self.model.uses_graph)

    def _check_snapshots(self, snapshots: SnapshotDataset) -> None:
        expected, actual = (_format_sizes(layout) for layout in (self.metadata.layout, snapshots.layout))
        if actual != expected:
            raise ValueError(f"Expected snapshots with {expected}, got {actual}.")
        snapshots.check_offsets(self.model.input_offsets)
        self._check_nodes(snapshots)

    def _check_nodes(self, data: Source) -> None:
        if data.graphs is not None and self.model.uses_graph:
            self.model.require_inductive("a changing graph")
        if not self._accepts_any_nodes(data):
            self._check_node_count(data.num_nodes)
            if data.graph is not None:
                self.model.check_graph(data.graph)

    def _check_node_count(self, num_nodes: int) -> None:
        if num_nodes != self.metadata.num_nodes:
            raise ValueError(f"Expected the {self.metadata.num_nodes} nodes of the training data, got {num_nodes}.")


def _format_sizes(layout: SnapshotLayout) -> str:
    return f"{layout.steps} steps of {layout.in_channels} channels in, {layout.horizon} of {layout.out_channels} out"
