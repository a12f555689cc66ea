"""Resuming from a checkpoint, and failures while a file is written."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from torch.optim import lr_scheduler

from pyg_st_ext import Forecaster
from pyg_st_ext.training import storage
from tests.training.test_lightning_options import (
    AVERAGED_MODELS,
    MemoryLogger,
    StepRecorder,
    assert_best_weights,
    assert_same_run,
    compute_mae,
    create_ema,
    create_frozen_optimizer,
    create_swa,
    fit_model,
    isolate_run,  # noqa: F401
    make_series,
)

ROOT = Path(__file__).parents[2]
FORMAT_2 = Path(__file__).with_name("format_2")


class SimulatedCrashError(Exception):
    pass


class Interrupter(Callback):
    """Sends a signal, or raises `SimulatedCrashError`, after the first batch of `epoch`."""

    def __init__(self, epoch=2, signal_number=None):
        self.epoch = epoch
        self.signal_number = signal_number

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        if (trainer.current_epoch, batch_idx) == (self.epoch, 0):
            if self.signal_number is None:
                raise SimulatedCrashError
            os.kill(os.getpid(), self.signal_number)


def run_python(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)


def interrupt_run(path, epoch=2, callbacks=(), **options):
    with pytest.raises(SimulatedCrashError):
        fit_model(checkpoint=path, callbacks=[*callbacks, Interrupter(epoch)], **options)


def record_lrs(**options):
    recorder = StepRecorder()
    fit_model(callbacks=[recorder], **options)
    return recorder.lrs


def assert_resume_is_exact(path, epoch=2, callback_factories=(), **options):
    """Compare a resumed run, and a repetition of the finished run, with an uninterrupted one."""

    def create_callbacks():
        return [create_callback() for create_callback in callback_factories]

    expected = fit_model(callbacks=create_callbacks(), **options)
    interrupt_run(path, epoch, create_callbacks(), **options)
    for is_finished in (False, True):
        recorder = StepRecorder()
        assert_same_run(fit_model(checkpoint=path, callbacks=[recorder, *create_callbacks()], **options), expected)
        assert len(recorder.epoch_start_parameters) == (0 if is_finished else len(expected.history) - epoch)


def create_plateau_scheduler(optimizer, total_steps):
    # With this threshold, no validation after the first is an improvement.
    return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)


def create_epoch_scheduler(optimizer, total_steps):
    return {"scheduler": lr_scheduler.MultiStepLR(optimizer, [1, 2, 3], 0.5), "interval": "epoch"}


def create_lr_callback():
    def set_lr(trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].param_groups[0]["lr"] = 0.003

    return LambdaCallback(on_train_epoch_end=set_lr)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint"


@pytest.fixture(scope="module")
def interrupted_content(tmp_path_factory):
    path = tmp_path_factory.mktemp("interrupted") / "checkpoint"
    interrupt_run(path)
    return path.read_bytes()


@pytest.fixture
def interrupted_path(path, interrupted_content):
    """The checkpoint of the default run after 2 of its 4 epochs."""
    path.write_bytes(interrupted_content)
    return path


@pytest.mark.parametrize(
    ("name", "signal_number"),
    [
        ("dcrnn", signal.SIGINT),
        ("pdformer", signal.SIGINT),
        ("dgcn", signal.SIGTERM),
        pytest.param("dcrnn", signal.SIGKILL, marks=pytest.mark.slow),
    ],
)
def test_resume_after_signal_is_bit_identical(name, signal_number, path, request):
    inherited_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited_handler))
    sigterm_handler = signal.getsignal(signal.SIGTERM)
    options = {"max_epochs": 3, "limit_train_batches": 2}
    if signal_number == signal.SIGKILL:
        code = "import sys; from tests.training.test_resume import *\n"
        code += f"fit_model(sys.argv[1], checkpoint=sys.argv[2], callbacks=Interrupter(2, signal.SIGKILL), **{options})"
        assert run_python(code, name, path).returncode == -signal.SIGKILL
    else:
        with pytest.raises(KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit) as raised:
            fit_model(name, checkpoint=path, callbacks=[Interrupter(2, signal_number)], **options)
        assert signal_number == signal.SIGINT or raised.value.code == 143
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) is sigterm_handler
    assert storage.read(path, "checkpoint").content["run"]["epoch_count"] == 2
    assert_same_run(fit_model(name, checkpoint=path, **options), fit_model(name, **options))


RESUME_OPTIONS = {
    "max_steps": {"max_steps": 14, "max_epochs": 50},
    "float64": {"precision": "64-true"},
    "accumulation": {"accumulate_grad_batches": 3, "max_steps": 7, "num_sanity_val_steps": 1},
    "val_check_interval": {"val_check_interval": 3, "check_val_every_n_epoch": None, "max_steps": 14},
    "check_val_every_n_epoch": {"check_val_every_n_epoch": 3},
    "no_validation": {"val": None},
    "early_stopping": {"optimizer": create_frozen_optimizer, "patience": 3, "max_epochs": 9},
    "plateau": {"lr_scheduler": create_plateau_scheduler},
    "epoch_scheduler": {"lr_scheduler": create_epoch_scheduler, "max_steps": 15},
    "one_cycle": {
        "optimizer": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
        "lr_scheduler": lambda optimizer, total_steps: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps),
    },
    "partitions": {"num_partitions": 2},
    "lr_callback": {"callback_factories": [create_lr_callback]},
    "model_checkpoint": {"callback_factories": [partial(ModelCheckpoint, monitor="val_mae")]},
}


@pytest.mark.parametrize("case", RESUME_OPTIONS)
def test_resume_is_bit_identical(case, path):
    options = RESUME_OPTIONS[case]
    assert_resume_is_exact(path, **options if "max_steps" in options else {"limit_train_batches": 2} | options)


@pytest.mark.slow
def test_resume_with_workers_is_bit_identical(path):
    assert_resume_is_exact(path, num_workers=2)


@pytest.mark.parametrize("name", AVERAGED_MODELS)
@pytest.mark.parametrize("create_callback", [create_ema, create_swa])
def test_resume_with_weight_averaging_is_bit_identical(name, create_callback, path):
    # Without validation data, the result is the average itself.
    options = {} if name == "tgcn" else {"val": None}
    assert_resume_is_exact(path, 2, [create_callback], name=name, max_epochs=3, limit_train_batches=2, **options)


def test_resume_within_batch_statistics_epoch_of_swa_is_bit_identical(path):
    assert_resume_is_exact(path, 3, [create_swa], name="dgcn", max_epochs=3, limit_train_batches=2)


@pytest.mark.parametrize("create_callback", [create_ema, create_swa])
def test_resume_after_crash_at_train_end_returns_average(create_callback, path):
    def raise_error(*_):
        raise SimulatedCrashError

    with pytest.raises(SimulatedCrashError):
        fit_model(val=None, checkpoint=path, callbacks=[LambdaCallback(on_train_end=raise_error), create_callback()])
    resumed = fit_model(val=None, checkpoint=path, callbacks=[create_callback()])
    assert_same_run(resumed, fit_model(val=None, callbacks=[create_callback()]))


@pytest.mark.filterwarnings("ignore:Be aware that when using")
def test_resume_without_ema_callback_continues_from_unaveraged_weights(path):
    interrupt_run(path, callbacks=[create_ema()])
    assert fit_model(checkpoint=path).history["train_loss"].equals(fit_model().history["train_loss"])


def test_resume_without_seed_is_bit_identical(path):
    torch.manual_seed(1)
    expected = fit_model("dcrnn", seed=None)
    torch.manual_seed(1)
    interrupt_run(path, name="dcrnn", seed=None)
    assert_same_run(fit_model("dcrnn", seed=None, checkpoint=path), expected)


def test_plateau_scheduler_steps_after_each_validation():
    lrs = record_lrs(max_epochs=6, limit_train_batches=1, lr=0.01, lr_scheduler=create_plateau_scheduler)
    assert lrs == [0.01, 0.01, 0.01, 0.005, 0.005, 0.0025]


@pytest.mark.parametrize("options", [{}, {"max_steps": 14, "val": None}], ids=str)
def test_logger_steps_continue_after_resume(options, path):
    interrupt_run(path, **options)
    logger = MemoryLogger()
    fit_model(checkpoint=path, logger=logger, **options)
    assert list(logger.metrics["train_loss_step"]) == list(range(8, options.get("max_steps", 16)))


@pytest.mark.parametrize(
    ("options", "step_count"),
    [
        ({"max_epochs": 8}, 24),
        ({"max_epochs": 3}, 4),
        ({"max_steps": 11}, 3),
        ({"max_steps": 20, "max_epochs": 50}, 12),
        ({"limit_train_batches": 2}, 4),
        ({"accumulate_grad_batches": 2}, 4),
        ({"max_time": 3600}, 8),
    ],
    ids=str,
)
def test_unfinished_schedule_continues_from_its_value(options, step_count, interrupted_path):
    lrs = record_lrs(checkpoint=interrupted_path, **options)
    peak_lr = storage.read(interrupted_path, "checkpoint").content["run"]["identity"]["lr"]
    assert len(lrs) == step_count
    assert lrs[0] == pytest.approx(peak_lr * (1 + np.cos(np.pi * 8.5 / 16)) / 2)
    assert (np.diff(lrs) < 0).all()
    assert 0 < lrs[-1] < lrs[0] / 10


def test_schedule_continues_after_limit_train_batches_is_removed(path):
    expected = record_lrs(limit_train_batches=2)
    interrupt_run(path, limit_train_batches=2)
    lrs = record_lrs(checkpoint=path)
    assert (len(lrs), lrs[0]) == (8, expected[4])
    assert (np.diff(lrs) < 0).all()


@pytest.mark.parametrize(("name", "first_limit", "second_limit"), [("max_epochs", 2, 4), ("max_steps", 8, 14)])
def test_finished_run_with_larger_limit_takes_longer_schedule(name, first_limit, second_limit, path):
    first_history = fit_model(checkpoint=path, **{name: first_limit}).history
    assert record_lrs(checkpoint=path, **{name: second_limit}) == record_lrs(**{name: second_limit})[8:]
    longer = fit_model(checkpoint=path, **{name: second_limit})
    assert len(longer.history) == 4
    pd.testing.assert_frame_equal(longer.history[:2], first_history)
    assert_best_weights(longer)


@pytest.mark.parametrize("options", [{"max_epochs": 1}, {"max_epochs": 2}, {"max_steps": 5}], ids=str)
def test_run_past_smaller_limit_takes_no_step(options, interrupted_path, interrupted_content):
    recorder = StepRecorder()
    forecaster = fit_model(checkpoint=interrupted_path, callbacks=[recorder], **options)
    assert (recorder.lrs, len(forecaster.history)) == ([], 2)
    assert interrupted_path.read_bytes() == interrupted_content
    assert_best_weights(forecaster)


def test_run_finished_by_max_time_takes_no_step(path, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.callbacks.timer.time", SimpleNamespace(monotonic=count().__next__))
    options = {"checkpoint": path, "max_epochs": 50, "max_time": 20}
    expected = fit_model(**options)
    assert 1 < len(expected.history) < 5
    assert record_lrs(**options) == []
    assert_same_run(fit_model(**options), expected)
    assert len(record_lrs(**options | {"max_time": 60})) > 1


def test_run_finished_by_early_stopping_continues_only_with_larger_patience(path):
    options = {"checkpoint": path, "optimizer": create_frozen_optimizer, "max_epochs": 9, "limit_train_batches": 1}
    assert len(record_lrs(patience=2, **options)) == 3
    assert record_lrs(patience=2, **options | {"max_epochs": 20}) == []
    assert record_lrs(patience=1, **options) == []
    assert len(record_lrs(patience=4, **options)) == 2
    assert len(record_lrs(patience=None, **options)) == 4


def test_run_finished_by_stopping_threshold_takes_no_step(path):
    for step_count in (4, 0):
        recorder = StepRecorder()
        fit_model(checkpoint=path, callbacks=[recorder, EarlyStopping("train_loss", stopping_threshold=100)])
        assert len(recorder.lrs) == step_count


def test_early_stop_deferred_by_min_epochs_survives_resume(path):
    def create_scheduler(optimizer, total_steps):
        """The second epoch triggers early stopping, and the later ones improve the score."""
        return lr_scheduler.LambdaLR(optimizer, lambda step: float(step >= 8))

    assert_resume_is_exact(path, 3, lr_scheduler=create_scheduler, patience=1, min_epochs=4, max_epochs=6)


def make_changed_data(change):
    values = make_series().values.copy()
    options = {}
    match change:
        case "training value":
            values[[30, 31], 0] = values[[31, 30], 0]  # The scalers stay the same.
        case "validation value":
            values[70, 3] += 1
        case "column order":
            values = values[:, [1, 0, 2, 3, 4, 5, 6, 7]]
        case "times":
            options = {"times": pd.date_range("2024-01-02", periods=100, freq="6h")}
        case "node ids":
            options = {"node_ids": "bacdefgh"}
        case "edge weights":
            options = {"edge_weight": np.ones(8)}
    train, val, _ = make_series(values, **options).split(0.6, 0.2)
    return {"train": train, "val": val}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (make_changed_data("training value"), "training data"),
        (make_changed_data("validation value"), r"\(validation data\)"),
        (make_changed_data("column order"), "training data"),
        (make_changed_data("times"), "training data"),
        (make_changed_data("node ids"), "model, options or graph"),
        (make_changed_data("edge weights"), "graph|training data"),
        ({"val": None}, r"\(validation data\)"),
        ({"name": "dcrnn"}, "model"),
        ({"lr": 0.5}, r"\(lr\)"),
        ({"batch_size": 8}, r"\(batch_size\)"),
        ({"seed": 1}, r"\(seed\)"),
        ({"loss": "mse"}, r"\(loss\)"),
        ({"num_partitions": 2}, "num_partitions"),
        ({"optimizer": torch.optim.AdamW}, "lr|optimizer"),
        ({"lr_scheduler": create_epoch_scheduler}, "lr_scheduler is WarmupCosineLR"),
    ],
)
def test_resume_rejects_other_run(options, message, interrupted_path, interrupted_content):
    with pytest.raises(ValueError, match=f"other data or options.*({message})"):
        fit_model(checkpoint=interrupted_path, **options)
    assert interrupted_path.read_bytes() == interrupted_content


def test_resume_rejects_other_total_steps_for_custom_scheduler(path):
    interrupt_run(path, **RESUME_OPTIONS["one_cycle"])
    with pytest.raises(ValueError, match="total_steps is 16, not 20"):
        fit_model(checkpoint=path, max_epochs=5, **RESUME_OPTIONS["one_cycle"])


def test_load_rejects_resume_checkpoint(interrupted_path):
    with pytest.raises(ValueError, match="is a saved checkpoint"):
        Forecaster.load(interrupted_path)


@pytest.mark.parametrize("name", ["dcrnn", "tgcn"])
def test_format_2_checkpoint_resumes(name, path):
    """Commit 71ca032 wrote these files after 2 of 4 epochs."""
    shutil.copyfile(FORMAT_2 / f"{name}.checkpoint", path)
    progress = storage.read(path, "checkpoint").content["progress"]
    for options in ({"lr": 0.5}, {"seed": 1}, {"batch_size": 8}, {"loss": "mse"}, make_changed_data("column order")):
        with pytest.raises(ValueError, match="other data or options"):
            fit_model(name, checkpoint=path, **options)
    restored = fit_model(name, checkpoint=path, max_epochs=2)
    assert compute_mae(restored) == pytest.approx(min(row["val_mae"] for row in progress["history"]), rel=1e-5)
    recorder = StepRecorder()
    resumed = fit_model(name, checkpoint=path, callbacks=[recorder])
    assert resumed.history[:2].to_dict("records") == progress["history"]
    assert recorder.lrs == pytest.approx(record_lrs(name=name)[8:])
    assert resumed.history["train_loss"].is_monotonic_decreasing
    assert_best_weights(resumed)
    optimizer_state = storage.read(path, "checkpoint").content["optimizer_states"][0]["state"]
    assert {state["step"].item() for state in optimizer_state.values()} == {16}
    assert_same_run(fit_model(name, checkpoint=path), resumed)


@contextmanager
def limit_file_size(byte_count):
    """A write past the limit fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_full_disk_error_names_path_and_keeps_previous_file(interrupted_path, interrupted_content, tmp_path):
    forecaster = Forecaster.load(FORMAT_2 / "tgcn.safetensors")
    for write_file in (forecaster.save, lambda path: fit_model(checkpoint=path)):
        with pytest.raises(OSError, match=str(interrupted_path)) as raised, limit_file_size(3000):
            write_file(interrupted_path)
        assert raised.value.errno == errno.EFBIG
        assert list(tmp_path.iterdir()) == [interrupted_path]
        assert interrupted_path.read_bytes() == interrupted_content


@pytest.mark.slow
def test_save_removes_partial_file_of_killed_process(tmp_path):
    path = tmp_path / "model"
    shutil.copyfile(FORMAT_2 / "stid.safetensors", path)
    code = (
        "import sys, resource, signal; from pyg_st_ext import Forecaster; model = Forecaster.load(sys.argv[1])\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_DFL); resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)); model.save(sys.argv[2])"
    )
    assert run_python(code, FORMAT_2 / "tgcn.safetensors", path).returncode == -signal.SIGXFSZ
    assert [file.stat().st_size for file in tmp_path.glob(".*.partial")] == [3000]
    assert Forecaster.load(path).name == "stid"
    Forecaster.load(FORMAT_2 / "tgcn.safetensors").save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert Forecaster.load(path).name == "tgcn"
