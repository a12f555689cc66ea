"""The options and callbacks that `Forecaster.fit` passes to Lightning."""

import inspect
import math
import multiprocessing
import random
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch import callbacks, plugins
from lightning.pytorch.loggers import CSVLogger, Logger

from pyg_st_ext import Forecaster, GraphSeries

# 55 training samples in batches of 16.
STEPS_PER_EPOCH = 4
EPOCH_COUNT = 4
MODEL_OPTIONS = {"agcrn": {"nearest": 3}, "pdformer": {"hidden_channels": 8}}
# dgcn has batch normalization; agcrn and pdformer have integer buffers.
AVERAGED_MODELS = "tgcn", "dgcn", "agcrn", "pdformer"


def make_series(values=None, **options):
    """The checkpoints in `format_2` are from runs on the default series."""
    values = (np.arange(100)[:, None] * 7 + np.arange(8) * 3) % 11 + 50.0 if values is None else values
    edge_index = [[0, 1, 2, 3, 4, 5, 6, 2], [1, 2, 3, 4, 5, 6, 0, 5]]
    defaults = {"times": pd.date_range("2024-01-01", periods=100, freq="6h"), "node_ids": "abcdefgh"}
    return GraphSeries(values, edge_index, **{"edge_weight": np.arange(1, 9) / 4} | defaults | options)


TRAIN, VAL, _ = make_series().split(0.6, 0.2)


def fit_model(name="tgcn", train=TRAIN, val=VAL, **options):
    forecaster = Forecaster(name, 4, 2, **{"hidden_channels": 4} | MODEL_OPTIONS.get(name, {}))
    defaults = {"max_epochs": EPOCH_COUNT, "seed": 0, "enable_progress_bar": False, "accelerator": "cpu"}
    return forecaster.fit(train, val, **defaults | options)


def create_ema():
    return callbacks.EMAWeightAveraging(decay=0.75)


def create_swa():
    return callbacks.StochasticWeightAveraging(0.02, swa_epoch_start=2, annealing_epochs=2)


def copy_parameters(module):
    return torch.nn.utils.parameters_to_vector(module.parameters()).detach().clone()


def compute_mae(forecaster, data=VAL):
    return forecaster.evaluate(data).loc["all", "mae"]


def assert_best_weights(forecaster, tolerance=1e-6):
    mae = compute_mae(forecaster)
    assert mae == pytest.approx(forecaster.history["val_mae"].min(), rel=tolerance)
    backtest = forecaster.backtest(VAL)
    assert (backtest["forecast"] - backtest["actual"]).abs().mean() == pytest.approx(mae, rel=1e-6)


def assert_same_run(actual, expected):
    pd.testing.assert_frame_equal(actual.history, expected.history, check_exact=True)
    torch.testing.assert_close(actual.to_module().state_dict(), expected.to_module().state_dict(), rtol=0, atol=0)


class StepRecorder(Callback):
    def __init__(self):
        self.lrs = []
        self.batches = []
        self.step_parameters = []
        self.epoch_start_parameters = []
        self.val_scores = []
        self.val_steps = []

    def on_train_epoch_start(self, trainer, module):
        self.epoch_start_parameters.append(copy_parameters(module))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.lrs.append(optimizer.param_groups[0]["lr"])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.batches.append(batch.x)
        self.step_parameters.append(copy_parameters(module))

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.val_scores.append(float(trainer.callback_metrics["val_mae"]))
            self.val_steps.append(trainer.global_step)


class MemoryLogger(Logger):
    name = "memory"
    version = 0

    def __init__(self):
        super().__init__()
        self.hyperparameters = {}
        self.metrics = {}

    def log_hyperparams(self, params):
        self.hyperparameters |= params

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.metrics.setdefault(name, {})[step] = value


def create_frozen_optimizer(parameters):
    """Every validation gives the same score, so only the first is an improvement."""
    return torch.optim.SGD(parameters, lr=0)


@pytest.fixture(autouse=True)
def isolate_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # AGCRN's `candidates` must change within these short runs.
    monkeypatch.setattr("pyg_st_ext.models.agcrn.REFRESH_PASSES", 3)


