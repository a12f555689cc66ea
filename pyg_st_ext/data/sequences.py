"""The kinds of data that a forecaster takes, as a list of sequences on the same nodes."""

import copy
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from pyg_st_ext.data import timeline
from pyg_st_ext.data.arguments import as_numbers, prepared_graph
from pyg_st_ext.data.ids import order_of
from pyg_st_ext.data.series import GraphSeries
from pyg_st_ext.data.snapshots import SnapshotDataset
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.pygt import Signal

type Source = GraphSeries | SnapshotDataset
type ForecastData = GraphSeries | Signal | DataLoader[Any] | list[GraphSeries] | list[Signal]


def to_sequences(
    data: ForecastData, features: bool = False, edge_index: Any = None, edge_weight: Any = None
) -> list[Source]:
    """Return the sequences in `data`, all with the node and channel order of the first."""
    if isinstance(data, DataLoader):
        return [*_read_index_loader(data, edge_index, edge_weight)]
    if edge_index is not None or edge_weight is not None:
        raise ValueError("edge_index and edge_weight are for index loaders. A series or a signal holds its own graph.")
    # The result of `split` is a tuple, and training on all of its parts would leak the test data.
    if isinstance(data, tuple):
        raise TypeError("Expected several sequences as a list, got a tuple. Pass the parts of a split separately.")
    items: list[Any] = data if isinstance(data, list) else [data]
    if not items:
        raise ValueError("Expected at least one sequence, got an empty list.")
    sequences: list[Source] = []
    for index, item in enumerate(items):
        if not (isinstance(item, GraphSeries) or hasattr(item, "snapshot_count")):
            raise TypeError(
                "Expected a GraphSeries, a PyG-T signal, a list of either, or one index loader; "
                f"got {type(item).__name__}."
            )
        sequence = item if isinstance(item, GraphSeries) else SnapshotDataset(item, features)
        try:
            sequences.append(_align_sequence(sequence, sequences[0]) if sequences else sequence)
        except ValueError as error:
            raise ValueError(f"Sequence {index} does not match sequence 0: {error}") from error
    return sequences


def check_loader_sizes(data: ForecastData | None, window: int, horizon: int) -> None:
    """Reject an index loader whose samples have other sizes than the model's."""
    lags = getattr(data.dataset, "horizon", None) if isinstance(data, DataLoader) else None
    if lags is not None and not lags == window == horizon:
        raise ValueError(
            f"The model's window and horizon are {window} and {horizon}, but the index loader's are both {lags}."
        )


def align_labels(
    series: GraphSeries, zone: str | None, frequency: Any, node_ids: list[Any] | None, channel_names: list[str] | None
) -> GraphSeries:
    """Return the series in this time zone and order of nodes and channels, after checking its frequency."""
    if zone and timeline.is_other_clock(series.times, zone):
        series = series.in_zone(zone)
    if series.times is not None and frequency is not None:
        timeline.with_step(series.times, frequency)
    nodes = channels = None
    if node_ids and series.node_ids not in (None, node_ids):
        nodes = order_of(node_ids, series.node_ids or [], "nodes")
    if series.num_channels > 1 and channel_names and series.channel_names not in (None, channel_names):
        channels = order_of(channel_names, series.channel_names or [], "channels")
    return series.reordered(nodes, channels)


def _read_index_loader(loader: DataLoader[Any], edge_index: Any, edge_weight: Any) -> list[GraphSeries]:
    """Return a series for each contiguous range of the window indices in PyG-T's `IndexDataset`."""
    dataset: Any = loader.dataset
    if not all(hasattr(dataset, name) for name in ("indices", "data", "horizon")):
        raise TypeError(
            f"Expected a DataLoader over PyG-T's IndexDataset, got one over {type(dataset).__name__}. "
            "Pass a GraphSeries, or train a ForecastModule on this loader."
        )
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    # All windows of the data set are used, so ignoring a sampler that selects some would leak the others.
    if not isinstance(sampler, SequentialSampler | RandomSampler | DistributedSampler):
        raise ValueError(
            f"Expected a loader that samples all windows, got a {type(sampler or loader.batch_sampler).__name__}. "
            "Select the windows with the indices of the IndexDataset."
        )
    values = as_numbers(dataset.data, "the loader's data")
    series = GraphSeries(values, prepared_graph(edge_index, edge_weight, values.shape[1]))
    indices = np.sort(as_numbers(dataset.indices, "the loader's indices"))
    if len(indices) == 0 or indices[0] < 0 or indices[-1] + 2 * dataset.horizon > len(series):
        raise ValueError(f"Expected a loader with windows that lie within its {len(series)} steps.")
    ranges = np.split(indices, np.flatnonzero(np.diff(indices) != 1) + 1)
    return [series.until(run[-1] + 2 * dataset.horizon).since(run[0] + dataset.horizon) for run in ranges]


def _align_sequence(sequence: Source, first: Source) -> Source:
    expected = _describe_sequence(first)
    for name, value in _describe_sequence(sequence).items():
        if value != expected[name]:
            raise ValueError(f"expected {name}: {expected[name]}, got {value}.")
    if isinstance(sequence, GraphSeries) and isinstance(first, GraphSeries):
        node_ids = sequence.get_reference_ids(first.node_ids, first.num_nodes)
        frequency = getattr(first.times, "freq", None)
        sequence = align_labels(sequence, timeline.zone_name(first.times), frequency, node_ids, first.channel_names)
    if sequence.graph is not None and not _is_same_graph(sequence.graph, first.graph):
        raise ValueError("expected the same edges and weights. Give graphs that differ as a GraphSequence.")
    # A batch has one graph, so a sequence without one takes that of the first.
    sequence = copy.copy(sequence)
    sequence.graph = first.graph
    return sequence


def _describe_sequence(sequence: Source) -> dict[str, Any]:
    common = {"type": type(sequence).__name__, "num_nodes": sequence.num_nodes}
    common |= {"a dynamic graph": sequence.graphs is not None}
    if isinstance(sequence, SnapshotDataset):
        return common | {"layout": sequence.layout, "offsets": sequence.input_offsets, "times": sequence.has_calendar}
    sizes = {"num_channels": sequence.num_channels, "num_covariates": sequence.num_covariates}
    return common | sizes | {"times": sequence.times is not None}


def _is_same_graph(graph: Graph, other: Graph | None) -> bool:
    if graph is other or other is None:
        return graph is other
    weights = [each.merged(each.edge_weight).float().cpu() for each in (graph, other)]
    return graph.checksum() == other.checksum() and weights[0].allclose(weights[1], atol=0)
