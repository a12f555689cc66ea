"""Deciding whether a run of :meth:`Forecaster.fit` is captured as CUDA graphs, and whether it is compiled."""

from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, Timer
from lightning.pytorch.plugins import DoublePrecision, HalfPrecision, MixedPrecision, Precision
from lightning.pytorch.strategies import SingleDeviceStrategy

from pyg_st_ext.nn.modules import is_builtin
from pyg_st_ext.ops.backends import cuda_emulation_setting
from pyg_st_ext.ops.compilation import compilation_setting
from pyg_st_ext.ops.config import MIN_COMPILED_ROWS, MIN_COMPILED_SECONDS, MIN_COMPILED_STEPS
from pyg_st_ext.training.capture.guard import find_observer
from pyg_st_ext.training.capture.recorder import can_record
from pyg_st_ext.training.config import Switch, TrainConfig
from pyg_st_ext.training.matching import MatchedData
from pyg_st_ext.training.pipeline import ForecastPipeline

BACKWARD_HOOKS = "on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step"
CAPTURABLE_PRECISIONS = Precision, MixedPrecision, HalfPrecision, DoublePrecision


def should_capture(
    config: TrainConfig, trainer: Trainer, options: dict[str, Any], pipeline: ForecastPipeline, train: MatchedData
) -> bool:
    """With `cuda_graph=True`, raise a `ValueError` instead of returning False."""
    if not config.cuda_graph:
        return False
    reason = _find_trainer_obstacle(trainer, options) or _find_model_obstacle(pipeline, train)
    if config.cuda_graph == "auto":
        # A user's code may read Python values, which a recording would freeze without notice.
        return reason is None and is_builtin(pipeline) and isinstance(config.loss, str)
    if reason is not None:
        raise ValueError(f"cuda_graph=True is not applicable: {reason}. Pass cuda_graph='auto' or False.")
    return True


def should_compile(setting: Switch, trainer: Trainer, is_eligible: bool, row_count: int) -> bool:
    """Decide from the planned work, and never from a timing. `row_count` is that of one batch."""
    if setting != "auto":
        return bool(setting)
    if compilation_setting.get():
        return True
    is_cuda = trainer.strategy.root_device.type == "cuda" or cuda_emulation_setting.get()
    if not (is_cuda and is_eligible and trainer.world_size == 1):
        return False
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        remaining = callback.time_remaining() if isinstance(callback, Timer) else None
        if remaining is not None and round(remaining + callback.time_elapsed()) < MIN_COMPILED_SECONDS:
            return False
    batch_count = trainer.estimated_stepping_batches * trainer.accumulate_grad_batches
    return batch_count >= MIN_COMPILED_STEPS or batch_count * row_count >= MIN_COMPILED_ROWS


def find_dynamic_shapes(pipeline: ForecastPipeline, train: MatchedData) -> str | None:
    if pipeline.partitioner is not None:
        return "the partitions of num_partitions differ in size"
    if pipeline.model.uses_graph and train.sources[0].graphs is not None:
        return "the graph is dynamic"
    return (
        None if pipeline.model.is_capturable else f"this {type(pipeline.model).__name__} changes its graph in training"
    )


def _find_model_obstacle(pipeline: ForecastPipeline, train: MatchedData) -> str | None:
    if any(graph is not None and not graph.is_constant for graph in (train.graph, pipeline.model.graph)):
        return "the edge weights require a gradient"
    return find_dynamic_shapes(pipeline, train) or find_observer(pipeline)


def _find_trainer_obstacle(trainer: Trainer, options: dict[str, Any]) -> str | None:
    precision = trainer.precision_plugin
    if type(trainer.strategy) is not SingleDeviceStrategy:
        return f"the strategy is {type(trainer.strategy).__name__}, instead of a single device"
    if not can_record(trainer.strategy.root_device):
        return f"the device is {trainer.strategy.root_device}, instead of a CUDA device"
    if type(precision) not in CAPTURABLE_PRECISIONS:
        return f"the precision plugin {type(precision).__name__} must see each backward pass"
    if getattr(precision, "scaler", None) is not None:
        return "the gradient scaler of precision='16-mixed' synchronizes with the host"
    if trainer.accumulate_grad_batches > 1:
        return f"accumulate_grad_batches is {trainer.accumulate_grad_batches}"
    if options.get("detect_anomaly"):
        return "detect_anomaly is set"
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, GradientAccumulationScheduler):
            return "GradientAccumulationScheduler accumulates gradients"
        for name in BACKWARD_HOOKS:
            # `LambdaCallback` assigns plain functions to the instance.
            if getattr(getattr(callback, name), "__func__", None) is not getattr(Callback, name):
                return f"the callback {type(callback).__name__} defines {name}"
    return None
