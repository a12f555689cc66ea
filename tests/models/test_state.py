"""Concurrent calls, pruning, and options beyond their limits, for every model."""

import copy
import gc
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils import prune
from torch_geometric.nn import GCNConv
from torch_geometric.utils import subgraph

from pyg_st_ext import Forecaster, GraphSeries, build_model, dropin, list_models
from pyg_st_ext.graph import Graph
from pyg_st_ext.models import ForecastModel, model_class
from pyg_st_ext.ops import use_recompute
from tests.helpers import NODES, assert_same_function, make_edge_case_graph, make_leaf, make_ring
from tests.models.registered import WINDOW, build_random_model, build_variant, make_series, parametrize_models


@parametrize_models(inductive=False, is_trainable=True)
def test_threads_with_different_n_id_get_their_own_results(name):
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    parameters = dict(model.named_parameters())

    def forecast(n_id):
        return model(x[:, :, n_id], *subgraph(n_id, *make_edge_case_graph(), relabel_nodes=True), n_id=n_id)

    subsets = torch.tensor([[5, 2, 4, 3], [0, 1, 2, 3]])
    expected, barrier = list(map(forecast, subsets)), threading.Barrier(2, timeout=60)

    def wait_for_other_thread(*_):
        barrier.wait()

    for module in list(model.modules())[1:]:
        module.register_forward_pre_hook(wait_for_other_thread)
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(forecast, subsets)), expected)
    assert all(parameter is parameters[key] for key, parameter in model.named_parameters())


@parametrize_models(is_trainable=True)
def test_pruned_model_reads_updated_weights(name):
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    expected = copy.deepcopy(model)
    for path, module in list(model.named_modules()):
        if isinstance(getattr(module, "weight", None), torch.nn.Parameter):
            prune.random_unstructured(module, "weight", 0.3)
            module.weight_orig.data.mul_(1.5)
            expected.get_submodule(path).weight.data = module.weight_orig.data * module.weight_mask
    assert_same_function(model(x), expected(x), [x])


def list_size_options():
    unbounded = {"num_nodes", "steps_per_day", "nearest", "max_neighbours", "num_groups", "landmarks", "node_features"}
    for name in list_models():
        annotations = inspect.get_annotations(model_class(name).__init__)
        for option in model_class(name).get_option_names():
            if annotations.get(option) in (int, int | None) and option not in unbounded:
                yield name, option


@pytest.mark.parametrize(("name", "option"), list(list_size_options()))
def test_huge_option_is_rejected_by_name(name, option):
    with pytest.raises(ValueError, match=option):
        build_model(name, make_series(), **{option: 10**5 if option == "K" else 10**6})


@pytest.mark.parametrize("option", ["window", "horizon"])
def test_huge_window_is_rejected_by_name(option):
    for build in (Forecaster, lambda name, **options: build_model(name, make_series(), **options)):
        with pytest.raises(ValueError, match=f"{option} to be at most 100,000, got 100,000,000"):
            build("dcrnn", **{option: 10**8})


@pytest.mark.parametrize("name", ["GConvGRU", "GConvLSTM", "GCLSTM", "DCRNN"])
def test_dropin_rejects_huge_sizes_by_name(name):
    with pytest.raises(ValueError, match="out_channels to be at most"):
        getattr(dropin, name)(4, 10**6, 2)
    with pytest.raises(ValueError, match="K to be at most"):
        getattr(dropin, name)(4, 8, 10**5)


class StoredEdges(ForecastModel):
    def __init__(self, *sizes_and_graph, cached):
        super().__init__(*sizes_and_graph)
        self.inductive = cached
        self.node_axes = {"bias": 0}
        self.bias = torch.nn.Parameter(torch.zeros(1 if cached else self.num_nodes, 1))
        self.conv = GCNConv(1, 1, cached=cached)
        self.register_buffer("edge_index", self.graph.edge_index)

    def forecast(self, x, graph, extras):
        return self.conv(x, self.edge_index) + self.bias


@pytest.mark.parametrize("cached", [False, True])
def test_measurement_runs_custom_model_on_its_own_graph(cached):
    model, x = StoredEdges(1, 1, 12, 12, Graph(make_ring(700)), cached=cached), torch.randn(4, 12, 700, 1)
    torch.testing.assert_close(model(x[:1]), model(x)[:1])
    assert model.kept_per_node > 0


@parametrize_models(is_trainable=True)
def test_measurement_of_builtin_model_runs_on_512_nodes(name, monkeypatch):
    model = build_variant(build_model, name, GraphSeries(np.zeros((30, 600)), make_ring(600)), 4, 2)
    if not type(model).__module__.startswith("pyg_st_ext."):
        pytest.skip("a custom model")
    forecast, node_counts = type(model).forecast, set()

    def record_node_count(self, x, *args):
        node_counts.add(x.size(2))
        return forecast(self, x, *args)

    monkeypatch.setattr(type(model), "forecast", record_node_count)
    assert model.kept_per_node > 0
    assert node_counts == {512}


def test_measurement_reads_converted_weights_of_pruned_model():
    model = model_class("tgcn")(1, 1, 12, 2, Graph(make_ring(700)), hidden_channels=4)
    prune.l1_unstructured(model.head, "weight", 0.5)
    x = torch.randn(4, 12, 700, 1, dtype=torch.float64)
    torch.testing.assert_close(model.double()(x)[:1], model(x[:1]))


def test_recomputing_agcrn_frees_pass_without_backward():
    model = build_random_model("agcrn").train()
    counts = []

    def count_live_tensors():
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    for _ in range(3):
        with use_recompute(True):
            model(make_leaf(16, WINDOW, NODES, 3))
        counts.append(count_live_tensors())
    assert counts[2] <= counts[1]
