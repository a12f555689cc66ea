"""What capturing the training step as a CUDA graph requires of it."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from torch.fx.experimental.proxy_tensor import make_fx

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.data import Batch
from pyg_st_ext.ops import use_backend
from pyg_st_ext.training import ForecastModule
from tests.helpers import NODES, make_edge_case_graph

QUIET = {"enable_progress_bar": False, "seed": 0, "max_epochs": 1}


def make_series():
    values = np.random.default_rng(0).normal(size=(60, NODES))
    values[values > 1.5] = np.nan
    return GraphSeries(values, *make_edge_case_graph(), times=pd.date_range("2024", periods=60, freq="6h"))


class BatchRecorder(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.batches.append(batch)


@pytest.mark.parametrize(("name", "sizes"), [("gcrn", [16] * 4), ("dgcn", [16, 16, 16, 7])])
def test_last_batch_is_padded_unless_model_has_batch_norm(name, sizes):
    data = make_series()
    recorder = BatchRecorder()
    Forecaster(name, 4, 2, hidden_channels=4).fit(data, callbacks=[recorder], **QUIET)
    assert [len(batch.x) for batch in recorder.batches] == sizes
    expected = data.windows(4, 2).get_batch(range(55)).y.nansum()
    assert sum(batch.y.nansum() for batch in recorder.batches) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["dcrnn", "tgcn", "astgcn"])
def test_recorded_loss_follows_new_batches_and_progress(name, monkeypatch):
    # As on an accelerator, where checks of values are device-side assertions.
    monkeypatch.setattr("pyg_st_ext.nn.calendar.check_condition", lambda *_: True)
    data = make_series()
    dataset = data.windows(4, 2)
    module = ForecastModule(Forecaster(name, 4, 2, hidden_channels=4).initialize(data).to_module())

    def compute_loss(x, y, calendar):
        return module.compute_loss(Batch(x, y, calendar))[0]

    with use_backend("reference"):
        compute_loss(*dataset.read_tensors([0, 1]))
        replay = make_fx(compute_loss)(*dataset.read_tensors([0, 1]))
        for step, fraction in ((3, 0.1), (9, 0.4), (12, 0.9)):
            losses = []
            for function in (replay, compute_loss):
                module.pipeline.set_progress(step, fraction)
                torch.manual_seed(step)
                losses.append(function(*dataset.read_tensors([step, 2 * step])))
            torch.testing.assert_close(*losses)


def test_agcrn_searches_neighbors_in_set_progress_instead_of_forward():
    pipeline = Forecaster("agcrn", 4, 2, nearest=3, hidden_channels=4).initialize(make_series()).to_module().train()
    model = pipeline.model
    batch = make_series().windows(4, 2).get_batch([0])
    initial = model.candidates.clone()
    model.embedding.data.normal_()
    pipeline.set_progress(98, 0.5)
    pipeline.forecast_batch(batch)
    assert torch.equal(model.candidates, initial)
    pipeline.set_progress(99, 0.5)
    expected = (model.embedding @ model.embedding.T).topk(3).indices
    assert torch.equal(model.candidates.sort().values, expected.sort().values)