@pytest.fixture(scope="module")
def default_run():
    return fit_model()


@pytest.mark.parametrize("name", AVERAGED_MODELS)
@pytest.mark.parametrize("create_callback", [create_ema, create_swa])
def test_weight_averaging_returns_best_validated_weights(name, create_callback):
    assert_best_weights(fit_model(name, max_epochs=3, limit_train_batches=2, callbacks=[create_callback()]))


@pytest.mark.parametrize("name", AVERAGED_MODELS)
def test_ema_without_validation_returns_moving_average(name):
    recorder = StepRecorder()
    forecaster = fit_model(name, val=None, max_epochs=1, callbacks=[recorder, create_ema()])
    expected, *remaining = recorder.step_parameters
    for parameters in remaining:
        expected = 0.75 * expected + 0.25 * parameters
    torch.testing.assert_close(copy_parameters(forecaster.to_module()), expected)
    assert not torch.allclose(expected, remaining[-1])
    assert forecaster.to_module().target_scaler.mean.item() == pytest.approx(55, abs=0.2)
    assert compute_mae(forecaster) < 10


@pytest.mark.parametrize("name", AVERAGED_MODELS)
def test_swa_without_validation_returns_mean_of_epochs(name):
    recorder = StepRecorder()
    forecaster = fit_model(name, val=None, max_epochs=3, limit_train_batches=1, callbacks=[recorder, create_swa()])
    expected = torch.stack(recorder.epoch_start_parameters[1:3]).mean(dim=0)
    torch.testing.assert_close(copy_parameters(forecaster.to_module()), expected)
    # Lightning adds an epoch that recomputes the batch statistics.
    assert len(forecaster.history) == (4 if name == "dgcn" else 3)
    assert compute_mae(forecaster) < 10


def test_ema_changes_validation_scores_but_not_training(default_run):
    history = fit_model(callbacks=[create_ema()]).history
    assert history["train_loss"].equals(default_run.history["train_loss"])
    assert (history["val_mae"] != default_run.history["val_mae"]).all()


def test_swa_anneals_to_its_learning_rate():
    recorder = StepRecorder()
    fit_model(callbacks=[recorder, create_swa()])
    assert recorder.lrs[-STEPS_PER_EPOCH:] == pytest.approx([0.02] * STEPS_PER_EPOCH)


def test_default_schedule_is_cosine_after_warmup():
    recorder = StepRecorder()
    fit_model(max_epochs=10, lr=0.01, callbacks=[recorder])
    progress = (np.arange(40) + 0.5) / 40
    assert recorder.lrs == pytest.approx(0.01 * np.minimum(progress / 0.03, (1 + np.cos(np.pi * progress)) / 2))


@pytest.mark.parametrize("hook", ["on_fit_start", "on_train_start", "on_train_epoch_start", "on_train_batch_start"])
@pytest.mark.parametrize("lr", [0.0, 0.01])
def test_callback_sets_learning_rate(hook, lr):
    def set_lr(trainer, *_):
        trainer.optimizers[0].param_groups[0]["lr"] = lr

    recorder = StepRecorder()
    forecaster = fit_model(max_epochs=2, lr=0.01, callbacks=[callbacks.LambdaCallback(**{hook: set_lr}), recorder])
    assert recorder.lrs == [lr] * 8
    assert_best_weights(forecaster)


def test_callback_scales_learning_rate_before_first_step():
    def halve_lr(trainer, module):
        trainer.optimizers[0].param_groups[0]["lr"] /= 2

    recorder = StepRecorder()
    fit_model(max_epochs=1, lr=0.01, callbacks=[callbacks.LambdaCallback(on_train_start=halve_lr), recorder])
    assert recorder.lrs == pytest.approx([0.005] * 4, rel=0.01)


