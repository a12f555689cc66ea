"""`initialize`, `to_module`, and the public components in a user's own loop or Lightning `Trainer`."""

import math

import lightning
import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pyg_st_ext import Forecaster, GraphSeries, build_model
from pyg_st_ext.data import Batch, fit_scalers
from pyg_st_ext.training import ForecastMetrics, ForecastModule, WarmupCosineLR, masked_mae, masked_mse
from tests.helpers import NODES, make_dynamic_graph, make_ring
from tests.training.linear_model import (
    FULL_BATCH_SGD,
    HORIZON,
    SGD_LR,
    WINDOW,
    LinearModel,
    compute_absolute_error,
    compute_linear_forecast,
    compute_squared_error,
    compute_windows,
    initialize_forecaster,
    make_initial_weight,
    make_linear_forecaster,
    make_series,
    make_values,
    run_gradient_descent,
    standardize,
)

pytestmark = pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")


def make_trainer(directory, **options):
    defaults = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(default_root_dir=directory, max_epochs=2, **defaults | options)


def test_initialized_module_maps_original_units_and_is_differentiable():
    values = make_values()
    forecaster = make_linear_forecaster().initialize(make_series(values))
    x = compute_windows(values)[0].requires_grad_()
    forecast = forecaster.to_module()(x)
    expected = compute_linear_forecast(make_initial_weight(), x - values.mean()) + values.mean()
    torch.testing.assert_close(forecast, expected, rtol=1e-6, atol=0)
    gradients = [torch.autograd.grad(each.sum(), x)[0] for each in (forecast, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=0)
    assert forecaster.history.empty


@pytest.mark.parametrize("name", ["dcrnn", "tgcn", "stid"])
def test_module_with_context_covariates_and_nan_equals_predict(name):
    values = make_values()
    values[[3, -1], 2] = np.nan
    data = make_series(values, covariates=make_values(channel_count=2, seed=1))
    forecaster = initialize_forecaster(name, data, hidden_channels=4)
    sample = data.windows(WINDOW, 0)[-1]
    forecast = forecaster.to_module()(sample["x"][None].float(), calendar=sample["calendar"][None])
    assert forecast.dtype == torch.float32
    np.testing.assert_allclose(forecast[0].detach(), forecaster.predict(data).values, rtol=1e-5)


def test_manual_loop_over_module_updates_forecaster_and_its_file(tmp_path):
    train, val, _ = make_series().split()
    forecaster = initialize_forecaster("dcrnn", train, hidden_channels=4)
    initial_mae = forecaster.evaluate(val).mae["all"]
    module = forecaster.to_module().train()
    optimizer = torch.optim.Adam(module.parameters(), 0.01)
    for batch in DataLoader(train.windows(WINDOW, HORIZON), 16, shuffle=True):
        optimizer.zero_grad()
        masked_mae(module(batch["x"], calendar=batch["calendar"], y=batch["y"]), batch["y"]).backward()
        optimizer.step()
    expected = forecaster.evaluate(val)
    assert module.training
    assert expected.mae["all"] != initial_mae
    metrics = ForecastMetrics(HORIZON)
    for batch in DataLoader(val.windows(WINDOW, HORIZON), 2):
        metrics.update(module.eval()(batch["x"], calendar=batch["calendar"]), batch["y"])
    pd.testing.assert_frame_equal(metrics.to_frame(), expected)
    forecaster.save(tmp_path / "model")
    pd.testing.assert_frame_equal(Forecaster.load(tmp_path / "model").evaluate(val), expected, check_exact=True)


def test_manual_loop_with_scalers_and_scheduler_matches_gradient_descent():
    windows = make_series().windows(WINDOW, HORIZON)
    input_scaler, target_scaler = fit_scalers(windows)
    model = build_model(LinearModel, make_series(), WINDOW, HORIZON)
    optimizer = torch.optim.SGD(model.parameters(), SGD_LR)
    scheduler = WarmupCosineLR(optimizer, 4)
    for _ in range(4):
        (batch,) = DataLoader(windows, len(windows))
        optimizer.zero_grad()
        masked_mse(model(input_scaler.transform(batch["x"])), target_scaler.transform(batch["y"])).backward()
        optimizer.step()
        scheduler.step()
    learning_rates = [SGD_LR * (1 + math.cos(math.pi * (step + 0.5) / 4)) / 2 for step in range(4)]
    expected, _ = run_gradient_descent(
        *compute_windows(standardize(make_values())), compute_squared_error, learning_rates
    )
    torch.testing.assert_close(model.weight.detach(), expected)


def test_warmup_cosine_lr_rises_linearly_and_stays_zero_after_total_steps():
    optimizer = torch.optim.SGD([torch.zeros(1)], 3.0)
    scheduler = WarmupCosineLR(optimizer, 100)
    learning_rates = []
    for _ in range(102):
        learning_rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert learning_rates[:3] == pytest.approx([0.5, 1.5, 2.5])
    assert learning_rates[49] + learning_rates[50] == pytest.approx(3)
    assert learning_rates[100:] == [0, 0]


def test_fit_scalers_rejects_series_instead_of_windows():
    with pytest.raises(TypeError, match=r"series\.windows\(.*got GraphSeries"):
        fit_scalers(make_series())


def test_forecast_metrics_accumulate_over_batches_and_reset():
    metrics = ForecastMetrics(1)
    for forecast, target in [([1, 5, 3], [2, np.nan, 0]), ([7, 7, 7], [np.nan] * 3), ([8, 0, 0], [4, np.nan, np.nan])]:
        metrics.update(*(torch.tensor(each, dtype=torch.float32).view(1, 1, 3, 1) for each in (forecast, target)))
    assert metrics.to_frame().loc["all"].tolist() == pytest.approx([8 / 3, (26 / 3) ** 0.5, 75])
    metrics.reset()
    assert metrics(torch.ones(1, 1, 3, 1), torch.zeros(1, 1, 3, 1)) == 1
    with pytest.raises(ValueError, match=r"\[batch, 1, nodes, 1\], got \[1, 2, 3, 1\]"):
        metrics.update(torch.ones(1, 2, 3, 1), torch.ones(1, 2, 3, 1))


def test_forecast_metrics_call_on_batch_without_targets_returns_nan_and_keeps_sums():
    metrics = ForecastMetrics(1)
    forecast = torch.ones(1, 1, 3, 1)
    metrics(forecast, 3 * forecast)
    assert metrics(forecast, forecast * torch.nan).isnan()
    assert metrics.compute() == 2


@pytest.mark.parametrize("batch_type", ["dictionary", "pair", "Batch"])
def test_forecast_module_in_own_trainer_matches_gradient_descent(batch_type, tmp_path):
    data = make_series()
    forecaster = make_linear_forecaster().initialize(data)
    dataset = TensorDataset(*compute_windows(data.values)) if batch_type == "pair" else data.windows(WINDOW, HORIZON)
    collate_fn = Batch.collate if batch_type == "Batch" else None
    train_loader, val_loader = (DataLoader(dataset, size, collate_fn=collate_fn) for size in (100, 9))
    options = {name: FULL_BATCH_SGD[name] for name in ("optimizer", "lr_scheduler")}
    module = ForecastModule(forecaster.to_module(), **options)
    trainer = make_trainer(tmp_path)
    trainer.fit(module, train_loader, val_loader)
    windows = compute_windows(standardize(data.values))
    weight, losses = run_gradient_descent(*windows, compute_absolute_error, [SGD_LR] * 2)
    torch.testing.assert_close(forecaster.model.weight.detach(), weight)
    assert [row["train_loss"] for row in module.history] == pytest.approx(losses)
    expected_mae = (compute_linear_forecast(weight.double(), windows[0]) - windows[1]).abs().mean() * data.values.std()
    assert module.history[-1]["val_mae"] == pytest.approx(expected_mae.item())
    assert trainer.validate(module, val_loader, verbose=False) == [{"val_mae": pytest.approx(expected_mae.item())}]


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_forecast_module_validation_score_equals_evaluate_after_checkpoint_load(is_dynamic, tmp_path):
    graph = make_dynamic_graph(60)[:2] if is_dynamic else (make_ring(NODES),)
    train, val = GraphSeries(make_values(), *graph, times=make_series().times).split(0.9, 0.1)
    collate_fn = Batch.collate if is_dynamic else None
    loaders = [DataLoader(part.windows(WINDOW, HORIZON), 32, collate_fn=collate_fn) for part in (train, val)]
    module = ForecastModule(initialize_forecaster("gcrn", train, hidden_channels=4).to_module())
    trainer = make_trainer(tmp_path)
    trainer.fit(module, *loaders)
    restored = initialize_forecaster("gcrn", train, hidden_channels=4)
    ForecastModule.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, pipeline=restored.to_module())
    assert restored.evaluate(val).mae["all"] == pytest.approx(module.history[-1]["val_mae"])
