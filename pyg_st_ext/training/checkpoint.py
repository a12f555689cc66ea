"""Lightning's checkpoints as safetensors files."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import CheckpointIO

from pyg_st_ext.training import storage
from pyg_st_ext.training.record import ForecasterRecord


class ResumeCheckpoint(Checkpoint):
    """Writes one file after each epoch, with the `identity` that a run must have to resume from it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.identity: dict[str, Any] = {}
        self.batch_count = 0
        self.is_finished = False

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        # With weight averaging, `state_dict` is that of a copy, also if the resumed run lacks the callback.
        if "current_model_state" in checkpoint:
            module.load_state_dict(checkpoint["current_model_state"])

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self.is_finished

    def on_train_batch_end(self, *_: Any) -> None:
        self.batch_count += 1

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        # A run that resumes after its last epoch skips `on_train_end`, where weight averaging sets the final weights.
        if not _is_last_epoch(trainer):
            self._save_checkpoint(trainer, module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._save_checkpoint(trainer, module)

    def _save_checkpoint(self, trainer: Trainer, module: Any) -> None:
        run = {"identity": self.identity, "epoch_count": len(module.history), "batch_count": self.batch_count}
        trainer.save_checkpoint(self.path, weights_only=False, storage_options=run)


class SafetensorsCheckpointIO(CheckpointIO):
    """Writes the checkpoints of other callbacks as saved forecasters, which :meth:`Forecaster.load` opens.

    Attributes:
        resume_states: For a path, the checked and migrated content to load in place of the file.
    """

    def __init__(self, record: ForecasterRecord) -> None:
        self.record = record
        self.resume_states: dict[str, dict[str, Any]] = {}

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if "://" in str(path):
            raise ValueError(f"Expected a local path for a checkpoint, got {path}.")
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if storage_options is not None or "state_dict" not in checkpoint:
            # The second case is the bare state dict that a spawned process returns.
            storage.write(path, "checkpoint", checkpoint | ({"run": storage_options} if storage_options else {}))
            return
        from pyg_st_ext.training.serialization import save_record, select_weights

        # With weight averaging, `state_dict` is that of a copy, in which only floating-point tensors are updated.
        current_state = checkpoint.get("current_model_state", checkpoint["state_dict"])
        history = current_state["_extra_state"]["history"]
        weights = select_weights(checkpoint["state_dict"], "pipeline.")
        current_weights = select_weights(current_state, "pipeline.")
        weights |= {name: value for name, value in current_weights.items() if not value.is_floating_point()}
        save_record(path, replace(self.record, history=history), weights, checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        if str(path) not in self.resume_states:
            return storage.read(path, "checkpoint").content
        # Spawned processes receive the tensors in shared memory, and optimizers update their state in place.
        checkpoint = deepcopy(self.resume_states.pop(str(path)))
        return checkpoint | {"loops": {"fit_loop": _make_loop_state(checkpoint["run"], checkpoint["global_step"])}}

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


def _is_last_epoch(trainer: Trainer) -> bool:
    epoch_count = trainer.current_epoch + 1
    can_stop = epoch_count >= (trainer.min_epochs or 0) and trainer.global_step >= (trainer.min_steps or 0)
    is_at_limit = epoch_count == trainer.max_epochs or trainer.global_step == trainer.max_steps
    return is_at_limit or (trainer.should_stop and can_stop)


def _make_loop_state(run: dict[str, Any], step_count: int) -> dict[str, Any]:
    """Return the fit loop's entry in Lightning's checkpoint format, between two epochs.

    The entry that Lightning writes is from within the last epoch, whose end it would repeat under `max_steps`.
    """

    def make_progress(total: int, current: int = 0) -> dict[str, Any]:
        stages = "ready", "started", "processed", "completed"
        return {"total": dict.fromkeys(stages, total), "current": dict.fromkeys(stages, current)}

    optimizer = {"step": make_progress(step_count), "zero_grad": make_progress(step_count)}
    return {
        "epoch_progress": make_progress(run["epoch_count"], run["epoch_count"]),
        "epoch_loop.state_dict": {"_batches_that_stepped": step_count},
        "epoch_loop.batch_progress": make_progress(run["batch_count"]) | {"is_last_batch": False},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
    }
