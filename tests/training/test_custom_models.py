"""A subclass of `ForecastModel` as `name`."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from pyg_st_ext import Forecaster, SnapshotModel, build_model, list_models
from pyg_st_ext.models import DCRNN
from tests.pages import ROOT
from tests.training.linear_model import (
    FIT_OPTIONS,
    HORIZON,
    WINDOW,
    LinearModel,
    compute_linear_forecast,
    compute_windows,
    make_initial_weight,
    make_linear_forecaster,
    make_series,
    make_values,
)

LOAD_SCRIPT = """
import sys, numpy
from pyg_st_ext import Forecaster
try:
    Forecaster.load(sys.argv[1])
except ValueError as error:
    print(error)
print("tests.training.linear_model" in sys.modules)
from tests.training.linear_model import make_series
numpy.save(sys.argv[2], Forecaster.load(sys.argv[1]).predict(make_series()).values)
"""


class SingleStepModel(LinearModel):
    def forecast(self, x, graph, extras):
        return super().forecast(x, graph, extras)[:, :1]


def test_build_model_and_snapshot_model_construct_class_with_options():
    x, _ = compute_windows(make_values())
    expected = 2 * compute_linear_forecast(make_initial_weight(), x).float()
    torch.testing.assert_close(build_model(LinearModel, make_series(), WINDOW, HORIZON, gain=2)(x), expected)
    signal = make_series().to_signal(WINDOW, HORIZON)
    torch.testing.assert_close(SnapshotModel(LinearModel, signal, gain=2)(signal[5].x), expected[5, :, :, 0].T)
    assert "LinearModel" not in list_models()


def test_builtin_class_resolves_to_its_registered_name(tmp_path):
    Forecaster(DCRNN, WINDOW, HORIZON, hidden_channels=4).initialize(make_series()).save(tmp_path / "model")
    assert repr(Forecaster.load(tmp_path / "model")) == "Forecaster('dcrnn', window=3, horizon=2, hidden_channels=4)"


def test_load_in_new_process_requires_class_import_and_gives_same_forecast(tmp_path):
    forecaster = Forecaster(LinearModel, WINDOW, HORIZON, gain=2).fit(make_series(), max_epochs=1, **FIT_OPTIONS)
    forecaster.save(tmp_path / "model")
    command = [sys.executable, "-c", LOAD_SCRIPT, tmp_path / "model", tmp_path / "forecast.npy"]
    message, is_imported = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert "LinearModel from tests.training.linear_model. Import or define it" in message
    assert is_imported == "False"
    np.testing.assert_array_equal(np.load(tmp_path / "forecast.npy"), forecaster.predict(make_series()).values)


def test_load_finds_latest_definition_of_class_from_renamed_module(tmp_path):
    original = type("ScriptModel", (LinearModel,), {"__module__": "__main__"})
    make_linear_forecaster(original).initialize(make_series()).save(tmp_path / "model")
    original.__module__ = "script"
    redefined = type("ScriptModel", (LinearModel,), {"__module__": "script"})
    assert type(Forecaster.load(tmp_path / "model").model) is redefined


@pytest.mark.parametrize("method", ["evaluate", "backtest", "predict", "fit"])
def test_forecaster_rejects_model_that_returns_one_step(method):
    forecaster = make_linear_forecaster(SingleStepModel).initialize(make_series())
    with pytest.raises(ValueError, match=r"SingleStepModel.forecast to return.*, 2, 8, 1\], got \[\d+, 1, 8, 1\]"):
        getattr(forecaster, method)(make_series())


def test_build_model_rejects_missing_required_option():
    class RequiredOptionModel(LinearModel):
        def __init__(self, *arguments, gain):
            super().__init__(*arguments, gain=gain)

    assert build_model(RequiredOptionModel, make_series(), gain=3).gain == 3
    with pytest.raises(ValueError, match="RequiredOptionModel requires the option 'gain'"):
        build_model(RequiredOptionModel, make_series())


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (torch.nn.Linear, {}, "subclass of ForecastModel, got <class"),
        (LinearModel(1, 1, WINDOW, HORIZON), {}, "subclass of ForecastModel, got an instance of LinearModel"),
        (LinearModel, {"gian": 2}, "LinearModel has no option 'gian'. Did you mean 'gain'"),
    ],
)
def test_forecaster_rejects_invalid_class_or_option(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Forecaster(name, **options)


def test_wrong_shape_from_overridden_forward_is_not_broadcast_by_shortcut():
    class OneStepForward(LinearModel):
        needs_shortcut = True

        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)[:, :1]

    with pytest.raises(ValueError, match=r"= \[16, 2, 8, 1\], got \[16, 1, 8, 1\]"):
        Forecaster(OneStepForward, 3, 2).fit(make_series(), **FIT_OPTIONS)
