"""`fit(cuda_graph=, compile=)`, with the CPU recorder."""

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, LambdaCallback, StochasticWeightAveraging
from torch.optim.lr_scheduler import OneCycleLR

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.data.resident import upload_windows
from pyg_st_ext.data.samples import concatenate_datasets
from pyg_st_ext.models import model_class
from pyg_st_ext.ops import use_recompute
from pyg_st_ext.ops.compilation import compilation_setting
from pyg_st_ext.training import CudaGraphWarning, ForecastPipeline
from tests.training.capturing import NODES, SPARSE_VARIANTS, TRAINABLE_MODELS, fit_forecaster, make_series, split_series
from tests.training.fx_recorder import FxRecorder, emulate_capture

pytestmark = pytest.mark.filterwarnings("error::pyg_st_ext.training.capture.step.CudaGraphWarning")

CPU = torch.device("cpu")


def assert_same_training(forecaster, expected):
    torch.testing.assert_close(
        forecaster.to_module().state_dict(), expected.to_module().state_dict(), rtol=0, atol=1e-9
    )
    np.testing.assert_allclose(forecaster.history, expected.history, rtol=1e-9)


def compare_with_eager_fit(name="stid", create_callbacks=list, recorder=FxRecorder, cuda_graph="auto", **options):
    """Return the module of the captured run. In float64, Adam does not amplify the rounding errors."""
    options |= {"precision": "64-true"}
    with emulate_capture(recorder):
        captured, observer = fit_forecaster(name, callbacks=create_callbacks(), cuda_graph=cuda_graph, **options)
        eager, eager_observer = fit_forecaster(name, callbacks=create_callbacks(), cuda_graph=False, **options)
        score = captured.evaluate(options.get("data", split_series())[1]).loc["all", "mae"]
    assert_same_training(captured, eager)
    assert observer.lrs == eager_observer.lrs
    assert score == pytest.approx(captured.history["val_mae"].min(), rel=1e-9)
    return observer.module


@pytest.mark.parametrize("name", [*TRAINABLE_MODELS, *SPARSE_VARIANTS])
def test_replayed_training_gives_eager_weights(name):
    module = compare_with_eager_fit(name)
    assert module.train_step.optimizer is not None
    # Of 8 steps, 2 warm up. A model with batch norm takes its smaller last batches eagerly.
    assert module.train_step.replay_count == (6 if module.trainer.train_dataloader.pad else 4)
    assert module.val_step.replay_count == 4


def test_schedules_advance_between_replays():
    ratios = []
    callback = LambdaCallback(
        on_train_batch_end=lambda _, module, *args: ratios.append(module.pipeline.model.get_teacher_forcing_ratio())
    )
    with emulate_capture():
        _, observer = fit_forecaster("dcrnn", callbacks=[callback])
    assert observer.module.train_step.replay_count == 6
    assert ratios[2] > 0.5 > ratios[-1]
    assert all(np.diff(observer.lrs) < 0)


def test_bfloat16_replays_read_updated_weights():
    with emulate_capture():
        captured, observer = fit_forecaster("stid", precision="bf16-mixed", lr=0.03)
        eager, _ = fit_forecaster("stid", precision="bf16-mixed", lr=0.03, cuda_graph=False)
    assert observer.module.train_step.replay_count == 6
    np.testing.assert_allclose(captured.history, eager.history, rtol=2e-3)


def test_series_that_does_not_fit_is_copied_by_batch(monkeypatch):
    monkeypatch.setattr("pyg_st_ext.training.loading.upload_windows", lambda *_: None)
    assert compare_with_eager_fit().train_step.replay_count == 6


@pytest.mark.parametrize(
    ("options", "is_update_captured"),
    [
        ({"optimizer": lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.3)}, True),
        ({"optimizer": torch.optim.RMSprop, "gradient_clip_val": 0.1}, False),
        ({"optimizer": lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2)}, False),
        ({"lr_scheduler": lambda optimizer, steps: OneCycleLR(optimizer, 0.01, steps)}, False),
        ({"gradient_clip_val": 1e-3, "gradient_clip_algorithm": "value"}, True),
        ({"num_sanity_val_steps": 3, "val_check_interval": 2, "reload_dataloaders_every_n_epochs": 1}, True),
    ],
)
def test_options_give_eager_weights(options, is_update_captured):
    step = compare_with_eager_fit(**options).train_step
    assert step.replay_count >= 6
    assert (step.optimizer is not None) == is_update_captured