@pytest.mark.parametrize(
    ("options", "val_steps", "validated_epochs", "step_count"),
    [
        ({"check_val_every_n_epoch": 2}, [8, 16], [2, 4], 16),
        # The final weights are validated too, outside Lightning's loop.
        ({"check_val_every_n_epoch": 3}, [12], [3, 4], 16),
        ({"check_val_every_n_epoch": 15}, [], [4], 16),
        ({"val_check_interval": 3}, [3, 7, 11, 15], [1, 2, 3, 4], 16),
        ({"val_check_interval": 0.5, "lr": 0.5}, list(range(2, 17, 2)), [1, 2, 3, 4], 16),
        ({"val_check_interval": 7, "check_val_every_n_epoch": None}, [7, 14], [2, 4], 16),
        ({"val_check_interval": timedelta(hours=1)}, [], [4], 16),
        ({"accumulate_grad_batches": 3}, [2, 4, 6, 8], [1, 2, 3, 4], 8),
        ({"max_steps": 6}, [4, 6], [1, 2], 6),
        ({"limit_train_batches": 0.5}, [2, 4, 6, 8], [1, 2, 3, 4], 8),
        ({"fast_dev_run": 2}, [2], [1], 2),
    ],
    ids=str,
)
def test_history_holds_only_scores_of_validated_epochs(options, val_steps, validated_epochs, step_count):
    recorder = StepRecorder()
    forecaster = fit_model(callbacks=[recorder], **options)
    assert recorder.val_steps == val_steps
    assert len(recorder.lrs) == step_count
    assert forecaster.history["val_mae"].dropna().index.tolist() == validated_epochs
    assert forecaster.history["val_mae"].min() <= min(recorder.val_scores, default=math.inf) * (1 + 1e-6)
    assert_best_weights(forecaster)


@pytest.mark.parametrize(
    ("options", "step_count"),
    [
        ({}, 12),
        ({"check_val_every_n_epoch": 5, "limit_train_batches": 1}, 15),
        ({"val_check_interval": 1}, 3),
        ({"num_sanity_val_steps": 2}, 12),
        ({"min_epochs": 5}, 20),
        ({"min_steps": 14}, 14),
        ({"patience": None, "max_epochs": 13, "limit_train_batches": 1}, 13),
    ],
    ids=str,
)
def test_early_stopping_counts_validations(options, step_count):
    recorder = StepRecorder()
    defaults = {"max_epochs": 60, "patience": 2, "optimizer": create_frozen_optimizer}
    assert_best_weights(fit_model(callbacks=[recorder], **defaults | options))
    assert len(recorder.lrs) == step_count


def test_gradient_accumulation_equals_larger_batch():
    options = {"precision": "64-true", "train": TRAIN[:53], "max_epochs": 2}
    accumulated = fit_model(batch_size=8, accumulate_grad_batches=2, **options)
    expected = fit_model(batch_size=16, **options)
    torch.testing.assert_close(accumulated.to_module().state_dict(), expected.to_module().state_dict())


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("64-true", torch.float64), ("bf16-mixed", torch.float32), ("bf16-true", torch.bfloat16)],
)
def test_precision_returns_best_validated_weights(precision, dtype):
    forecaster = fit_model(max_epochs=2, precision=precision, callbacks=[create_ema()])
    assert {parameter.dtype for parameter in forecaster.to_module().parameters()} == {dtype}
    assert torch.get_default_dtype() == torch.float32
    assert_best_weights(forecaster)


NEUTRAL_OPTIONS = [
    {"num_sanity_val_steps": -1, "reload_dataloaders_every_n_epochs": 1, "inference_mode": False},
    {"enable_model_summary": True, "enable_progress_bar": True, "profiler": "simple"},
    {"logger": True, "log_every_n_steps": 3, "enable_autolog_hparams": False, "default_root_dir": "output"},
    {"accelerator": "cpu", "strategy": "single_device", "devices": 1, "num_nodes": 1, "plugins": plugins.Precision()},
    {"enable_checkpointing": True, "limit_val_batches": 1.0, "deterministic": False, "benchmark": False},
    {"batch_size": np.int64(16), "max_epochs": np.int32(4), "patience": np.int64(9), "seed": np.int64(0)},
    {"max_steps": np.int64(16), "val_check_interval": np.int64(4), "gradient_clip_val": np.float32(5)},
    pytest.param({"num_workers": 2}, marks=pytest.mark.slow),
]
REJECTED_OPTIONS = [
    ("barebones", True),
    ("limit_predict_batches", 1),
    ("limit_test_batches", 1),
    ("limit_train_batches", 0),
    ("max_steps", 0),
    ("max_epochs", -1),
    ("max_time", "00:00:01:00"),
    ("model_registry", "name"),
    ("use_distributed_sampler", False),
    ("sync_batchnorm", True),
    ("precision", "16-true"),
    ("strategy", "fsdp"),
    ("plugins", plugins.TorchCheckpointIO()),
    ("plugins", plugins.TorchSyncBatchNorm()),
]


