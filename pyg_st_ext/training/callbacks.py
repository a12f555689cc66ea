"""The Lightning callbacks that :meth:`Forecaster.fit` adds."""

import math
import sys
from itertools import islice
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason
from torch import Tensor, nn

from pyg_st_ext.training.inference import use_eval_mode

type Weights = dict[str, Tensor]


class RunTimer(Timer):
    """A subclass, so that its state key differs from that of a user's `Timer`."""


class RunEarlyStopping(EarlyStopping):
    """Counts validations, and keeps its `patience` when a run is resumed. With None, it only counts."""

    def __init__(self, patience: int | None) -> None:
        super().__init__("val_mae", patience=patience or sys.maxsize, check_on_train_epoch_end=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"patience": self.patience})
        if state_dict["patience"] != self.patience:
            is_stopped = self.wait_count >= self.patience
            self.stopping_reason = EarlyStoppingReason["PATIENCE_EXHAUSTED" if is_stopped else "NOT_STOPPED"]

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        # Lightning would resume a run that has stopped early.
        for callback in trainer.early_stopping_callbacks:
            trainer.should_stop |= callback.stopping_reason != EarlyStoppingReason.NOT_STOPPED


class EpochSeeder(Callback):
    """Derives all random draws of an epoch from the run's seed, so that a resumed run repeats them."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._device_state: Tensor | None = None

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.seed = trainer.strategy.broadcast(self.seed)
        device = trainer.strategy.root_device
        if device.type != "cpu":
            self._device_state = torch.get_device_module(device).get_rng_state(device)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        sequence = np.random.SeedSequence([self.seed % 2**64, trainer.current_epoch])
        shuffle_seed, *process_seeds = sequence.generate_state(1 + trainer.world_size).tolist()
        loader: Any = trainer.train_dataloader
        loader.seed = shuffle_seed
        # `torch.manual_seed` would also reseed the devices that this run does not use.
        torch.default_generator.manual_seed(process_seeds[trainer.global_rank])
        if self._device_state is not None:
            torch.get_device_module(trainer.strategy.root_device).manual_seed(process_seeds[trainer.global_rank])

    def on_fit_end(self, trainer: Trainer, *_: Any) -> None:
        if self._device_state is not None:
            device = trainer.strategy.root_device
            torch.get_device_module(device).set_rng_state(self._device_state, device)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.on_fit_end(trainer)

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self.seed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.seed = state_dict["seed"]


class BestWeights(Callback):
    """Keeps the weights with the lowest validation MAE or, until the first validation, those of the latest epoch.

    It must follow the callbacks that change weights when training ends.
    """

    def __init__(self) -> None:
        self.weights: Weights | None = None
        self.score = math.inf
        self._validated_weights: Weights = {}

    def on_validation_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int, *_: Any
    ) -> None:
        # Weight averaging swaps its weights in only while the batches run.
        if batch_idx == 0:
            self._validated_weights = _copy_weights(module.pipeline)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._keep_if_better(self._validated_weights, module.history[-1]["val_mae"])

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        if self.score == math.inf and all(parameter.isfinite().all() for parameter in module.parameters()):
            self.weights = _copy_weights(module.pipeline)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        # Batch statistics differ between the processes.
        weights = trainer.strategy.broadcast(_copy_weights(module.pipeline))
        if not trainer.enable_validation:
            self.weights = weights
        elif not trainer.strategy.broadcast(_is_equal(weights, self._validated_weights)):
            module.pipeline.load_state_dict(weights)
            self._keep_if_better(weights, _validate(trainer, module))

    def on_fit_end(self, trainer: Trainer, module: Any) -> None:
        self.restore(module.pipeline)

    def restore(self, pipeline: nn.Module) -> None:
        if self.weights is not None:
            pipeline.load_state_dict(self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self.weights, "score": self.score}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.weights = state_dict["weights"]
        self.score = state_dict["score"]

    def _keep_if_better(self, weights: Weights, score: float) -> None:
        if score < self.score:
            self.weights = weights
            self.score = score


def _copy_weights(module: nn.Module) -> Weights:
    return {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}


def _is_equal(weights: Weights, other: Weights) -> bool:
    return bool(other) and all(torch.equal(value, other[name]) for name, value in weights.items())


@torch.no_grad()
def _validate(trainer: Any, module: Any) -> float:
    """Score the final weights. `Trainer.validate` cannot run within `Trainer.fit`."""
    loader = trainer.datamodule.val_dataloader()
    limit = trainer.limit_val_batches
    module.val_metrics.reset()
    with use_eval_mode(module):
        for batch in islice(loader, limit if isinstance(limit, int) else max(1, int(limit * len(loader)))):
            module.update_val_metrics(batch.to(module.device))
    score = module.record_val_score(len(module.history) - 1)
    for logger in trainer.loggers:
        logger.log_metrics({"val_mae": score}, trainer.global_step)
    return score
