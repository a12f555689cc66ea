"""Constructing a model or a pipeline with the sizes, graph and statistics of its training data."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyg_st_ext.data import GraphSeries, timeline
from pyg_st_ext.data.samples import concatenate_datasets
from pyg_st_ext.data.scaler import Scaler, compute_statistics
from pyg_st_ext.data.sequences import Source
from pyg_st_ext.data.snapshots import SnapshotDataset
from pyg_st_ext.graph.partitioning import induce_subgraph
from pyg_st_ext.graph.pygt import Signal
from pyg_st_ext.models import ForecastModel, History, model_class
from pyg_st_ext.models.registry import ModelName
from pyg_st_ext.training.context import Context, plan_context
from pyg_st_ext.training.matching import DataMetadata, MatchedData
from pyg_st_ext.training.pipeline import ForecastPipeline
from pyg_st_ext.training.shortcut import Shortcut


def build_model(
    name: ModelName, data: GraphSeries | Signal, window: int = 12, horizon: int = 12, **options: Any
) -> ForecastModel:
    """Build a model, a plain `nn.Module`, with the sizes and the graph of `data`.

    Args:
        name: One of :func:`list_models`, or a subclass of :class:`ForecastModel`.
        data: A series, or a PyG-T signal, whose shapes then replace `window` and `horizon`. Give the training part
            only: some models derive a graph or means from it.
        window: How many recent steps the model reads.
        horizon: How many steps it forecasts.
        **options: The keyword arguments of the model's class.
    """
    if isinstance(data, GraphSeries):
        model = _build_for_series(name, data, window, horizon, options)
    else:
        data = SnapshotDataset(data, options.pop("features", False))
        model = build_for_snapshots(name, data, options)
    initialize_from_data(model, [data])
    return model


def build_pipeline(
    name: ModelName,
    sequences: Sequence[Source],
    window: int,
    horizon: int,
    features: bool,
    use_context: bool,
    options: dict[str, Any],
) -> ForecastPipeline:
    datasets = [source.windows([-1], 0) if isinstance(source, GraphSeries) else source for source in sequences]
    input_scaler, target_scaler, incomplete_channels = compute_statistics(concatenate_datasets(datasets))
    input_count = len(input_scaler.mean)
    free_channels = model_class(name).most_inputs(options) - input_count if use_context else 0
    config = plan_context(model_class(name), sequences, free_channels, incomplete_channels)
    extra_channels = config["channels"] + len(config["flagged"]) if config else 0
    first = sequences[0]
    if isinstance(first, GraphSeries):
        model = _build_for_series(name, first, window, horizon, options, extra_channels)
        metadata = DataMetadata.from_series(first, len(model.input_offsets), horizon, features)
    else:
        model = build_for_snapshots(name, first, options, extra_channels)
        metadata = DataMetadata(first.layout, features, first.num_nodes)
    if not model.is_trainable and not model.uses_history:
        # It cannot learn a change of units, so its outputs are in the units of its inputs.
        target_scaler = Scaler(input_scaler.mean[: model.out_channels], input_scaler.deviation[: model.out_channels])
    has_shortcut = use_context and model.needs_shortcut and model.out_channels <= input_count and not features
    context = Context(**config) if config else None
    shortcut = Shortcut(len(model.input_offsets), model.horizon) if has_shortcut else None
    initialize_from_data(model, sequences, target_scaler)
    return ForecastPipeline(model, metadata, input_scaler, target_scaler, context, shortcut)


def replace_default_graph(pipeline: ForecastPipeline, data: MatchedData) -> None:
    """After a warm start on the same nodes, later data without a graph takes the graph of `data`."""
    graph = data.graph
    if graph is None or not pipeline.model.uses_graph or graph.num_nodes != pipeline.metadata.num_nodes:
        return
    if data.n_id is None:
        pipeline.model.graph = graph
    elif (data.n_id >= 0).all():
        pipeline.model.graph = induce_subgraph(graph, data.n_id.argsort())


def build_for_snapshots(
    name: ModelName, snapshots: SnapshotDataset, options: dict[str, Any], extra_channels: int = 0
) -> ForecastModel:
    layout = snapshots.layout
    periodic_steps = (options.get("daily", 0) + options.get("weekly", 0)) * layout.horizon
    if periodic_steps >= layout.steps:
        raise ValueError(
            f"daily and weekly need {periodic_steps} steps before the recent ones, but the snapshots hold "
            f"{layout.steps} in all. Cut them with to_signal(horizon=..., input_offsets=model.input_offsets)."
        )
    sizes = layout.in_channels + extra_channels, layout.out_channels, layout.steps - periodic_steps, layout.horizon
    model = _construct_model(name, sizes, snapshots, options)
    if snapshots.holds_unequal_graphs:
        model.require_inductive("a batch of unequal graphs")
    if periodic_steps:
        snapshots.check_offsets(model.input_offsets)
    model.input_offsets = snapshots.input_offsets or model.input_offsets
    return model


def initialize_from_data(model: ForecastModel, sequences: Sequence[Source], scaler: Scaler | None = None) -> None:
    """Pass the training series to `learn_from`, with the statistics of `scaler`."""
    if not model.uses_history:
        return
    values, day_fractions = zip(*map(_get_history, sequences), strict=True)
    day_fraction = None if day_fractions[0] is None else _join_sequences(day_fractions, 0)
    statistics = () if scaler is None else (scaler.mean.numpy(), scaler.deviation.numpy())
    model.learn_from(History(_join_sequences(values, np.nan), day_fraction, *statistics))


def _get_history(source: Source) -> tuple[np.ndarray, np.ndarray | None]:
    if isinstance(source, SnapshotDataset):
        return source.recover_series()
    return source.values, None if source.times is None else timeline.calendar(source.times)[:, 0]


def _join_sequences(arrays: Sequence[np.ndarray], separator: float) -> np.ndarray:
    """Concatenate with one step of `separator` in between. A single array, which may be a memory map, is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    gap = np.full((1, *arrays[0].shape[1:]), separator, dtype=np.float32)
    return np.concatenate([piece for array in arrays for piece in (gap, array)][1:])


def _build_for_series(
    name: ModelName, data: GraphSeries, window: int, horizon: int, options: dict[str, Any], extra_channels: int = 0
) -> ForecastModel:
    sizes = data.num_channels + data.num_covariates + extra_channels, data.num_channels, window, horizon
    model = _construct_model(name, sizes, data, options)
    if data.graphs is not None:
        model.require_dynamic_graphs()
    return model


def _construct_model(
    name: ModelName, sizes: tuple[int, int, int, int], data: Source, options: dict[str, Any]
) -> ForecastModel:
    cls = model_class(name, options)
    metadata = {"steps_per_day": data.steps_per_day, "num_nodes": data.num_nodes}
    inferred = {key: value for key, value in metadata.items() if key in cls.get_option_names() and value is not None}
    for key, value in inferred.items():
        if options.get(key) not in (None, value):
            raise ValueError(f"Expected {key} to be the data's {value}, got {options[key]!r}. Leave it out.")
    is_dynamic = data.graphs is not None and cls.uses_graph
    options = cls.get_option_defaults() | options | inferred
    for key, value in options.items():
        if value is inspect.Parameter.empty:
            raise ValueError(f"{cls.__name__} requires the option {key!r}, which has no default.")
    model = cls(*sizes, data.graphs[0] if data.graphs and is_dynamic else data.graph, **options)
    model.options = options
    if is_dynamic:
        # Only a constructed model knows whether its options tie it to a graph.
        if model.uses_graph:
            model.require_inductive("a changing graph")
        model.graph = None
    return model
