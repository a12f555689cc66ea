"""A deterministic model and a series, with reference computations that do not use the package."""

import numpy as np
import pandas as pd
import torch
from torch import nn

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.models import ForecastModel
from tests.helpers import NODES, make_edge_case_graph

WINDOW = 3
HORIZON = 2
NODE_IDS = list("abcdefgh")
PERMUTATION = np.array([3, 1, 0, 2, 7, 6, 5, 4])
FIT_OPTIONS = {"enable_progress_bar": False, "seed": 0, "accelerator": "cpu"}
SGD_LR = 0.1
# Each epoch is one step of gradient descent.
FULL_BATCH_SGD = FIT_OPTIONS | {
    "batch_size": 1000,
    "optimizer": lambda parameters: torch.optim.SGD(parameters, SGD_LR),
    "lr_scheduler": lambda optimizer, total_steps: None,
}


class LinearModel(ForecastModel):
    """Maps each node's window to the horizon with one `[horizon, window]` matrix."""

    uses_graph = False
    inductive = True

    def __init__(self, in_channels, out_channels, window, horizon, graph=None, *, gain=1.0):
        super().__init__(in_channels, out_channels, window, horizon, graph)
        self.gain = gain
        self.weight = nn.Parameter(make_initial_weight(horizon, window).float())

    def forecast(self, x, graph, extras):
        return self.gain * torch.einsum("ht,btnf->bhnf", self.weight, x[..., : self.out_channels])


def make_initial_weight(horizon=HORIZON, window=WINDOW):
    return torch.linspace(-0.2, 0.5, horizon * window, dtype=torch.float64).view(horizon, window)


def make_linear_forecaster(model=LinearModel, **options):
    return Forecaster(model, WINDOW, HORIZON, context=False, **options)


def make_values(step_count=60, channel_count=1, seed=0):
    return 50 + 10 * np.random.default_rng(seed).normal(size=(step_count, NODES, channel_count))


def make_series(values=None, graph=None, **options):
    values = make_values() if values is None else values
    defaults = {"times": pd.date_range("2024-01-01", periods=len(values), freq="6h"), "node_ids": NODE_IDS}
    return GraphSeries(values, *(graph or make_edge_case_graph()), **defaults | options)


def initialize_forecaster(name, data, **options):
    """An untrained forecaster with seeded weights, for tests of inference."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return Forecaster(name, WINDOW, HORIZON, **options).initialize(data)


def compute_windows(*sequences):
    """Return the inputs and the targets of all windows that lie within one of the arrays."""
    length = WINDOW + HORIZON
    windows = [values[first : first + length] for values in sequences for first in range(len(values) - length + 1)]
    return torch.tensor(np.stack(windows)).split([WINDOW, HORIZON], dim=1)


def compute_linear_forecast(weight, x):
    return torch.einsum("ht,btnf->bhnf", weight, x)


def run_gradient_descent(x, y, loss, learning_rates, weight=None, penalty=lambda weight: 0):
    """Return the final weight, and the mean loss over the valid targets before each step."""
    weight = make_initial_weight() if weight is None else weight
    is_valid = ~y.isnan()
    losses = []
    for lr in learning_rates:
        weight = weight.detach().double().requires_grad_()
        objective = loss(compute_linear_forecast(weight, x)[is_valid], y[is_valid]).mean() + penalty(weight)
        losses.append(objective.item())
        weight = weight - lr * torch.autograd.grad(objective, weight)[0]
    return weight.detach().float(), losses


def standardize(values, reference=None):
    reference = values if reference is None else reference
    return (values - np.nanmean(reference)) / np.nanstd(reference)


def compute_absolute_error(forecast, target):
    return (forecast - target).abs()


def compute_squared_error(forecast, target):
    return (forecast - target) ** 2
