import copy
import time

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback

from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel, build_model
from pyg_st_ext.data.scaler import fit_scalers
from pyg_st_ext.training import masked_mae
from tests.helpers import NODES, make_edge_case_graph, make_ring, make_signal

FIT_OPTIONS = {"enable_progress_bar": False, "seed": 0}
TIMES = pd.date_range("2024-01-01", periods=100, freq="6h")


def make_sine_series(values=None, **options):
    if values is None:
        values = 50 + 10 * np.sin(np.arange(100)[:, None] + np.arange(NODES))
    return GraphSeries(values, *make_edge_case_graph(), **{"times": TIMES, "node_ids": "abcdefgh", **options})


def make_small_forecaster(name="dcrnn", **options):
    return Forecaster(name, 4, 2, hidden_channels=4, **options)


class EpochStartHook(Callback):
    def __init__(self, epoch, action):
        self.epoch = epoch
        self.action = action

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == self.epoch:
            self.action(next(module.parameters()).data)


def test_evaluate_skips_only_missing_targets():
    data = GraphSeries(np.array([[1, 10], [2, 0], [4, np.nan], [8, 5]]))
    scores = Forecaster("last", 1, 2).fit(data).evaluate(data)
    assert list(scores.index) == [1, 2, "all"]
    assert scores.loc[1].tolist() == pytest.approx([13 / 3, 35**0.5, 50])
    assert scores.loc[2].tolist() == pytest.approx([14 / 3, (70 / 3) ** 0.5, 250 / 3])
    assert scores.loc["all"].tolist() == pytest.approx([4.5, (175 / 6) ** 0.5, 70])


def test_evaluate_by_channel_is_independent_of_batch_size():
    values = np.random.default_rng(0).normal(size=(100, NODES, 2)) * [1, 100]
    values[values > 90] = np.nan
    forecaster = Forecaster("last", 4, 2).fit(make_sine_series(values))
    scores = forecaster.evaluate(make_sine_series(values), by_channel=True, batch_size=7)
    pd.testing.assert_frame_equal(
        scores, forecaster.evaluate(make_sine_series(values), by_channel=True, batch_size=1000)
    )
    assert scores.loc[(0, 1), "mae"] == pytest.approx(np.abs(np.diff(values[3:-1, :, 0], axis=0)).mean())


def test_last_value_skips_nan_and_falls_back_to_training_mean():
    forecaster = Forecaster("last", 2, 1).fit(GraphSeries(np.array([[1.0, 2], [3, 4], [5, 9]])))
    forecast = forecaster.predict(GraphSeries(np.array([[7, np.nan], [np.nan, np.nan]])))
    assert forecast.values.ravel().tolist() == pytest.approx([7, 4])


def test_masked_mae_propagates_nan_forecast_and_has_zero_gradient_without_targets():
    forecast = torch.tensor([1.0, 5], requires_grad=True)
    target = torch.tensor([3, torch.nan])
    assert masked_mae(forecast, target) == 2
    assert masked_mae(forecast * torch.tensor([1, torch.nan]), target).isnan()
    assert not torch.autograd.grad(masked_mae(forecast, target * torch.nan), forecast)[0].any()


def test_predict_continues_series_in_original_units():
    data = make_sine_series()
    forecaster = make_small_forecaster().fit(data[:90], max_epochs=1, **FIT_OPTIONS)
    forecast = forecaster.predict(data[:98]).to_frame()
    errors = (forecast - data[98:].to_frame()).abs().mean(axis=1)
    assert forecast.index.equals(TIMES[98:])
    assert errors.tolist() == pytest.approx(forecaster.evaluate(data[94:])["mae"].iloc[:2].tolist())


