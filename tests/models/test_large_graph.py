"""Every model, built and trained on California's 11,160 sensors, or on a generated graph of that size."""

import tracemalloc

import numpy as np
import pytest
import torch

from benchmarks.graphs import load_graph
from pyg_st_ext import GraphSeries, build_model, list_models
from tests.helpers import OpRecorder

NODES = 11_160


@pytest.fixture(scope="module")
def data():
    values = np.random.default_rng(0).normal(size=(30, NODES)).cumsum(axis=0)
    return GraphSeries(values, *load_graph("pems_11160", NODES)[1:])


@pytest.mark.parametrize("name", [name for name in list_models() if name not in ("last", "average")])
@pytest.mark.slow
def test_training_step_allocates_no_quadratic_tensor(data, name):
    # OpRecorder tracks torch tensors, and tracemalloc the numpy arrays of the graph's preparation in the first pass.
    with OpRecorder() as recorder:
        tracemalloc.start()
        model = build_model(name, data, window=4, horizon=2)
        x = torch.randn(1, 4, NODES, 1)
        with torch.no_grad():
            model(x)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        (model(x) - 1).abs().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert recorder.max_numel < NODES**2 / 8
    assert peak_bytes < NODES**2