def change_in_second_epoch(change):
    return [LambdaCallback(on_train_epoch_start=lambda trainer, module: trainer.current_epoch == 1 and change(trainer))]


def freeze_model(trainer):
    trainer.model.pipeline.model.requires_grad_(False)


def scale_inputs(trainer, module, batch, batch_idx):
    batch.x *= 1 + batch_idx


CALLBACKS = {
    "learning rate": (lambda: change_in_second_epoch(lambda t: t.optimizers[0].param_groups[0].update(lr=0.02)), 6),
    "weight decay": (
        lambda: change_in_second_epoch(lambda t: t.optimizers[0].param_groups[0].update(weight_decay=1)),
        4,
    ),
    "freezing": (lambda: change_in_second_epoch(freeze_model), 4),
    "eval mode": (lambda: change_in_second_epoch(lambda t: t.model.pipeline.eval()), 4),
    "clipping": (lambda: change_in_second_epoch(lambda t: setattr(t, "gradient_clip_val", 0.01)), 2),
    "accumulation": (lambda: change_in_second_epoch(lambda t: setattr(t, "accumulate_grad_batches", 2)), 2),
    "augmentation": (lambda: [LambdaCallback(on_train_batch_start=scale_inputs)], 6),
    "moving average": (lambda: [EMAWeightAveraging(decay=0.5)], 6),
}


@pytest.mark.parametrize("case", CALLBACKS)
def test_callbacks_take_effect(case):
    create_callbacks, replay_count = CALLBACKS[case]
    assert compare_with_eager_fit("gconvgru", create_callbacks).train_step.replay_count == replay_count


def test_stochastic_weight_averaging_updates_batch_statistics():
    module = compare_with_eager_fit("dgcn", lambda: [StochasticWeightAveraging(0.01, 1, device=None)])
    assert module.train_step.replay_count == 4


def test_failed_capture_warns_once_and_gives_eager_weights():
    class FailingRecorder(FxRecorder):
        def record(self, function):
            function()
            raise RuntimeError("capture failed")

    with pytest.warns(CudaGraphWarning, match="capture failed") as caught:
        compare_with_eager_fit("dcrnn", recorder=FailingRecorder)
    assert [warning.category for warning in caught].count(CudaGraphWarning) == 1


@pytest.mark.parametrize("modes", [("auto", "auto"), ("auto", False), (False, "auto")])
def test_interrupted_run_resumes_in_either_mode(modes, tmp_path):
    def interrupt(trainer, *_):
        if trainer.global_step == 6:
            raise KeyboardInterrupt

    options = {"precision": "64-true", "checkpoint": tmp_path / "run"}
    with emulate_capture():
        expected, _ = fit_forecaster("stid", precision="64-true", cuda_graph=False)
        with pytest.raises(KeyboardInterrupt):
            fit_forecaster(
                "stid", callbacks=[LambdaCallback(on_train_batch_end=interrupt)], cuda_graph=modes[0], **options
            )
        resumed, observer = fit_forecaster("stid", cuda_graph=modes[1], **options)
    assert len(observer.lrs) == 4
    assert_same_training(resumed, expected)
    resumed.save(tmp_path / "model")
    assert Forecaster.load(tmp_path / "model").history.equals(resumed.history)


class AnnealedModel(model_class("stid", {})):
    scale = 1.0

    def set_progress(self, step, fraction):
        self.scale = 1.0 if step < 4 else 0.5

    def forecast(self, x, graph, extras):
        return self.scale * super().forecast(x, graph, extras)


@pytest.mark.parametrize("options", [{"name": AnnealedModel}, {"name": "stid", "loss": lambda a, b: (a - b).abs()}])
def test_user_code_is_captured_only_on_request(options):
    with emulate_capture():
        assert fit_forecaster(**options)[1].module.train_step is None
    assert compare_with_eager_fit(cuda_graph=True, **options).train_step.replay_count >= 4


