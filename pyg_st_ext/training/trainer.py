"""Validating the options for Lightning's `Trainer`, and constructing it."""

import inspect
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from lightning.pytorch import callbacks as lightning_callbacks
from lightning.pytorch.plugins import CheckpointIO, LayerSync
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy, XLAStrategy
from lightning.pytorch.utilities import rank_zero_only
from lightning.pytorch.utilities.warnings import PossibleUserWarning

from pyg_st_ext._validation import format_suggestion
from pyg_st_ext.training.cluster import get_default_hardware, use_cluster_environment
from pyg_st_ext.training.config import TrainConfig

MAX_GRADIENT_NORM = 5.0
# Each option's accepted values, and the reason.
RESTRICTED_OPTIONS = {
    "barebones": ((False,), "model selection needs logged metrics"),
    "limit_predict_batches": ((None,), "predict and backtest do not use a Trainer"),
    "limit_test_batches": ((None,), "evaluate does not use a Trainer; pass it a shorter series"),
    "model_registry": ((None,), "models are stored by Forecaster.save"),
    "sync_batchnorm": ((False,), "SyncBatchNorm normalizes axis 1, and the models normalize the last axis"),
    "use_distributed_sampler": ((True,), "fit always shards the samples"),
}
UNSUPPORTED_CALLBACKS = {
    lightning_callbacks.BatchSizeFinder: "pass batch_size",
    lightning_callbacks.LearningRateFinder: "pass lr",
    lightning_callbacks.OnExceptionCheckpoint: "it resumes from any run's file; pass checkpoint",
}


def normalize_trainer_options(user_options: dict[str, Any], is_resumable: bool) -> dict[str, Any]:
    """Reject what `fit` cannot honor, and fill in the defaults. `callbacks` and `plugins` become new lists."""
    _check_option_names(user_options)
    defaults = get_default_hardware() | {"gradient_clip_val": MAX_GRADIENT_NORM, "num_sanity_val_steps": 0}
    defaults |= {"logger": False, "log_every_n_steps": 1, "enable_model_summary": False}
    options: dict[str, Any] = defaults | {
        name: value.item() if isinstance(value, np.generic) else value for name, value in user_options.items()
    }
    for name in ("callbacks", "plugins"):
        value = options.get(name) or []
        options[name] = list(value) if isinstance(value, list | tuple) else [value]
    for name, (accepted, reason) in RESTRICTED_OPTIONS.items():
        if name in options and options[name] not in accepted:
            raise ValueError(f"fit does not support {name}={options[name]!r}: {reason}.")
    for name in ("limit_train_batches", "max_steps"):
        if options.get(name) == 0:
            raise ValueError(f"With {name}=0, fit would train nothing. For an untrained model, call initialize.")
    for cls, remedy in UNSUPPORTED_CALLBACKS.items():
        if any(isinstance(callback, cls) for callback in options["callbacks"]):
            raise ValueError(f"fit does not support the callback {cls.__name__}: {remedy}.")
    if any(isinstance(plugin, CheckpointIO) for plugin in options["plugins"]):
        raise ValueError("fit does not support a CheckpointIO among the plugins: it writes safetensors files.")
    if any(isinstance(plugin, LayerSync) for plugin in options["plugins"]):
        raise ValueError(f"fit does not support a LayerSync in plugins: {RESTRICTED_OPTIONS['sync_batchnorm'][1]}.")
    if options.get("precision") == "16-true":
        raise ValueError("fit does not support precision='16-true': Adam's state underflows. Use '16-mixed'.")
    if is_resumable and options.get("fast_dev_run"):
        raise ValueError("fast_dev_run writes no checkpoint. Leave out one of the two options.")
    _check_strategy(options.get("strategy", "auto"))
    has_checkpoints = any(isinstance(callback, lightning_callbacks.Checkpoint) for callback in options["callbacks"])
    enable_checkpointing = options.pop("enable_checkpointing", None)
    if has_checkpoints and enable_checkpointing is False:
        raise ValueError("Got enable_checkpointing=False with a checkpoint callback.")
    if enable_checkpointing and not has_checkpoints:
        options["callbacks"].append(lightning_callbacks.ModelCheckpoint())
    return options


@contextmanager
def open_trainer(options: dict[str, Any], callbacks: list[Callback], checkpoint_io: CheckpointIO) -> Iterator[Trainer]:
    """Yield a `Trainer` with `callbacks` in place of the user's, in the environment that it must run in."""
    has_checkpoints = any(isinstance(callback, lightning_callbacks.Checkpoint) for callback in callbacks)
    with _suppress_notices(), use_cluster_environment(options) as environments:
        plugins = [*options["plugins"], *environments, checkpoint_io]
        overrides: dict[str, Any] = {"callbacks": callbacks, "plugins": plugins}
        trainer = Trainer(**{**options, **overrides}, enable_checkpointing=has_checkpoints)
        interval = options.get("val_check_interval")
        if not isinstance(interval, int | float | None) and trainer.num_devices * trainer.num_nodes > 1:
            # Each process would decide by its own clock, and their collectives would not match.
            raise ValueError(f"With several devices, val_check_interval must count batches; got {interval!r}.")
        # Lightning takes the rank from `SLURM_PROCID` even in a single process, whose loggers then write nothing.
        previous_rank = rank_zero_only.rank  # type: ignore[attr-defined]
        is_single_process = isinstance(trainer.strategy, SingleDeviceStrategy)
        if is_single_process:
            rank_zero_only.rank = 0  # type: ignore[attr-defined]
        try:
            yield trainer
        finally:
            if is_single_process:
                rank_zero_only.rank = previous_rank  # type: ignore[attr-defined]


def _check_option_names(options: dict[str, Any]) -> None:
    known = inspect.signature(Trainer).parameters
    for name in options.keys() - known.keys():
        own = [field.name for field in fields(TrainConfig)] + ["checkpoint"]
        raise TypeError(
            f"Neither fit nor Lightning's Trainer has an option {name!r}. "
            f"{format_suggestion(name, own) or format_suggestion(name, known)}A model's options go to Forecaster(...)."
        )


def _check_strategy(strategy: Any) -> None:
    if isinstance(strategy, str):
        is_supported = strategy in ("auto", "single_device") or strategy.startswith("ddp")
    else:
        is_sharded = isinstance(strategy, DeepSpeedStrategy | XLAStrategy)
        is_supported = isinstance(strategy, SingleDeviceStrategy | DDPStrategy) and not is_sharded
    if not is_supported:
        raise ValueError(f"fit does not support strategy={strategy!r}: use one device or DDP, and num_partitions.")


@contextmanager
def _suppress_notices() -> Iterator[None]:
    """Hide Lightning's hardware report and its warnings about code that the caller never sees."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", PossibleUserWarning)
            warnings.filterwarnings("ignore", category=FutureWarning, module="lightning")
            warnings.filterwarnings("ignore", "SWA is currently only supported every epoch.*WarmupCosineLR")
            warnings.filterwarnings("ignore", "When using `Trainer.accumulate_grad_batches != 1.` and overriding")
            yield
    finally:
        logger.setLevel(level)
