"""The components of :class:`Forecaster`, for use in your own training loop."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pyg_st_ext.training.capture.step import CapturedStep, CudaGraphWarning, capture_step
    from pyg_st_ext.training.losses import masked_huber, masked_loss, masked_mae, masked_mse
    from pyg_st_ext.training.metrics import ForecastMetrics
    from pyg_st_ext.training.module import ForecastModule
    from pyg_st_ext.training.pipeline import ForecastPipeline
    from pyg_st_ext.training.scheduler import WarmupCosineLR

__all__ = [
    "CapturedStep",
    "CudaGraphWarning",
    "ForecastMetrics",
    "ForecastModule",
    "ForecastPipeline",
    "WarmupCosineLR",
    "capture_step",
    "masked_huber",
    "masked_loss",
    "masked_mae",
    "masked_mse",
]

# Imported on first use, so that `build_model` and `SnapshotModel` do not import Lightning.
_MODULES = dict.fromkeys(__all__, "losses") | {
    **dict.fromkeys(("CapturedStep", "CudaGraphWarning", "capture_step"), "capture.step"),
    "ForecastMetrics": "metrics",
    "ForecastModule": "module",
    "ForecastPipeline": "pipeline",
    "WarmupCosineLR": "scheduler",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
