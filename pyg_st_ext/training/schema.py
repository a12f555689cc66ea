"""The typed content of a saved forecaster. The field names and their order are part of the file format."""

from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict
from torch import Tensor


class Schema(BaseModel):
    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")


class GraphSchema(Schema):
    edge_index: Tensor
    edge_weight: Tensor
    batch: Tensor | None
    present: Tensor | None


class DataSchema(Schema):
    layout: tuple[int, int, tuple[int, ...]]
    features: bool
    num_nodes: int
    node_ids: list[Any] | None
    channel_names: list[Any] | None
    frequency: str | None
    coordinates: np.ndarray | None
    zone: str | None = None


class ScalerSchema(Schema):
    mean: Tensor
    deviation: Tensor


class ContextSchema(Schema):
    channels: int
    num_nodes: int
    rank: int
    harmonics: int | None
    weekdays: bool
    flagged: list[int]
    scale: int | float


class AdapterSchema(Schema):
    """What the pipeline adds around the model."""

    context: ContextSchema | None = None
    shortcut: list[int] | None = None


class PartitionerSchema(Schema):
    assignment: Tensor
    checksum: int
    halo_hops: int


class PipelineSchema(Schema):
    """All but the weights. It has every option, so that a later change of a default does not affect a saved model."""

    name: str
    sizes: list[int]
    options: dict[str, Any]
    input_offsets: list[int]
    graph: GraphSchema | None
    data: DataSchema
    scalers: list[ScalerSchema]
    stage: AdapterSchema
    partitioner: PartitionerSchema | None


class MetadataSchema(Schema):
    history: list[dict[str, float]]
    batch_size: int
    notes: dict[Any, Any]
    context: bool
    conventions: dict[str, Any]
    loss: str | None


class ForecasterSchema(PipelineSchema):
    """`trainer` holds Lightning's checkpoint in a file of `ModelCheckpoint`."""

    weights: dict[str, Any]
    stage_weights: dict[str, Tensor]
    given_options: list[str]
    about: MetadataSchema
    trainer: dict[str, Any] | None = None
