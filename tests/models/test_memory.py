"""Activation checkpointing and chunking: when they apply, that they save memory, and that results are unchanged."""

import copy

import pytest
import torch
from torch.func import functional_call

from pyg_st_ext import Forecaster
from pyg_st_ext.models import TGCN
from pyg_st_ext.nn import GCNConv, GraphGRU, use_chunk_size
from pyg_st_ext.ops import config, use_recompute
from pyg_st_ext.training.config import get_default_batch_size
from tests.helpers import NODES, assert_same_function, make_edge_case_graph, make_leaf, make_ring
from tests.models.registered import (
    HORIZON,
    WINDOW,
    build_default_model,
    build_random_model,
    make_series,
    parametrize_models,
)


def call_seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


@parametrize_models(is_trainable=True)
@use_chunk_size(1500)
def test_recomputation_preserves_gradients_and_buffers_in_training(name):
    model, x, y = (
        build_random_model(name).train(),
        make_leaf(2, WINDOW, NODES, 3),
        make_leaf(2, HORIZON, NODES, 2).detach(),
    )
    results = []
    for enabled in (False, True):
        replica = copy.deepcopy(model)
        with use_recompute(enabled):
            out = call_seeded(replica, x, y=y)
        results.append([out, *torch.autograd.grad(out.square().sum(), [x, *replica.parameters()]), *replica.buffers()])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-12)


def test_pdformer_drops_same_paths_in_every_chunk_of_nodes():
    # One sample at a time, since each chunk of samples draws its own mask.
    model, x = build_random_model("pdformer").train(), make_leaf(1, WINDOW, NODES, 3)

    def forecast_repeatedly():
        return torch.cat([model(x) for _ in range(3)])

    expected = call_seeded(forecast_repeatedly)
    with use_chunk_size(1500):
        assert_same_function(call_seeded(forecast_repeatedly), expected, [x, *model.parameters()])


@parametrize_models(is_trainable=True)
def test_recomputation_uses_substituted_parameters_and_learned_weights(name):
    model, x, (edge_index, weight) = build_random_model(name), make_leaf(11, WINDOW, NODES, 3), make_edge_case_graph()
    others = {key: (1.1 * value).detach().requires_grad_() for key, value in model.named_parameters()}
    weight.requires_grad_(model.uses_weights and not model.fixed_weights)
    expected = functional_call(model, others, (x, edge_index, weight))
    with use_recompute(True):
        actual = functional_call(model, others, (x, edge_index, weight))
    assert_same_function(actual, expected, [weight, *others.values()])


def count_saved_bytes(module, *inputs):
    storages = {}

    def record(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        out = module(*inputs)
    assert out[-1].requires_grad
    return sum(storages.values())


@parametrize_models(is_trainable=True)
def test_recomputation_saves_fewer_activations(name):
    model, x = build_random_model(name), make_leaf(16, WINDOW, NODES, 3)
    recomputed, saved = (use_recompute(enabled)(count_saved_bytes)(model, x) for enabled in (True, False))
    assert recomputed < 0.75 * saved


@parametrize_models(is_trainable=True)
def test_measured_activations_predict_larger_pass_without_side_effects(name):
    model, calls = build_default_model(name, (make_ring(600),), 600), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    predicted = 4 * 2 * 600 * model.kept_per_node
    assert not calls
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model = build_default_model(name, (make_ring(600),), 600)
    parameter_bytes = sum(parameter.nbytes for parameter in model.parameters())
    saved = count_saved_bytes(model, torch.randn(2, WINDOW, 600, 3))
    assert 0.7 * (saved - parameter_bytes) < predicted < 1.5 * saved


def test_rnn_alone_measures_its_activations():
    rnn, x, edge_index = GraphGRU(1, 8, GCNConv), torch.randn(8, 8, 600, 1), make_ring(600)
    rnn(x, edge_index)
    saved = count_saved_bytes(rnn, x, edge_index)
    assert 4 * x.numel() * rnn._activations_per_row == pytest.approx(saved, rel=0.3)
    rnn._activations_per_row *= 10**4
    assert count_saved_bytes(rnn, x, edge_index) < 0.5 * saved


def test_recomputation_depends_on_batch_size_unless_forced():
    model = build_default_model("dcrnn")
    assert [model.recomputes(*size) for size in [(32, 207), (1, 10**6), (10**4, 207)]] == [False, True, True]
    with use_recompute(False):
        assert not model.recomputes(1, 10**6)
    with pytest.raises(TypeError, match="True, False or None"), use_recompute("auto"):
        pass


def declare_activations(monkeypatch, fitting_samples):
    """Make TGCN declare so many activations that this many samples of the large series fit."""
    monkeypatch.setattr(TGCN, "kept_per_node", config.CPU.activation_bytes / 4 / 500 / fitting_samples)


def make_large_series():
    return make_series((make_ring(500),), 500)


@pytest.mark.parametrize(
    ("fitting_samples", "batch_size", "expected"), [(100, None, 16), (5.5, None, 5), (0.1, None, 1), (2, 7, 7)]
)
def test_default_batch_size_fits_budget(fitting_samples, batch_size, expected, monkeypatch):
    declare_activations(monkeypatch, fitting_samples)
    sizes, forecaster = [], Forecaster("tgcn", WINDOW, HORIZON, hidden_channels=4)

    def record(module, inputs):
        sizes.extend([len(inputs[0])] if type(module).__name__ == "TGCN" else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        forecaster.fit(
            make_large_series(), max_epochs=1, batch_size=batch_size, accelerator="cpu", enable_progress_bar=False
        )
    assert max(sizes) == expected


def test_resumed_run_keeps_its_default_batch_size(tmp_path, monkeypatch):
    def fit(name, epochs):
        options = {"seed": 0, "accelerator": "cpu", "enable_progress_bar": False}
        return Forecaster("tgcn", WINDOW, HORIZON, hidden_channels=4).fit(
            make_large_series(), max_epochs=epochs, checkpoint=tmp_path / name, **options
        )

    fit("a", 1), fit("b", 1)
    expected = fit("a", 2).history
    declare_activations(monkeypatch, 2)
    assert fit("b", 2).history.to_numpy() == pytest.approx(expected.to_numpy(), rel=1e-5)


def test_default_batch_has_sample_for_every_gpu():
    model = build_default_model("dcrnn")
    assert [get_default_batch_size(model, 10**6, gpus) for gpus in (0, 1, 4, 64)] == [1, 1, 4, 16]