def test_run_that_recomputes_is_eager_by_default():
    with emulate_capture(), use_recompute(True):
        module = fit_forecaster("stid")[1].module
    assert module.train_step is module.val_step is module.trainer.train_dataloader.windows is None


def make_dynamic_data():
    series = make_series()
    graphs = [series.graph.edge_index.roll(step % 2, 0) for step in range(len(series))]
    return split_series(GraphSeries(series.values, graphs))


OBSTACLES = {
    "accumulate_grad_batches": lambda: {"accumulate_grad_batches": 2},
    "detect_anomaly": lambda: {"detect_anomaly": True},
    "on_after_backward": lambda: {"callbacks": [LambdaCallback(on_after_backward=lambda *_: None)]},
    "num_partitions": lambda: {"num_partitions": 2},
    "dynamic": lambda: {"data": make_dynamic_data()},
    "AGCRN": lambda: {"name": "agcrn", "model_options": {"nearest": 3}},
}


@pytest.mark.parametrize("cause", OBSTACLES)
def test_obstacle_is_silent_by_default_and_an_error_on_request(cause):
    options = {"name": "gconvgru", "max_epochs": 1} | OBSTACLES[cause]()
    with emulate_capture():
        assert fit_forecaster(**options)[1].module.train_step is None
        with pytest.raises(ValueError, match=f"cuda_graph=True is not applicable.*{cause}"):
            fit_forecaster(cuda_graph=True, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuda_graph": True, "accelerator": "cpu"}, "the device is cpu"),
        ({"cuda_graph": True, "accelerator": "cpu", "devices": 2, "strategy": "ddp_spawn"}, "DDPStrategy"),
        ({"cuda_graph": "yes"}, "Expected cuda_graph"),
        ({"compile": None}, "Expected compile"),
    ],
)
def test_fit_rejects_invalid_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit_forecaster("stid", **options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_epochs": 2499}, False),
        ({"max_epochs": 2500}, True),
        ({"max_epochs": 2500, "max_steps": 9999}, False),
        ({"max_epochs": 2500, "max_time": 599}, False),
        ({"max_epochs": 2500, "max_time": 600}, True),
        ({"max_epochs": 2500, "compile": False}, False),
        ({"max_epochs": 2500, "num_partitions": 2}, False),
        ({"max_epochs": 1, "compile": True}, True),
    ],
)
def test_only_training_steps_of_long_runs_are_compiled(options, expected, monkeypatch):
    settings = set()
    forecast_scaled = ForecastPipeline.forecast_scaled

    def record_setting(pipeline, *args):
        settings.add((pipeline.training, compilation_setting.get()))
        with compilation_setting.override(False):
            return forecast_scaled(pipeline, *args)

    monkeypatch.setattr(ForecastPipeline, "forecast_scaled", record_setting)
    stop = LambdaCallback(on_train_epoch_end=lambda trainer, _: setattr(trainer, "should_stop", True))
    with emulate_capture():
        fit_forecaster("gconvgru", callbacks=[stop], **options)
    assert settings == {(True, expected), (False, False)}


@pytest.mark.parametrize("covariate_shape", [None, (2,), (NODES, 2)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_resident_windows_equal_host_windows(covariate_shape, dtype):
    series = make_series()
    covariates = covariate_shape and np.random.default_rng(1).normal(size=(len(series), *covariate_shape))
    series = GraphSeries(series.values.astype(dtype), series.graph, times=series.times, covariates=covariates)
    dataset = concatenate_datasets([part.windows([-8, -2, -1], 2) for part in (series.since(40), series.until(20))])
    windows = upload_windows(dataset, CPU, np.inf)
    order = np.random.default_rng(0).permutation(len(dataset))
    complete, padded = windows.upload_indices([order, order[:3]], [len(order), 2])
    torch.testing.assert_close(windows.gather(complete), dataset.read_tensors(order), rtol=0, atol=0, equal_nan=True)
    assert windows.gather(padded)[1].isnan().flatten(1).all(1).tolist() == [False, False, True]
    assert upload_windows(dataset, CPU, 100) is None