@pytest.mark.parametrize("options", NEUTRAL_OPTIONS, ids=lambda options: next(iter(options)))
def test_neutral_options_do_not_change_result(options, default_run):
    assert_same_run(fit_model(**options), default_run)


@pytest.mark.parametrize(("name", "value"), REJECTED_OPTIONS)
def test_fit_rejects_unsupported_option_by_name(name, value):
    with pytest.raises(ValueError, match=name):
        fit_model(**{name: value})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"callbacks": callbacks.BatchSizeFinder()}, "BatchSizeFinder"),
        ({"callbacks": callbacks.LearningRateFinder()}, "LearningRateFinder"),
        ({"callbacks": callbacks.OnExceptionCheckpoint(".")}, "OnExceptionCheckpoint"),
        ({"callbacks": callbacks.ModelCheckpoint(), "enable_checkpointing": False}, "enable_checkpointing"),
        ({"fast_dev_run": True, "checkpoint": "checkpoint"}, "fast_dev_run"),
        ({"val_check_interval": timedelta(hours=1), "devices": 2, "strategy": "ddp_spawn"}, "val_check_interval"),
    ],
)
def test_fit_rejects_unsupported_callback_or_combination(options, message):
    with pytest.raises(ValueError, match=message):
        fit_model(**options)


def test_every_trainer_option_has_a_test():
    """A new version of Lightning may add an option that `fit` must support or reject."""
    names = {name for options in NEUTRAL_OPTIONS if isinstance(options, dict) for name in options}
    names |= dict(REJECTED_OPTIONS).keys()
    names |= {"accumulate_grad_batches", "callbacks", "check_val_every_n_epoch", "fast_dev_run", "min_epochs"}
    names |= {"gradient_clip_algorithm", "detect_anomaly", "min_steps", "overfit_batches", "precision"}
    assert inspect.signature(Trainer).parameters.keys() - names == set()


@pytest.mark.parametrize(("algorithm", "order"), [("norm", 2), ("value", math.inf)])
def test_gradient_clipping_bounds_update(algorithm, order):
    recorder = StepRecorder()
    options = {"optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1), "lr_scheduler": lambda *_: None}
    fit_model(max_steps=1, gradient_clip_val=1e-3, gradient_clip_algorithm=algorithm, callbacks=[recorder], **options)
    update = recorder.step_parameters[0] - recorder.epoch_start_parameters[0]
    assert update.norm(order).item() == pytest.approx(1e-3, rel=1e-3)


def test_detect_anomaly_accepts_missing_values():
    values = make_series().values.copy()
    values[::3, 0] = np.nan
    options = {"train": make_series(values), "val": None, "max_steps": 1}
    assert_same_run(fit_model(detect_anomaly=True, **options), fit_model(**options))


def test_zero_limit_val_batches_disables_validation():
    assert_same_run(fit_model(max_epochs=2, limit_val_batches=0), fit_model(max_epochs=2, val=None))


@pytest.mark.parametrize("overfit_batches", [2, 0.5])
def test_overfit_batches_repeats_same_batches(overfit_batches):
    recorder = StepRecorder()
    assert_best_weights(fit_model(max_epochs=3, overfit_batches=overfit_batches, callbacks=[recorder]))
    torch.testing.assert_close(recorder.batches, recorder.batches[:2] * 3, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "has_ema"), [("tgcn", False), ("dgcn", True), ("agcrn", True)])
