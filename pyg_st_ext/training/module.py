"""The training and validation steps, as a Lightning module."""

import math
import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import Timer
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from pyg_st_ext.data.samples import Batch
from pyg_st_ext.training.config import OptimizerFactory, SchedulerFactory
from pyg_st_ext.training.losses import Loss, resolve_loss, sum_masked_loss
from pyg_st_ext.training.metrics import ForecastMetrics, MeanLoss, check_finite
from pyg_st_ext.training.pipeline import ForecastPipeline
from pyg_st_ext.training.scheduler import WarmupCosineLR

# With the usual 0.999, the first, large gradients dominate the second moment for much of a short run.
ADAM_BETAS = 0.9, 0.95
FINITE_CHECK_INTERVAL = 100
OPTIMIZER_SETTINGS = "lr", "betas", "eps", "weight_decay", "momentum"


class ForecastModule(lightning.LightningModule):
    """Trains a :class:`ForecastPipeline` on a masked loss, and logs `train_loss`, `train_loss_step` and `val_mae`.

    A batch is a :class:`Batch`, a dictionary from a `DataLoader` over a :class:`WindowDataset`, or a pair `(x, y)`.

    Args:
        pipeline: From :meth:`Forecaster.to_module`.
        loss: With `lr`, `optimizer` and `lr_scheduler`, as in :meth:`Forecaster.fit`.

    Attributes:
        history: A dictionary for each epoch, with its `train_loss` and its lowest `val_mae`, if it was validated.
    """

    def __init__(
        self,
        pipeline: ForecastPipeline,
        *,
        loss: Loss = "mae",
        lr: float | None = None,
        optimizer: OptimizerFactory | None = None,
        lr_scheduler: SchedulerFactory | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(pipeline, ForecastPipeline):
            raise TypeError(f"Expected the result of Forecaster.to_module(), got {type(pipeline).__name__}.")
        self.pipeline = pipeline.train()
        self.loss = resolve_loss(loss)
        self.lr = lr
        self.optimizer_factory = optimizer
        self.scheduler_factory = lr_scheduler
        self.train_loss = MeanLoss()
        self.val_metrics = ForecastMetrics(pipeline.model.horizon, pipeline.model.out_channels)
        self.history: list[dict[str, float]] = []
        self.progress = 0.0
        self._resume_point: tuple[float, float] | None = None
        self._optimization: dict[str, Any] = {}
        self._plateau_scheduler: ReduceLROnPlateau | None = None
        self._plateau_state: dict[str, Any] | None = None
        self._is_distributed = False
        # DDP would write these index lists before every step, and each write rebuilds the graph that they define.
        buffers = self.named_buffers()
        self._ddp_params_and_buffers_to_ignore = [
            name for name, each in buffers if each.dtype == torch.long and each.dim()
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.pipeline(*args, **kwargs)

    def set_hyperparameters(self, values: dict[str, Any]) -> None:
        """Set what loggers record as hyperparameters."""
        self.save_hyperparameters(values)

    def compute_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the loss in standardized units, and the number of valid targets. Override it for another objective."""
        target = self.pipeline.target_scaler.transform(batch.y)
        forecast = self.pipeline.forecast_scaled(batch, target)
        total, count = sum_masked_loss(forecast, target, self.loss)
        # DDP averages the gradients, so dividing by the mean count gives each target the same weight.
        count = self.trainer.strategy.reduce(count.double()) if self._is_distributed else count
        loss = total / count.where(count > 0, 1)
        auxiliary = self.pipeline.model.compute_auxiliary_loss(forecast, target)
        if auxiliary is not None and auxiliary.dim():
            raise ValueError(f"Expected compute_auxiliary_loss to return a scalar, got shape {list(auxiliary.shape)}.")
        return loss if auxiliary is None else loss + auxiliary, count

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        loss, count = self.compute_loss(self._to_batch(batch))
        self.train_loss.update(loss.detach() * count, count)
        self.log_train_loss(loss, batch_idx)
        return loss

    def log_train_loss(self, loss: Tensor, batch_idx: int) -> None:
        # A call of `log` costs a small model a tenth of its step.
        if batch_idx == 0:
            self.log("train_loss", self.train_loss, prog_bar=True, on_step=False, on_epoch=True, batch_size=1)
        if self.trainer.loggers:
            self.log("train_loss_step", loss.detach(), batch_size=1)

    def validation_step(self, batch: Any, batch_idx: int) -> None:
        self.update_val_metrics(batch)
        if batch_idx == 0:
            self.log("val_mae", self.val_metrics, prog_bar=True, batch_size=1)

    def update_val_metrics(self, batch: Any) -> None:
        batch = self._to_batch(batch)
        # Without autocast, the score is that of `Forecaster.evaluate`.
        with torch.autocast(batch.x.device.type, enabled=False):
            self.val_metrics.update(self.pipeline.forecast_batch(batch), batch.y)

    def record_val_score(self, epoch: int) -> float:
        """Add the MAE in `val_metrics` to the history, and return it."""
        score = self.val_metrics.compute()
        check_finite([score], "The loss or a forecast is")
        row = self._get_history_row(epoch)
        row["val_mae"] = min(float(score), row.get("val_mae", math.inf))
        return float(score)

    def configure_optimizers(self) -> Any:
        optimizer = self.create_optimizer()
        description = _describe_optimizer(optimizer)
        total_steps = None if self.scheduler_factory is None else self.trainer.estimated_stepping_batches
        if self.scheduler_factory is None:
            result = WarmupCosineLR(optimizer, None)
        elif total_steps in (None, -1, math.inf):
            raise ValueError("lr_scheduler needs the number of steps. Set max_epochs or max_steps.")
        else:
            result = self.scheduler_factory(optimizer, int(total_steps or 0))
        config = (
            {"interval": "step", **result} if isinstance(result, dict) else {"interval": "step", "scheduler": result}
        )
        scheduler = config["scheduler"]
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not optimizer:
            raise TypeError(
                f"Expected lr_scheduler to return a scheduler of its optimizer, or None; got {scheduler!r}."
            )
        self._check_optimization(description, scheduler, total_steps)
        if isinstance(scheduler, ReduceLROnPlateau):
            if not self.trainer.enable_validation:
                raise ValueError("ReduceLROnPlateau monitors val_mae, so it needs validation data.")
            # Lightning would step it after the epoch's checkpoint, and also in epochs without validation.
            self._plateau_scheduler = scheduler
            scheduler.load_state_dict(self._plateau_state or scheduler.state_dict())
        is_stepped = scheduler is not None and scheduler is not self._plateau_scheduler
        return {"optimizer": optimizer, "lr_scheduler": config} if is_stepped else optimizer

    def create_optimizer(self) -> Optimizer:
        if self.optimizer_factory is None:
            lr = self.lr or self.pipeline.model.learning_rate
            return torch.optim.Adam(self.parameters(), lr, ADAM_BETAS, foreach=True)
        optimizer = self.optimizer_factory(list(self.parameters()))
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"Expected optimizer to return a torch Optimizer, got {type(optimizer).__name__}.")
        own = set(self.parameters())
        if not any(parameter in own for group in optimizer.param_groups for parameter in group["params"]):
            raise ValueError("Expected optimizer to use the parameters that it is called with; it holds none of them.")
        for group in optimizer.param_groups if self.lr is not None else []:
            group["lr"] = self.lr
        return optimizer

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if isinstance(scheduler, WarmupCosineLR):
            scheduler.progress = self.progress
        super().lr_scheduler_step(scheduler, metric)

    def setup(self, stage: str) -> None:
        # Spawned CPU processes share these tensors. Lightning copies only those that `buffers` yields.
        if self.trainer.world_size > 1:
            integer_buffers = [buffer for buffer in self.pipeline.buffers() if not buffer.is_floating_point()]
            for tensor in (*integer_buffers, self.train_loss.total, self.train_loss.count):
                tensor.data = tensor.data.clone()

    def on_train_start(self) -> None:
        trainer = self.trainer
        self._is_distributed = trainer.world_size > 1
        for name in self._ddp_params_and_buffers_to_ignore if self._is_distributed else []:
            self.get_buffer(name).copy_(trainer.strategy.broadcast(self.get_buffer(name).cpu()))
        saved_progress = self.progress if trainer.global_step else 0
        self._resume_point = None
        self._update_progress(0, trainer.global_step)
        # After a change of the limits, an unfinished schedule continues from its value instead of jumping.
        if 0 < saved_progress < 1 and saved_progress != self.progress < 1:
            self._resume_point = self.progress, saved_progress
            self.progress = saved_progress
        for config in trainer.lr_scheduler_configs:
            if isinstance(config.scheduler, WarmupCosineLR) and config.scheduler.total_steps is None:
                if not self._get_progress_fractions(0, 0):
                    raise ValueError("The default lr_scheduler needs max_epochs, max_steps or max_time.")
                with warnings.catch_warnings(action="ignore", category=UserWarning):  # No optimizer step precedes it.
                    self.lr_scheduler_step(config.scheduler, None)

    def on_train_epoch_start(self) -> None:
        # SWA's batch statistics epoch skips `zero_grad`, but takes an optimizer step.
        self.zero_grad()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.pipeline.set_progress(self.global_step, self.progress)
        self._update_progress(batch_idx + 1, self.global_step + 1)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        # The check synchronizes with the device. A NaN in any process reaches the weights of all.
        if (batch_idx + 1) % FINITE_CHECK_INTERVAL == 0:
            check_finite(self.parameters(), "The weights are")
        # Lightning validates an epoch that is stopped, but not one that `max_steps` truncates.
        self.trainer.should_stop |= self.global_step == self.trainer.max_steps

    def on_validation_epoch_start(self) -> None:
        # DDP does not synchronize the batch statistics after a batch that only accumulates gradients.
        for child in self.modules() if self._is_distributed else []:
            for buffer in child.buffers() if isinstance(child, _BatchNorm) else []:
                buffer.copy_(self.trainer.strategy.broadcast(buffer.cpu()))

    def on_validation_epoch_end(self) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.sanity_checking:
            score = self.record_val_score(self.current_epoch)
            if self._plateau_scheduler is not None:
                self._plateau_scheduler.step(score)

    def on_train_epoch_end(self) -> None:
        loss = self.train_loss.compute()
        check_finite(self.parameters(), "The weights are")
        check_finite([loss], "The loss or a forecast is")
        self._get_history_row(self.current_epoch)["train_loss"] = float(loss)
        self._update_progress(self.trainer.num_training_batches, self.global_step)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        # Weight averaging interpolates all that this yields, which would corrupt indices and the scalers' bits.
        return (buffer for buffer in super().buffers(recurse) if buffer.is_floating_point())

    def get_extra_state(self) -> dict[str, Any]:
        # Part of the state dict, which is all that a spawned process returns.
        plateau = None if self._plateau_scheduler is None else self._plateau_scheduler.state_dict()
        state = {"history": self.history, "progress": self.progress, "optimization": self._optimization}
        return deepcopy(state | {"plateau": plateau})

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.history = deepcopy(state["history"])
        self.progress = state["progress"]
        self._optimization = state["optimization"]
        self._plateau_state = state["plateau"]

    def _to_batch(self, batch: Any) -> Batch:
        if isinstance(batch, Batch):
            return batch
        batch = Batch(**batch) if isinstance(batch, Mapping) else Batch(*batch)
        return batch.replace(n_id=self.pipeline.matcher.infer_node_indices(batch.x.size(2), batch.graph))

    def _get_history_row(self, epoch: int) -> dict[str, float]:
        self.history += [{} for _ in range(epoch + 1 - len(self.history))]
        return self.history[epoch]

    def _check_optimization(self, optimizer: str, scheduler: Any, total_steps: float | None) -> None:
        """Loading a checkpoint would overwrite other settings without notice."""
        current = {
            "optimizer": optimizer,
            "lr_scheduler": type(scheduler).__name__,
            "total_steps": None if isinstance(scheduler, ReduceLROnPlateau | None) else total_steps,
        }
        for name, saved in self._optimization.items() if self.trainer.ckpt_path else []:
            if saved != current[name]:
                raise ValueError(
                    f"{self.trainer.ckpt_path} is from a run with other data or options: its {name} is {saved}, not "
                    f"{current[name]}. Repeat that run, or continue from its model with warm_start."
                )
        self._optimization = current

    def _update_progress(self, batch_count: float, step: int) -> None:
        """Set `progress` for the optimizer step that follows `batch_count` batches of this epoch."""
        progress = min(1, max(self._get_progress_fractions(batch_count, step), default=0))
        if self._resume_point is not None and progress < 1:
            nominal, saved = self._resume_point
            progress = saved + (1 - saved) * (progress - nominal) / (1 - nominal)
        self.progress = progress

    def _get_progress_fractions(self, batch_count: float, step: int) -> list[float]:
        """Return the used fraction of each of the trainer's limits, at the midpoint of the step."""
        trainer = self.trainer
        fractions = []
        epoch_size = trainer.num_training_batches
        if (trainer.max_epochs or 0) > 0 and epoch_size < math.inf:
            position = (
                trainer.current_epoch * epoch_size + batch_count + min(trainer.accumulate_grad_batches, epoch_size) / 2
            )
            fractions.append(position / (epoch_size * (trainer.max_epochs or 0)))
        if trainer.max_steps > 0:
            fractions.append((step + 0.5) / trainer.max_steps)
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Timer) and (remaining := callback.time_remaining()) is not None:
                elapsed = callback.time_elapsed()
                # By the first process's clock, so that all use the same learning rate.
                fractions.append(trainer.strategy.broadcast(elapsed / (elapsed + max(remaining, 1e-9))))
        return fractions


def _describe_optimizer(optimizer: Optimizer) -> str:
    groups = [{name: group[name] for name in OPTIMIZER_SETTINGS if name in group} for group in optimizer.param_groups]
    return f"{type(optimizer).__name__}{groups}"
