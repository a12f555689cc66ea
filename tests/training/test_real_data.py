import json

import numpy as np
import pytest
import torch
from torch_geometric_temporal.dataset import ChickenpoxDatasetLoader, MontevideoBusDatasetLoader

from benchmarks.accuracy_tasks import metr_la_20
from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel, list_models
from pyg_st_ext.data import los_loop


def load_pygt_signal(loader, path):
    """Run PyG-T's loader on a local copy of the file that it downloads."""

    class OfflineLoader(loader):
        def _read_web_data(self):
            self._dataset = json.loads(path.read_text())

    return OfflineLoader().get_dataset(lags=4)


def test_last_value_scores_on_los_loop_match_numpy(real_data):
    real_data("los_loop")
    data = los_loop()
    train, _, test = data.split(0.7, 0.1)
    errors = np.stack([data.values[1612 + step : 2014 + step] - data.values[1611:2013] for step in range(3)])
    for part in (test, test.to_signal(12, 3)):
        scores = Forecaster("last", 12, 3).fit(train).evaluate(part).loc["all"]
        assert [scores.mae, scores.rmse] == pytest.approx([np.abs(errors).mean(), np.sqrt(np.square(errors).mean())])


@pytest.mark.parametrize("name", [name for name in list_models() if name != "average"])
def test_snapshot_model_has_finite_gradients_on_graph_with_sources_and_sinks(real_data, name):
    signal = load_pygt_signal(MontevideoBusDatasetLoader, real_data("pygt") / "montevideo_bus.json")
    model = SnapshotModel(name, signal)
    snapshot = signal[0]
    out = model(snapshot.x.requires_grad_(), snapshot.edge_index, snapshot.edge_attr)
    (out - snapshot.y).square().mean().backward()
    assert out.shape == snapshot.y.shape
    assert all(torch.isfinite(tensor.grad).all() for tensor in (snapshot.x, *model.parameters()))


def test_fit_on_chickenpox_signal_outperforms_zero_forecast(real_data):
    signal = load_pygt_signal(ChickenpoxDatasetLoader, real_data("pygt") / "chickenpox.json")
    assert GraphSeries.from_signal(signal).values.shape == (521, 20, 1)
    train = signal[:400]
    test = signal[400:]
    forecaster = Forecaster("dcrnn", hidden_channels=8).fit(train, max_epochs=3, seed=0, enable_progress_bar=False)
    assert forecaster.evaluate(test).loc["all", "mae"] < np.abs(test.targets).mean()


def test_missing_metr_la_speeds_are_excluded_from_loss_and_scores(real_data):
    raw = np.load(real_data("metr_la_20") / "speed.npz")["data"][:2000, :, 0]
    data = metr_la_20()[:2000]
    forecaster = Forecaster("gcrn", 4, 1, hidden_channels=8).fit(data, max_epochs=2, seed=0, enable_progress_bar=False)
    missing_step = int(np.flatnonzero((raw[100:] == 0).any(axis=1))[0]) + 100
    steps = range(missing_step - 10, missing_step + 3)
    forecasts = np.stack([forecaster.predict(data[:step]).values[0, :, 0] for step in steps])
    targets = raw[steps]
    score = forecaster.evaluate(data[steps.start - 4 : steps.stop]).mae["all"]
    assert score == pytest.approx(np.abs(forecasts - targets)[targets != 0].mean(), rel=1e-5)
    # A model trained on the zeros would forecast values near 0.
    assert forecasts[targets == 0].min() > 20
