"""Small training runs that the CPU and GPU tests of CUDA graphs share."""

import numpy as np
import pandas as pd
import torch
from lightning import Callback

from pyg_st_ext import Forecaster, GraphSeries, list_models
from pyg_st_ext.models import model_class

NODES = 7
BASELINES = {"average", "last"}
# The manual's examples are registered too, but they are a user's classes.
BUILTIN_MODELS = [name for name in list_models() if model_class(name, {}).__module__.startswith("pyg_st_ext.")]
TRAINABLE_MODELS = [name for name in BUILTIN_MODELS if name not in BASELINES]
SPARSE_VARIANTS = {
    "agcrn sparse": {"mode": "sparse"},
    "staeformer sparse": {"mode": "sparse", "num_groups": 3},
    "pdformer sparse": {"max_neighbours": 4},
}
SMALL_OPTIONS = {"hidden_channels": 8, "num_layers": 1, "num_blocks": 1}


class StepObserver(Callback):
    """Keeps the module, and the learning rate after each batch."""

    def __init__(self):
        self.lrs = []

    def on_train_batch_end(self, trainer, module, *_):
        self.module = module
        self.lrs.append(trainer.optimizers[0].param_groups[0]["lr"])


def make_series(step_count=100, **options):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(step_count, NODES))
    values[values > 1.5] = np.nan
    nodes = torch.arange(NODES)
    edge_index = torch.stack([nodes.repeat(2), torch.cat([nodes.roll(1), nodes.roll(3)])])
    times = pd.date_range("2024", periods=step_count, freq="3h")
    return GraphSeries(values, edge_index, torch.linspace(0.5, 1, 2 * NODES), times=times, **options)


def split_series(data=None):
    """The parts have 4 and 3 batches of 16, of which the last is smaller. A shorter series would get no context."""
    data = make_series() if data is None else data
    return data.until(60), data.since(60)


def create_forecaster(name, **options):
    options |= SPARSE_VARIANTS.get(name, {})
    name = name.split()[0] if isinstance(name, str) else name
    known = model_class(name, {}).get_option_names()
    return Forecaster(name, 5, 2, **{key: value for key, value in SMALL_OPTIONS.items() if key in known} | options)


def fit_forecaster(name, model_options=None, data=None, callbacks=(), **options):
    """Return the forecaster and a `StepObserver` of its run."""
    observer = StepObserver()
    options = {"max_epochs": 2, "batch_size": 16, "seed": 0, "enable_progress_bar": False} | options
    forecaster = create_forecaster(name, **model_options or {})
    return forecaster.fit(*data or split_series(), callbacks=[*callbacks, observer], **options), observer
