"""The exit status after SIGTERM and Ctrl-C."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing import parent_process
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.multiprocessing import ProcessExitedException

SIGTERM_STATUS = 128 + signal.SIGTERM


class SigtermHandler(Callback):
    """Exits all processes after the same batch.

    It replaces Lightning's handler, which exits with status 0 and can deadlock, since it calls a collective.
    """

    def __init__(self) -> None:
        self.is_received = False
        self._user_handler: Any = None

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        handler = signal.getsignal(signal.SIGTERM)
        self._user_handler = None if isinstance(handler, _ImmediateExit) else handler

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if _is_main_thread():
            signal.signal(signal.SIGTERM, self._record_signal)

    def on_sanity_check_start(self, trainer: Trainer, module: Any) -> None:
        self.on_train_start(trainer, module)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.strategy.reduce_boolean_decision(self.is_received, all=False):
            # Lightning's launcher answers a subprocess's nonzero status by killing the main process.
            is_subprocess = (
                trainer.local_rank > 0
                and isinstance(getattr(trainer.strategy, "cluster_environment", None), LightningEnvironment)
                and parent_process() is None
            )
            raise SystemExit(0 if is_subprocess else SIGTERM_STATUS)

    def on_validation_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self.on_train_batch_end(trainer)

    def _record_signal(self, *args: Any) -> None:
        self.is_received = True
        if callable(self._user_handler):
            self._user_handler(*args)


class _ImmediateExit:
    """The handler before the first batch, and in the parent of spawned processes."""

    def __init__(self, trainer: Trainer) -> None:
        self.launcher = trainer.strategy.launcher

    def __call__(self, *_: Any) -> None:
        if self.launcher is not None:
            self.launcher.kill(signal.SIGTERM)
        raise SystemExit(SIGTERM_STATUS)


@contextmanager
def handle_signals(trainer: Trainer, sigterm_handler: SigtermHandler) -> Iterator[None]:
    """Raise `KeyboardInterrupt` after Ctrl-C, which Lightning turns into an exit, and restore the caller's handlers."""
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if _is_main_thread()}
    if handlers.get(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _ImmediateExit(trainer))
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code != SIGTERM_STATUS:
            raise
        raise SystemExit(SIGTERM_STATUS) from None
    except SystemExit as error:
        if trainer.received_sigterm:
            raise SystemExit(SIGTERM_STATUS) from None
        if not isinstance(error.__context__, KeyboardInterrupt):
            raise
        raise KeyboardInterrupt from None
    except RuntimeError as error:
        # A signal to the whole process group also kills the `DataLoader` workers.
        if not sigterm_handler.is_received:
            raise
        raise SystemExit(SIGTERM_STATUS) from error
    finally:
        for number, handler in handlers.items():
            if handler is not None:
                signal.signal(number, handler)
    if sigterm_handler.is_received:  # After the last batch.
        raise SystemExit(SIGTERM_STATUS)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