def test_fit_stops_early_and_restores_best_epoch(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    train, val, _ = make_sine_series().split()
    corrupt_weights = EpochStartHook(2, lambda weight: weight.fill_(-50))
    forecaster = make_small_forecaster().fit(train, val, max_epochs=50, patience=2, callbacks=[corrupt_weights], seed=0)
    history = forecaster.history["val_mae"]
    assert len(history) < 50
    assert len(history) == history.idxmin() + 2
    assert forecaster.evaluate(val).loc["all", "mae"] == pytest.approx(history.min())
    assert "val_mae" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_fit_raises_on_nan_weights_and_restores_best_epoch():
    train, val, _ = make_sine_series().split()
    forecaster = make_small_forecaster()
    with pytest.raises(FloatingPointError, match="lower lr"):
        forecaster.fit(train, val, callbacks=[EpochStartHook(2, lambda weight: weight.fill_(torch.nan))], **FIT_OPTIONS)
    assert forecaster.evaluate(val).loc["all", "mae"] == pytest.approx(forecaster.history["val_mae"].min())


def test_fit_keeps_trained_weights_if_max_time_expires_in_first_epoch():
    train, val, _ = make_sine_series().split()
    delay = EpochStartHook(0, lambda _: time.sleep(0.1))
    forecaster = make_small_forecaster().fit(
        train, val, max_epochs=10**6, max_time=0.05, callbacks=[delay], **FIT_OPTIONS
    )
    assert forecaster.history["val_mae"].tolist() == [pytest.approx(forecaster.evaluate(val).loc["all", "mae"])]


def test_seeded_fit_ignores_test_split_and_preserves_global_rng():
    changed = make_sine_series().values.copy()
    changed[80:] *= 100
    state = torch.get_rng_state()
    first, second = (
        make_small_forecaster().fit(*data.split()[:2], max_epochs=2, **FIT_OPTIONS)
        for data in (make_sine_series(), make_sine_series(changed))
    )
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(first.model.state_dict(), second.model.state_dict(), rtol=0, atol=0)
    np.testing.assert_array_equal(first.predict(make_sine_series()).values, second.predict(make_sine_series()).values)


def test_fit_reads_signal_by_index_without_modifying_it():
    signal = make_signal((2, 5), (3,))
    signal.targets = [1000 + 50 * target for target in signal.targets]
    original = copy.deepcopy(signal)
    iterator = iter(signal)
    next(iterator)
    forecaster = make_small_forecaster().fit(signal, signal, max_epochs=1, **FIT_OPTIONS)
    assert (forecaster.window, forecaster.horizon, signal.t) == (5, 3, 1)
    np.testing.assert_array_equal(signal.features, original.features)
    np.testing.assert_array_equal(signal.targets, original.targets)
    errors = torch.stack([forecaster.predict(snapshot) - snapshot.y for snapshot in original]).abs()
    assert forecaster.evaluate(signal).loc["all", "mae"] == pytest.approx(errors.mean().item(), rel=1e-5)
    assert errors.mean() < 50


def test_periodic_input_offsets_agree_between_series_and_signal():
    data = make_sine_series()
    options = {"daily": 2, "weekly": 1}
    forecaster = make_small_forecaster("astgcn", **options).fit(data, max_epochs=1, **FIT_OPTIONS)
    offsets = forecaster.model.input_offsets
    assert offsets == [-28, -27, -8, -7, -4, -3, -4, -3, -2, -1]
    signal = data.to_signal(horizon=2, input_offsets=offsets)
    assert SnapshotModel("astgcn", signal, **options).model.input_offsets == offsets
    np.testing.assert_allclose(forecaster.predict(signal[0]).T, forecaster.predict(data[:28]).values[..., 0], rtol=1e-5)
    with pytest.raises(ValueError, match="needs 28 steps of history"):
        forecaster.predict(data[:27])


def test_predict_on_series_uses_input_offsets_of_training_signal():
    signal = make_sine_series().to_signal(horizon=2, input_offsets=[-9, -2, -1])
    forecaster = make_small_forecaster().fit(signal, max_epochs=1, max_time=np.int64(60), **FIT_OPTIONS)
    np.testing.assert_allclose(
        forecaster.predict(signal[0]).T, forecaster.predict(make_sine_series()[:9]).values[..., 0], 1e-5
    )
    assert forecaster.fit(make_sine_series(), max_epochs=1, **FIT_OPTIONS).window == 4


def test_predict_accepts_equivalent_frequency_with_other_name():
    days = pd.bdate_range("2024-01-01", periods=100)
    week = GraphSeries(np.ones((5, NODES)), times=days[:5].to_numpy())
    assert Forecaster("last", 4, 2).fit(make_sine_series(times=days)).predict(week).times.equals(days[5:7])


def test_stsgcn_loss_stays_bounded_with_large_edge_weights():
    edge_index, weight = make_edge_case_graph()
    forecaster = make_small_forecaster("stsgcn", weighted=True)
    forecaster.fit(GraphSeries(make_sine_series().values, edge_index, 1e6 * weight), max_epochs=2, **FIT_OPTIONS)
    assert forecaster.history["train_loss"].max() < 2


@pytest.mark.parametrize("name", ["dcrnn", "astgcn", "stsgcn"])
def test_mixed_precision_history_is_close_to_float32(name):
    train, val, _ = make_sine_series().split()
    full, mixed = (
        make_small_forecaster(name).fit(train, val, max_epochs=1, precision=p, **FIT_OPTIONS)
        for p in ("32-true", "bf16-mixed")
    )
    assert mixed.history.to_numpy() == pytest.approx(full.history.to_numpy(), rel=0.05)


def test_fit_with_invalid_option_keeps_previous_model():
    forecaster = make_small_forecaster().fit(make_sine_series(), max_epochs=1, **FIT_OPTIONS)
    model = forecaster.model
    with pytest.raises(TypeError, match="max_epoch"):
        forecaster.fit(make_sine_series(), max_epoch=3)
    assert forecaster.model is model


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda _: Forecaster("dcrn"), "Did you mean 'dcrnn'"),
        (lambda _: Forecaster("dcrnn", k=2, layers=1), "no option 'k'"),
        (lambda _: make_small_forecaster().predict(make_sine_series()), "call fit first"),
        (lambda _: make_small_forecaster().fit(np.ones((9, 3))), "got ndarray"),
        (lambda _: make_small_forecaster().fit(GraphSeries(np.ones((9, 3)))), "needs a graph"),
        (lambda _: build_model("dcrnn", GraphSeries(np.ones((9, 3))))(torch.ones(1, 12, 3, 1)), "needs a graph"),
        (lambda _: make_small_forecaster().fit(make_sine_series(), lr=-1), "lr to be a finite number above 0, got -1"),
        (
            lambda _: make_small_forecaster().fit(make_sine_series(), max_time="00:00:00:05"),
            "max_time to be a finite number",
        ),
        (lambda _: make_small_forecaster().fit(make_sine_series(), epochs=3), "Did you mean 'm.._epochs'"),
        (
            lambda _: make_small_forecaster("astgcn", daily=1).fit(make_sine_series().to_signal(6, 2)),
            r"steps \[-4, -3, -4, -3, -2, -1\], got",
        ),
        (lambda _: SnapshotModel("dcrnn", make_sine_series()), "Call its to_signal"),
        (lambda _: SnapshotModel("dcrnn", make_signal())(make_signal()[0]), "x as a torch tensor, got Data"),
        (
            lambda fitted_forecaster: fitted_forecaster.model(
                torch.ones(1, 4, NODES, fitted_forecaster.model.in_channels), n_id=torch.arange(NODES)
            ),
            "subgraph's own edge",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.evaluate(
                make_sine_series().to_signal(horizon=2, input_offsets=[-9, -3, -2, -1])
            ),
            r"got \[-9",
        ),
        (
            lambda _: make_small_forecaster().fit(make_sine_series(np.full((100, NODES), np.nan))),
            "channel 0 is all missing",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.evaluate(make_sine_series(np.full((100, NODES), np.nan))),
            "all of them are missing",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.predict(make_sine_series(node_ids="bacdefgh")),
            "got another graph",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.predict(make_sine_series(covariates=np.ones((100, 2)))),
            "0 covariates.*got 1 and 2",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.predict(
                make_sine_series(times=pd.date_range("2024", periods=100))
            ),
            "steps of 6h.*got D",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.predict(GraphSeries(np.ones((9, 3)))),
            "8 nodes of the training data, got 3",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.evaluate(GraphSeries(np.ones((9, NODES)), make_ring(NODES))),
            "another graph",
        ),
        (
            lambda fitted_forecaster: fitted_forecaster.evaluate(make_signal((5,), (2,))),
            "4 steps of 1 channels in.*got 5 steps",
        ),
    ],
)
def test_invalid_call_raises_error_that_names_cause(fitted_forecaster, invalid_call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        invalid_call(fitted_forecaster)


@pytest.fixture(scope="module")
def fitted_forecaster():
    return make_small_forecaster("astgcn").fit(make_sine_series(), max_epochs=1, **FIT_OPTIONS)


def test_fit_scalers_samples_steps_of_long_series(monkeypatch):
    monkeypatch.setattr("pyg_st_ext.data.windows.MAX_SCALING_NUMEL", 8000)
    monkeypatch.setattr("pyg_st_ext.data.windows.CONTIGUOUS_NUMEL", 40)
    samples = GraphSeries(np.arange(50_000.0).reshape(-1, 2)).windows([-1], 1)
    assert sum(inputs.numel() for inputs, _ in samples.iterate_scaling_blocks()) == 8000
    scaler, *_ = fit_scalers(samples)
    assert [scaler.mean.item(), scaler.deviation.item()] == pytest.approx([25_000, 50_000 / 12**0.5], rel=0.1)


def test_fit_validates_epoch_truncated_by_max_steps():
    train, val, _ = make_sine_series().split()
    forecaster = make_small_forecaster().fit(train, val, max_steps=2, **FIT_OPTIONS)
    assert forecaster.history["val_mae"].tolist() == pytest.approx([forecaster.evaluate(val).loc["all", "mae"]])


def test_fit_errors_name_validation_data_and_misspelled_option():
    with pytest.raises(ValueError, match="validation data: A sample needs 4 steps"):
        make_small_forecaster().fit(make_sine_series(), make_sine_series()[:5])
    with pytest.raises(TypeError, match="Did you mean 'max_epochs'"):
        make_small_forecaster().fit(make_sine_series(), epochs=1)
