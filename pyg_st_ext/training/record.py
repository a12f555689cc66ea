"""Everything that a forecaster saves."""

from dataclasses import dataclass, field
from typing import Any

from pyg_st_ext.models.registry import ModelName
from pyg_st_ext.training.config import BATCH_SIZE
from pyg_st_ext.training.pipeline import ForecastPipeline


@dataclass
class ForecasterRecord:
    """`given_options` names the model options that the user passed. `loss` is None if it was a callable."""

    name: ModelName
    pipeline: ForecastPipeline
    given_options: list[str]
    context: bool
    loss: str | None
    notes: dict[str, Any]
    conventions: dict[str, Any]
    history: list[dict[str, float]] = field(default_factory=list)
    batch_size: int = BATCH_SIZE
