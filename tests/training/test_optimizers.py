"""`optimizer=`, `lr_scheduler=` and `warm_start` in `Forecaster.fit`."""

import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from lightning import Callback
from torch.optim import SGD, AdamW, lr_scheduler

from pyg_st_ext import Forecaster, GraphSeries
from tests.helpers import NODES, make_edge_case_graph, make_ring
from tests.training.linear_model import (
    FIT_OPTIONS,
    FULL_BATCH_SGD,
    NODE_IDS,
    PERMUTATION,
    SGD_LR,
    compute_absolute_error,
    compute_linear_forecast,
    compute_windows,
    initialize_forecaster,
    make_initial_weight,
    make_linear_forecaster,
    make_series,
    make_values,
    run_gradient_descent,
    standardize,
)

WINDOWS = compute_windows(standardize(make_values()))


class LearningRateRecorder(Callback):
    def __init__(self):
        self.learning_rates = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.learning_rates.append(optimizer.param_groups[0]["lr"])


def record_learning_rates(val=None, **options):
    """There are 56 samples, and so 4 steps per epoch."""
    recorder = LearningRateRecorder()
    make_linear_forecaster().fit(make_series(), val, callbacks=[recorder], **FIT_OPTIONS | {"max_epochs": 2} | options)
    return recorder.learning_rates


def test_fit_with_adamw_matches_manual_loop():
    weight = make_initial_weight().requires_grad_()
    optimizer = AdamW([weight], 0.05, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        (compute_linear_forecast(weight, WINDOWS[0]) - WINDOWS[1]).abs().mean().backward()
        optimizer.step()
    options = FULL_BATCH_SGD | {"optimizer": lambda parameters: AdamW(parameters, 0.05, weight_decay=0.5)}
    forecaster = make_linear_forecaster().fit(make_series(), max_epochs=3, **options)
    torch.testing.assert_close(forecaster.model.weight, weight.float())


@pytest.mark.parametrize(("lr", "peak"), [(None, SGD_LR), (0.5, 0.5)])
def test_default_schedule_peaks_at_optimizer_lr_unless_lr_is_set(lr, peak):
    expected = [peak * (1 + math.cos(math.pi * (step + 0.5) / 8)) / 2 for step in range(8)]
    assert record_learning_rates(optimizer=FULL_BATCH_SGD["optimizer"], lr=lr) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "step_count"), [({}, 8), ({"max_steps": 5}, 5), ({"accumulate_grad_batches": 3}, 4)]
)
def test_lr_scheduler_gets_total_steps_and_runs_after_each_step(options, step_count):
    def create_scheduler(optimizer, total_steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total_steps)

    actual = record_learning_rates(optimizer=SGD, lr=0.2, lr_scheduler=create_scheduler, **options)
    assert actual == pytest.approx([0.2 * (1 - step / step_count) for step in range(step_count)])


def test_lr_scheduler_dictionary_with_epoch_interval_runs_after_each_epoch():
    def create_scheduler(optimizer, total_steps):
        return {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "interval": "epoch"}

    assert record_learning_rates(lr=0.2, lr_scheduler=create_scheduler) == [0.2] * 4 + [0.1] * 4


