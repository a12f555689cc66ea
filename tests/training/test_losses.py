"""The masked losses, `loss=` and auxiliary losses."""

import numpy as np
import pytest
import torch
from torch import nn

from pyg_st_ext import Forecaster
from pyg_st_ext.training import masked_huber, masked_loss, masked_mae, masked_mse
from tests.training.linear_model import (
    FULL_BATCH_SGD,
    SGD_LR,
    LinearModel,
    compute_absolute_error,
    compute_squared_error,
    compute_windows,
    make_linear_forecaster,
    make_series,
    make_values,
    run_gradient_descent,
    standardize,
)

VALUES = make_values()
# The last steps are targets only, so the reference needs no imputation of inputs.
VALUES[-2:, :5] = np.nan
WINDOWS = compute_windows(standardize(VALUES))


def compute_huber_loss(forecast, target):
    error = (forecast - target).abs()
    return torch.where(error <= 1, error**2 / 2, error - 0.5)


def compute_pinball_loss(forecast, target):
    return torch.maximum(0.9 * (target - forecast), 0.1 * (forecast - target))


def assert_trained_with(forecaster, loss, **options):
    weight, losses = run_gradient_descent(*WINDOWS, loss, [SGD_LR] * 2, **options)
    torch.testing.assert_close(forecaster.model.weight.detach(), weight)
    assert forecaster.history["train_loss"].tolist() == pytest.approx(losses, rel=1e-5)


def fit_two_steps(forecaster, **options):
    return forecaster.fit(make_series(VALUES), max_epochs=2, **FULL_BATCH_SGD | options)


@pytest.mark.parametrize(
    ("loss", "expected", "expected_gradient"),
    [
        (masked_mae, (0.5 + 3) / 2, [-0.5, 0, 0.5]),
        (masked_mse, (0.25 + 9) / 2, [-0.5, 0, 3]),
        (masked_huber, (0.125 + 2.5) / 2, [-0.25, 0, 0.5]),
        (lambda *tensors: masked_huber(*tensors, delta=2), (0.125 + 4) / 2, [-0.25, 0, 1]),
    ],
)
def test_masked_losses_skip_nan_targets_but_not_zeros(loss, expected, expected_gradient):
    forecast = torch.tensor([1.0, 7, 3], requires_grad=True)
    actual = loss(forecast, torch.tensor([1.5, torch.nan, 0]))
    assert actual.item() == expected
    assert torch.autograd.grad(actual, forecast)[0].tolist() == expected_gradient


def test_masked_loss_has_finite_gradient_if_callable_is_singular_at_missing_targets():
    forecast = torch.tensor([1.0, 7], requires_grad=True)
    actual = masked_loss(forecast, torch.tensor([4, torch.nan]), lambda a, b: (a - b).abs() / b.abs())
    assert actual.item() == 0.75
    assert torch.autograd.grad(actual, forecast)[0].tolist() == [-0.25, 0]


@pytest.mark.parametrize("loss", ["mae", "mse", "huber", compute_pinball_loss])
def test_masked_loss_is_zero_without_targets_and_nan_for_nan_forecast(loss):
    target = torch.full((2,), torch.nan)
    assert masked_loss(torch.ones(2), target, loss) == 0
    assert masked_loss(torch.tensor([1, torch.nan]), target, loss).isnan()


def test_masked_loss_rejects_shapes_that_would_broadcast():
    with pytest.raises(ValueError, match=r"shape \[4\], got \[4, 1\]"):
        masked_mae(torch.ones(4, 1), torch.ones(4))


@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        ("mae", compute_absolute_error),
        ("mse", compute_squared_error),
        ("huber", compute_huber_loss),
        (compute_pinball_loss, compute_pinball_loss),
        (nn.MSELoss(reduction="none"), compute_squared_error),
    ],
)
def test_fit_with_constructor_loss_matches_gradient_descent(loss, reference):
    assert_trained_with(fit_two_steps(make_linear_forecaster(loss=loss)), reference)


def test_fit_loss_overrides_constructor_loss_for_one_run():
    forecaster = make_linear_forecaster(loss="huber")
    assert_trained_with(fit_two_steps(forecaster, loss="mse"), compute_squared_error)
    assert_trained_with(fit_two_steps(forecaster), compute_huber_loss)


def test_load_restores_name_of_loss_that_trained_the_model(tmp_path):
    fit_two_steps(make_linear_forecaster(loss="huber"), loss="mse").save(tmp_path / "model")
    loaded = Forecaster.load(tmp_path / "model")
    assert "loss='mse'" in repr(loaded)
    assert_trained_with(fit_two_steps(loaded), compute_squared_error)


def test_load_after_callable_loss_predicts_and_requires_loss_to_fit(tmp_path):
    forecaster = fit_two_steps(make_linear_forecaster(loss=compute_pinball_loss))
    forecaster.save(tmp_path / "model")
    loaded = Forecaster.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(make_series()).values, forecaster.predict(make_series()).values)
    with pytest.raises(ValueError, match="trained with a callable loss"):
        fit_two_steps(loaded)
    assert_trained_with(fit_two_steps(loaded, loss=compute_pinball_loss), compute_pinball_loss)


def test_fit_adds_auxiliary_loss_to_objective_and_history():
    class RegularizedModel(LinearModel):
        def compute_auxiliary_loss(self, forecast, target):
            assert forecast.shape == target.shape
            assert target.isnan().sum() == 15
            return 0.3 * self.weight.square().sum()

    forecaster = fit_two_steps(make_linear_forecaster(RegularizedModel))
    assert_trained_with(forecaster, compute_absolute_error, penalty=lambda weight: 0.3 * weight.square().sum())


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        ("l1", ValueError, r"one of \['mae', 'mse', 'huber'\].*got 'l1'"),
        (nn.MSELoss, ValueError, "got <class"),
        (nn.MSELoss(), ValueError, "reduction='none'"),
        (masked_mae, ValueError, "a value per element"),
        (lambda forecast, target: (forecast - 100).log(), FloatingPointError, "NaN or infinite"),
    ],
)
def test_fit_rejects_invalid_loss(loss, error, message):
    with pytest.raises(error, match=message):
        fit_two_steps(make_linear_forecaster(), loss=loss)
