"""Training's progress, on the standard error."""

from typing import Any

from lightning import Callback, Trainer
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from pyg_st_ext.cli.output import console, note


class EpochProgress(Callback):
    """A bar for the running epoch, and a line for each finished one."""

    def __init__(self, name: str, opening: str) -> None:
        self.name, self.opening = name, opening
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        stream = console(stderr=True)
        self.bar = Progress(*columns, console=stream, transient=True, disable=not stream.is_terminal)
        self.task = self.bar.add_task("")

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        note(self.opening)
        if trainer.current_epoch:
            note(f"Resuming after epoch {trainer.current_epoch}.")

    def on_train_epoch_start(self, trainer: Trainer, _: Any) -> None:
        self.bar.reset(self.task, total=trainer.num_training_batches, description=self._epoch(trainer))
        self.bar.start()

    def on_train_batch_end(self, *_: Any) -> None:
        self.bar.advance(self.task)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        self._stop()
        note(f"{self._epoch(trainer)}: validation MAE {trainer.callback_metrics['val_mae']:.4g}")

    def on_exception(self, *_: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        if not self.bar.disable:
            self.bar.stop()

    def _epoch(self, trainer: Trainer) -> str:
        return f"{self.name}, epoch {trainer.current_epoch + 1} of at most {trainer.max_epochs}"