def test_plateau_scheduler_reduces_lr_after_validation_without_improvement():
    def create_scheduler(optimizer, total_steps):
        return lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.99)

    actual = record_learning_rates(make_series(), lr=0.02, lr_scheduler=create_scheduler, max_epochs=3)
    assert actual == [0.02] * 8 + [0.01] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adamw"}, r"optimizer to be a callable \(parameters\), got str"),
        ({"optimizer": SGD([torch.zeros(1)])}, "optimizer to be a callable.*got SGD"),
        ({"optimizer": list}, "return a torch Optimizer, got list"),
        ({"lr_scheduler": "cosine"}, r"callable \(optimizer, total_steps\), got str"),
        ({"lr_scheduler": lr_scheduler.StepLR(SGD([torch.zeros(1)]), 1)}, "lr_scheduler to be a callable"),
        ({"lr_scheduler": lambda optimizer, _: lr_scheduler.ReduceLROnPlateau(optimizer)}, "needs validation data"),
        ({"warm_start": "model.safetensors"}, "warm_start to be one of True, False; got 'model.safetensors'"),
    ],
)
def test_fit_rejects_invalid_optimization_option(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_linear_forecaster().fit(make_series(), **FIT_OPTIONS | options)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_warm_start_continues_from_weights_with_original_scalers(is_loaded, tmp_path):
    forecaster = make_linear_forecaster().fit(make_series(), max_epochs=2, **FULL_BATCH_SGD)
    if is_loaded:
        forecaster.save(tmp_path / "model")
        forecaster = Forecaster.load(tmp_path / "model")
    shifted = make_values(seed=1) + 20
    forecaster.fit(make_series(shifted), max_epochs=1, warm_start=True, **FULL_BATCH_SGD)
    weight, _ = run_gradient_descent(*WINDOWS, compute_absolute_error, [SGD_LR] * 2)
    windows = compute_windows(standardize(shifted, make_values()))
    weight, losses = run_gradient_descent(*windows, compute_absolute_error, [SGD_LR], weight)
    torch.testing.assert_close(forecaster.model.weight.detach(), weight)
    assert forecaster.history["train_loss"].tolist() == pytest.approx(losses)
    assert forecaster.to_module().target_scaler.mean.item() == pytest.approx(make_values().mean())


def test_warm_start_with_frozen_model_trains_only_context():
    forecaster = initialize_forecaster("gcrn", make_series(), hidden_channels=4)
    forecaster.model.requires_grad_(False)
    before = deepcopy(forecaster.to_module())
    forecaster.fit(make_series(), max_epochs=1, warm_start=True, **FIT_OPTIONS)
    torch.testing.assert_close(forecaster.model.state_dict(), before.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(forecaster.to_module().context.embedding, before.context.embedding)
    forecaster.to_module().requires_grad_(False)
    with pytest.raises(ValueError, match="all have requires_grad=False"):
        forecaster.fit(make_series(), warm_start=True)


@pytest.mark.parametrize("name", ["gcrn", "stgcn"])
def test_warm_start_on_same_nodes_replaces_default_graph(name, tmp_path):
    edge_index, weight = make_edge_case_graph()
    graph = (make_ring(NODES), None) if name == "gcrn" else (edge_index, weight.flip(0) ** 3)
    data = make_series(graph=graph)
    forecaster = initialize_forecaster(name, make_series())
    forecaster.fit(data.select_nodes(np.array(NODE_IDS)[PERMUTATION]), max_epochs=1, warm_start=True, **FIT_OPTIONS)
    forecaster.save(tmp_path / "model")
    expected = forecaster.predict(data).values
    assert not np.allclose(forecaster.predict(make_series()).values, expected)
    for each in (forecaster, Forecaster.load(tmp_path / "model")):
        np.testing.assert_allclose(each.predict(GraphSeries(data.to_frame())).values, expected, rtol=1e-6)


def test_warm_start_on_other_nodes_trains_inductive_model_but_not_its_embeddings():
    forecaster = initialize_forecaster("gcrn", make_series(), hidden_channels=4)
    embedding = forecaster.to_module().context.embedding.detach().clone()
    other = make_series(make_values()[:, :5] + 30, (make_ring(5),), node_ids="vwxyz")
    initial_mae = forecaster.evaluate(other).mae["all"]
    forecaster.fit(other, other, max_epochs=3, lr=0.1, warm_start=True, **FIT_OPTIONS)
    assert forecaster.evaluate(other).mae["all"] == pytest.approx(forecaster.history["val_mae"].min())
    assert forecaster.history["val_mae"].min() < 0.6 * initial_mae
    assert torch.equal(forecaster.to_module().context.embedding, embedding)
    assert forecaster.facts.node_ids == NODE_IDS
    assert forecaster.model.graph.num_nodes == NODES


def test_warm_start_that_fails_in_first_epoch_keeps_previous_model():
    forecaster = make_linear_forecaster().fit(make_series(), max_epochs=2, **FULL_BATCH_SGD)
    expected = forecaster.predict(make_series()).values
    with pytest.raises(FloatingPointError):
        forecaster.fit(make_series(), warm_start=True, loss=lambda a, b: a * torch.nan, **FULL_BATCH_SGD)
    np.testing.assert_array_equal(forecaster.predict(make_series()).values, expected)
    assert len(forecaster.history) == 2


def test_warm_start_rejects_missing_model_and_incompatible_data():
    with pytest.raises(RuntimeError, match="no model yet"):
        make_linear_forecaster().fit(make_series(), warm_start=True)
    forecaster = initialize_forecaster("stgcn", make_series())
    with pytest.raises(ValueError, match="got another graph"):
        forecaster.fit(make_series(graph=(make_ring(NODES),)), warm_start=True)
    with pytest.raises(ValueError, match=r"Expected 1 channels.*got 2"):
        forecaster.fit(make_series(make_values(channel_count=2)), warm_start=True)


def test_fit_rejects_optimizer_over_parameters_from_before_warm_start():
    forecaster = make_linear_forecaster().initialize(make_series())
    with pytest.raises(ValueError, match="holds none of them"):
        forecaster.fit(
            make_series(), warm_start=True, optimizer=lambda _: SGD(forecaster.model.parameters()), **FIT_OPTIONS
        )


def test_fit_rejects_lr_scheduler_that_returns_no_scheduler():
    with pytest.raises(TypeError, match="lr_scheduler to return a scheduler"):
        make_linear_forecaster().fit(make_series(), lr_scheduler=lambda optimizer, total_steps: 0.1, **FIT_OPTIONS)