def test_model_checkpoint_files_open_as_forecasters(name, has_ema, tmp_path):
    callback = callbacks.ModelCheckpoint(tmp_path, "{epoch}", monitor="val_mae", save_top_k=-1)
    forecaster = fit_model(name, max_epochs=3, lr=0.1, callbacks=[callback, *([create_ema()] if has_ema else [])])
    for epoch, score in enumerate(forecaster.history["val_mae"]):
        loaded = Forecaster.load(tmp_path / f"epoch={epoch}.ckpt")
        assert compute_mae(loaded) == pytest.approx(score, rel=1e-6)
        pd.testing.assert_frame_equal(loaded.history, forecaster.history[: epoch + 1])
    assert compute_mae(Forecaster.load(callback.best_model_path)) == compute_mae(forecaster)


@pytest.mark.parametrize("options", [{}, {"save_weights_only": True}, {"every_n_train_steps": 2}], ids=str)
def test_model_checkpoint_keeps_only_latest_file(options, tmp_path):
    forecaster = fit_model(max_epochs=2, callbacks=[callbacks.ModelCheckpoint(**options)])
    (path,) = tmp_path.rglob("*.ckpt")
    assert path.name == "epoch=1-step=8.ckpt"
    assert compute_mae(Forecaster.load(path)) == pytest.approx(forecaster.history["val_mae"][2], rel=1e-6)


def test_logger_gets_hyperparameters_and_metrics():
    logger = MemoryLogger()
    forecaster = fit_model(batch_size=np.int64(11), logger=logger, callbacks=[callbacks.LearningRateMonitor()])
    expected = {"model": "tgcn", "window": 4, "horizon": 2, "hidden_channels": 4, "batch_size": 11, "loss": "mae"}
    assert logger.hyperparameters.items() >= (expected | {"lr": forecaster.model.learning_rate, "seed": 0}).items()
    assert list(logger.metrics["train_loss_step"]) == list(logger.metrics["lr-Adam"]) == list(range(20))
    step_losses = np.reshape(list(logger.metrics["train_loss_step"].values()), (4, 5))
    np.testing.assert_allclose(step_losses.mean(axis=1), forecaster.history["train_loss"], rtol=1e-6)
    for name in ("train_loss", "val_mae"):
        assert logger.metrics[name] == pytest.approx(dict(zip([4, 9, 14, 19], forecaster.history[name], strict=True)))


def test_csv_logger_records_final_validation(tmp_path):
    forecaster = fit_model(check_val_every_n_epoch=3, logger=CSVLogger(tmp_path, "", ""))
    scores = pd.read_csv(tmp_path / "metrics.csv")["val_mae"].dropna()
    np.testing.assert_allclose(scores, forecaster.history["val_mae"].dropna(), rtol=1e-6)
    assert "hidden_channels: 4" in (tmp_path / "hparams.yaml").read_text()


def test_seed_leaves_generators_of_caller_unchanged(monkeypatch):
    calls = []
    for name in ("manual_seed", "manual_seed_all", "seed", "seed_all"):
        for module in (torch.cuda, torch.cuda.random):
            monkeypatch.setattr(module, name, lambda *args, name=name: calls.append(name))
    # Before CUDA is initialized, seed calls are queued through this function.
    monkeypatch.setattr(torch.cuda.random, "_lazy_call", lambda *args, **kwargs: calls.append("queued"))

    def get_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    expected = get_states()
    fit_model("dcrnn", max_epochs=1, seed=7)
    assert calls == []
    assert get_states() == expected
    torch.manual_seed(7)
    assert calls, "The patches must detect a call that seeds CUDA."


@pytest.mark.parametrize("limit", [1.0, 1])
def test_no_worker_process_outlives_fit(limit):
    data = GraphSeries(np.random.default_rng(0).normal(size=(40, 3)))
    children = set(multiprocessing.active_children())
    options = {"limit_train_batches": limit, "limit_val_batches": limit, "enable_progress_bar": False}
    Forecaster("stid", 4, 2).fit(data, data, max_epochs=2, num_workers=1, **options)
    assert set(multiprocessing.active_children()) <= children
