"""Converting a forecaster to and from its file schema."""

from contextlib import suppress
from dataclasses import astuple
from numbers import Real
from typing import Any

import torch
from pandas.tseries.frequencies import to_offset
from pydantic import ValidationError

from pyg_st_ext.data.files import PathLike
from pyg_st_ext.data.layout import SnapshotLayout
from pyg_st_ext.data.scaler import Scaler
from pyg_st_ext.graph import Graph
from pyg_st_ext.models import model_class
from pyg_st_ext.models.registry import ModelName, find_model, get_model_name
from pyg_st_ext.training import storage
from pyg_st_ext.training.context import Context
from pyg_st_ext.training.matching import DataMetadata
from pyg_st_ext.training.migration import migrate
from pyg_st_ext.training.partitioner import Partitioner
from pyg_st_ext.training.pipeline import ForecastPipeline
from pyg_st_ext.training.record import ForecasterRecord
from pyg_st_ext.training.schema import ForecasterSchema, GraphSchema, MetadataSchema, PipelineSchema
from pyg_st_ext.training.shortcut import Shortcut


def describe_pipeline(name: ModelName, pipeline: ForecastPipeline) -> PipelineSchema:
    model = pipeline.model
    metadata = pipeline.metadata
    serializable = {
        "layout": astuple(metadata.layout),
        "node_ids": metadata.node_ids and list(map(_serialize_id, metadata.node_ids)),
        "frequency": _serialize_frequency(metadata.frequency),
    }
    scalers = pipeline.input_scaler, pipeline.target_scaler
    description = {
        "name": get_model_name(name, qualified=True),
        "sizes": [model.in_channels, model.out_channels, model.window, model.horizon],
        "options": model.options,
        "input_offsets": model.input_offsets,
        "graph": model.graph and {field: getattr(model.graph, field) for field in GraphSchema.model_fields},
        "data": metadata._asdict() | serializable,
        "scalers": [{"mean": scaler.mean, "deviation": scaler.deviation} for scaler in scalers],
        "stage": {
            "context": pipeline.context and pipeline.context.config,
            "shortcut": pipeline.shortcut and list(reversed(pipeline.shortcut.weight.shape)),
        },
        "partitioner": pipeline.partitioner and vars(pipeline.partitioner),
    }
    return PipelineSchema.model_validate(description)


def save_record(
    path: PathLike, record: ForecasterRecord, weights: dict[str, Any] | None = None, trainer: Any = None
) -> None:
    """`weights` replaces the pipeline's state dict. `trainer` is a Lightning checkpoint."""
    weights = record.pipeline.state_dict() if weights is None else weights
    content = ForecasterSchema(
        **dict(describe_pipeline(record.name, record.pipeline)),
        weights=select_weights(weights, "model."),
        stage_weights={key: value for key, value in weights.items() if key.startswith(("context.", "shortcut."))},
        given_options=record.given_options,
        about=MetadataSchema.model_validate(record, from_attributes=True),
    )
    storage.write(path, "forecaster", content.model_dump() | {"trainer": trainer})


def select_weights(weights: dict[str, Any], prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def load_record(path: PathLike) -> ForecasterRecord:
    try:
        saved = ForecasterSchema.model_validate(migrate(storage.read(path, "forecaster")))
    except ValidationError as error:
        raise ValueError(f"{path} is no valid saved forecaster: {error}") from error
    name = find_model(saved.name)
    with torch.random.fork_rng([]), torch.device("cpu"):
        pipeline = _restore_pipeline(name, saved)
    return ForecasterRecord(name, pipeline.eval(), saved.given_options, **dict(saved.about))


def _restore_pipeline(name: ModelName, saved: ForecasterSchema) -> ForecastPipeline:
    data = saved.data
    frequency = data.frequency and to_offset(data.frequency)
    metadata = DataMetadata(**dict(data))._replace(layout=SnapshotLayout(*data.layout), frequency=frequency)
    graph = None
    if saved.graph is not None:
        graph = Graph(saved.graph.edge_index, saved.graph.edge_weight, data.num_nodes).with_present(saved.graph.present)
        graph = graph if saved.graph.batch is None else graph.with_batch(saved.graph.batch)
    # An option that is also a saved buffer, such as PDFormer's eigenvectors, need not be computed again.
    precomputed = {option: saved.weights[option] for option in saved.options if option in saved.weights}
    cls: Any = model_class(name, saved.options)
    model = cls(*saved.sizes, graph, **saved.options | precomputed)
    model.options = saved.options
    model.input_offsets = saved.input_offsets
    model.load_state_dict(saved.weights, assign=True)
    context = Context(**dict(saved.stage.context)) if saved.stage.context else None
    shortcut = Shortcut(*saved.stage.shortcut) if saved.stage.shortcut else None
    for prefix, module in (("context.", context), ("shortcut.", shortcut)):
        if module is not None:
            module.load_state_dict(select_weights(saved.stage_weights, prefix), assign=True)
    input_scaler, target_scaler = (Scaler(**dict(scaler)) for scaler in saved.scalers)
    pipeline = ForecastPipeline(model, metadata, input_scaler, target_scaler, context, shortcut)
    pipeline.partitioner = Partitioner(**dict(saved.partitioner)) if saved.partitioner else None
    return pipeline


def _serialize_id(node_id: Any) -> Any:
    """Ids are matched by their text, so any other type is saved as that."""
    if isinstance(node_id, tuple):
        return tuple(map(_serialize_id, node_id))
    return node_id if isinstance(node_id, Real) else str(node_id)


def _serialize_frequency(frequency: Any) -> str | None:
    """None also for a frequency that no string restores, such as business days with custom holidays."""
    with suppress(ValueError):
        return frequency.freqstr if frequency is not None and to_offset(frequency.freqstr) == frequency else None
    return None
