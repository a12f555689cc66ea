"""The cases that run through `Forecaster.fit`."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from lightning import Callback, LightningModule, Trainer

from benchmarks.gpu.cases import COMPILED, DEFAULT, FULL_RUN, SMALL, Case
from benchmarks.gpu.inputs import load_pems08, make_model_options, make_series
from benchmarks.gpu.timing import MAX_ROUND_STEPS, MAX_ROUNDS, Measurement
from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.training.capture.step import WARMUP_STEPS

# The step after the warm-up is captured, and all later ones are replays.
UNTIMED_STEPS = WARMUP_STEPS + 1
TIMED_EPOCHS = 2


class MeasurementFinished(Exception):
    """Ends `fit` without the work that follows training."""


class Timer(Callback):
    """Advances `generator` at the end of each training batch, or `by_epoch` at the start of each epoch."""

    def __init__(self, measurement: Measurement, generator: Iterator[None], by_epoch: bool) -> None:
        self.measurement = measurement
        self.generator = generator
        self.by_epoch = by_epoch
        self.replay_count = 0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.measurement.request("reserve")

    def on_train_epoch_start(self, *_: Any) -> None:
        if self.by_epoch:
            self._advance_generator()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        # With cuda_graph="auto", some fallbacks give no warning.
        step = module.train_step
        replay_count = step.replay_count if step else 0
        if trainer.global_step > UNTIMED_STEPS and replay_count == self.replay_count and self.measurement.is_cuda:
            reason = step and step.fallback_reason
            self.measurement.notes.append(f"not captured: {reason:.200}" if reason else "not captured")
        self.replay_count = replay_count
        if not self.by_epoch and trainer.global_step >= UNTIMED_STEPS:
            self._advance_generator()

    def _advance_generator(self) -> None:
        try:
            next(self.generator)
        except StopIteration:
            raise MeasurementFinished from None


def measure_fit_step(case: Case, measurement: Measurement) -> None:
    # One epoch holds all steps. A large graph's steps are slower, so fewer are timed.
    batch_count = UNTIMED_STEPS + 2 + MAX_ROUNDS * (MAX_ROUND_STEPS if case.nodes <= SMALL else 4)
    timer = Timer(measurement, measurement.time_steps(), by_epoch=False)
    forecaster = Forecaster(case.name, **make_model_options(case))
    _run_fit(forecaster, [make_series(case, batch_count)], case, measurement.device, [timer])


def measure_pems08(case: Case, measurement: Measurement) -> None:
    """DCRNN with validation: the whole of `fit` for 100 epochs, or else an epoch after the first."""
    series, note = load_pems08(case)
    measurement.notes.append(note)
    parts = list(series.split(0.6, 0.2)[:2])
    if case.name != FULL_RUN:
        timer = Timer(measurement, _time_epochs(measurement), by_epoch=True)
        _run_fit(Forecaster("dcrnn"), parts, case, measurement.device, [timer])
        return
    measurement.request("reserve")
    measurement.lock_device()
    start = measurement.read_clock()
    _run_fit(Forecaster("dcrnn"), parts, case, measurement.device, [])
    measurement.record_seconds(measurement.read_clock() - start)


def _time_epochs(measurement: Measurement) -> Iterator[None]:
    yield
    measurement.lock_device()
    start = measurement.read_clock()
    for _ in range(TIMED_EPOCHS):
        yield
    measurement.record_seconds((measurement.read_clock() - start) / TIMED_EPOCHS)


def _run_fit(forecaster: Forecaster, data: list[GraphSeries], case: Case, device: str, callbacks: list[Timer]) -> None:
    options: dict[str, Any] = {"max_epochs": 100, "patience": None, "batch_size": case.batch, "seed": 0}
    options |= {"accelerator": device, "enable_progress_bar": False, "callbacks": callbacks}
    options |= {} if case.implementation == DEFAULT else {"compile": case.implementation == COMPILED}
    options |= {"precision": "bf16-mixed"} if case.precision == "bfloat16" else {}
    with suppress(MeasurementFinished):
        forecaster.fit(*data, **options)
