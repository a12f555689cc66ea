"""The contract of every registered model. Registering a model adds it to these tests."""

import copy

import numpy as np
import pytest
import torch
from torch_geometric.utils import subgraph

from pyg_st_ext import GraphSeries, build_model, list_models
from pyg_st_ext.graph import clear_cache
from pyg_st_ext.models import DailyAverage
from pyg_st_ext.nn import use_chunk_size
from pyg_st_ext.ops import use_backend, use_recompute
from tests.helpers import NODES, OpRecorder, assert_same_function, make_edge_case_graph, make_leaf, make_ring
from tests.models.registered import (
    EXAMPLES,
    HORIZON,
    WINDOW,
    build_default_model,
    build_random_model,
    build_variant,
    make_series,
    parametrize_input_dependent_models,
    parametrize_models,
)


def forward_with_seed(model, x):
    torch.manual_seed(0)
    return model(x)


def assert_finite_step(model, x, *graph, **kwargs):
    out = model.train()(x.requires_grad_(), *graph, **kwargs)
    assert out.isfinite().all()
    if get_grad_inputs(model, x):
        out.square().mean().backward()
        assert all(tensor.grad.isfinite().all() for tensor in (x, *model.parameters()) if tensor.numel())


def get_grad_inputs(model, x):
    return [] if isinstance(model, DailyAverage) else [x, *model.parameters()]


@pytest.fixture
def x():
    return make_leaf(3, WINDOW, NODES, 3)


@parametrize_models()
def test_output_shape_with_covariates(name, x):
    model = build_random_model(name)
    assert model(x).shape == (3, HORIZON, NODES, 2)
    assert model.input_offsets == [-5, -4, -3, -2, -1]


@parametrize_models()
def test_output_is_invariant_to_edge_order_and_split_edges(name, x):
    model, (edge_index, weight) = build_random_model(name), make_edge_case_graph()
    permutation = torch.randperm(len(weight))
    torch.testing.assert_close(model(x, edge_index[:, permutation], weight[permutation]), model(x))
    torch.testing.assert_close(model(x, edge_index.repeat(1, 2), torch.cat([weight / 3, 2 * weight / 3])), model(x))


@parametrize_models()
def test_output_is_equivariant_to_node_permutation(name, x):
    model, (edge_index, weight), permutation = build_random_model(name), make_edge_case_graph(), torch.randperm(NODES)
    out = model(x[:, :, permutation], permutation.argsort()[edge_index], weight, n_id=permutation)
    assert_same_function(out, model(x)[:, :, permutation], get_grad_inputs(model, x))


@parametrize_models(is_trainable=True)
def test_subgraph_gradients_reach_only_selected_node_parameters(name, x):
    model, n_id = build_random_model(name), torch.tensor([5, 2, 4, 3])
    model(x[:, :, n_id], *subgraph(n_id, *make_edge_case_graph(), relabel_nodes=True), n_id=n_id).sum().backward()
    for module in model.modules():
        for parameter_name, axis in getattr(module, "node_axes", {}).items():
            if isinstance(parameter := getattr(module, parameter_name), torch.nn.Parameter):
                used = parameter.grad.movedim(axis, 0).reshape(NODES, -1).any(dim=1)
                assert used.nonzero().flatten().tolist() == [2, 3, 4, 5]
    assert x.grad[:, :, n_id].any()


@parametrize_models(fixed_weights=True)
def test_fixed_weight_model_rejects_different_edge_weights(name, x):
    edge_index, weight = make_edge_case_graph()
    with pytest.raises(ValueError, match="its own graph's edge weights"):
        build_random_model(name)(x, edge_index, 2 * weight)


@parametrize_models(uses_graph=False, inductive=False)
def test_graph_free_model_ignores_graph_and_checks_node_count(name, x):
    model = build_variant(
        build_model, name, GraphSeries(make_series().values, covariates=make_series().covariates), WINDOW, HORIZON
    )
    assert torch.equal(model.eval()(x), model(x, make_ring(NODES)))
    with pytest.raises(ValueError, match="for 8 nodes, and got 5"):
        model(x[:, :, :5])


@pytest.mark.parametrize("name", [name for name in list_models() if EXAMPLES[name].uses_graph] + ["staeformer sparse"])
def test_graph_model_rejects_missing_graph(name):
    with pytest.raises(ValueError, match="needs a graph"):
        build_variant(build_model, name, GraphSeries(np.zeros((9, 3))), 4, 2)(torch.ones(1, 4, 3, 1))


@parametrize_models(uses_graph=True, inductive=False)
def test_load_state_dict_rejects_different_graph(name):
    edge_index, weight = make_edge_case_graph()
    with pytest.raises(ValueError, match="belong to another graph"):
        build_default_model(name, (7 - edge_index, weight)).load_state_dict(EXAMPLES[name].state_dict())


@parametrize_models(fixed_weights=False)
def test_in_place_weight_update_changes_output_iff_uses_weights(name, x):
    model, (edge_index, weight) = build_random_model(name), make_edge_case_graph()
    before = model(x, edge_index, weight)
    weight[3] = 7
    after = model(x, edge_index, weight)
    assert torch.equal(after, before) != model.uses_weights
    clear_cache()
    assert torch.equal(model(x, edge_index, weight), after)


@parametrize_models(uses_graph=True)
def test_different_graph_is_accepted_iff_inductive(name, x):
    model, (edge_index, weight) = build_random_model(name), make_edge_case_graph()
    before = model(x, edge_index, weight)
    edge_index[1, 0] = 7
    if model.inductive:
        assert not torch.equal(model(x, edge_index, weight), before)
        assert model(x[:, :, :5], make_ring(5)).shape == (3, HORIZON, 5, 2)
    else:
        with pytest.raises(ValueError, match=r"its own graph \(8 nodes, 12 edges\), and got another"):
            model(x, edge_index, weight)
        with pytest.raises(ValueError, match=r"another graph \(5 nodes"):
            model(x[:, :, :5], make_ring(5))


@parametrize_models()
def test_inductive_models_have_no_parameter_per_node_or_edge(name):
    small, large = (
        [p.shape for p in build_default_model(name, (make_ring(n),), n).state_dict().values()] for n in (9, 14)
    )
    assert (small == large) == EXAMPLES[name].inductive


@parametrize_models()
@pytest.mark.parametrize(
    "graph",
    [
        (torch.tensor([[0, 1], [1, 2]]),),
        (torch.empty(2, 0, dtype=torch.long),),
        (make_edge_case_graph()[0], torch.zeros(12)),
        (make_edge_case_graph()[0], torch.arange(12.0) % 2),
        (make_edge_case_graph()[0].int(), 1e6 * make_edge_case_graph()[1].unsqueeze(1)),
    ],
    ids=["path", "no edges", "zero weights", "some zero weights", "int32, large [E, 1] weights"],
)
def test_degenerate_graphs_give_finite_outputs_and_gradients(name, graph):
    assert_finite_step(build_default_model(name, graph), torch.randn(2, WINDOW, NODES, 3), *graph)


@parametrize_models()
def test_missing_inputs_and_targets_give_finite_outputs_and_gradients(name):
    x, y = torch.randn(2, WINDOW, NODES, 3), torch.randn(2, HORIZON, NODES, 2)
    x[:, :, 1] = x[0, -1] = y[:, 0, 2] = torch.nan
    assert_finite_step(build_default_model(name), x, y=y)


@parametrize_models()
def test_nan_inputs_are_forward_filled(name):
    model, (with_nan, filled) = build_random_model(name), torch.randn(1, WINDOW, NODES, 3).repeat(2, 1, 1, 1).split(1)
    with_nan[0, :, 2, 0], filled[0, :, 2, 0] = torch.tensor([[torch.nan, 2, 3, torch.nan, torch.nan], [2, 2, 3, 3, 3]])
    with_nan[0, :, 4], filled[0, :, 4] = torch.nan, 0
    assert torch.equal(model(with_nan), model(filled))


@parametrize_models(uses_graph=True)
def test_model_rejects_invalid_graphs(name, x):
    model, (edge_index, weight) = build_random_model(name), make_edge_case_graph()
    invalid_graphs = {
        "got 8 at edge": (edge_index + 2, weight),
        "got -1 at edge": (edge_index - 1, weight),
        "whole numbers": (edge_index / 2, weight),
        r"got \[12, 2\]": (edge_index.T, weight),
        r"12 edges.*\[11\]": (edge_index, weight[1:]),
        "got nan": (edge_index, weight * torch.nan),
        "got inf": (edge_index, weight * torch.inf),
    }
    if model.uses_weights and not model.fixed_weights:
        invalid_graphs["0 or more.*got -"] = (edge_index, -weight)
    if not model.uses_changing_graphs:
        invalid_graphs["one graph for all steps"] = ([edge_index] * WINDOW, [weight] * WINDOW)
    for message, graph in invalid_graphs.items():
        with pytest.raises(ValueError, match=message):
            model(x, *graph)


@parametrize_models()
def test_model_rejects_invalid_shapes_and_options(name, x):
    model = build_random_model(name)
    with pytest.raises(ValueError, match=r"\[3, 5, 8, 3\], got \[3, 4, 8, 3\]"):
        model(x[:, 1:])
    with pytest.raises(ValueError, match=r"\[batch, 5, nodes, 3\], got \[5, 8, 3\]"):
        model(x[0])
    with pytest.raises(ValueError, match=r"y of shape \[3, 3, 8, 2\]"):
        model(x, y=x)
    with pytest.raises(ValueError, match="no option 'hiden_channels'"):
        build_variant(build_model, name, make_series(), hiden_channels=3)


@parametrize_models()
def test_batch_samples_are_independent(name, x):
    model = build_random_model(name)
    torch.testing.assert_close(model(x), torch.cat([model(sample[None]) for sample in x]))
    if get_grad_inputs(model, x):
        assert not torch.autograd.grad(model(x)[0].sum(), x)[0][1:].any()


@parametrize_input_dependent_models
def test_kernels_of_large_graphs_match_kernels_of_small_graphs(name, x):
    model = build_random_model(name)
    expected = model(x)
    with use_backend("numba"):
        assert_same_function(model(x), expected, get_grad_inputs(model, x))


@parametrize_models(is_trainable=True)
def test_chunking_and_recomputation_preserve_outputs_and_gradients(name, x):
    model = build_random_model(name)
    expected = model(x)
    for backend in ("numba", "reference"):
        with use_chunk_size(1500), use_recompute(True), use_backend(backend):
            out = model(x)
        assert_same_function(out, expected, get_grad_inputs(model, x))


@parametrize_models()
def test_output_depends_only_on_inputs_seed_and_state_dict(name, x):
    model = build_random_model(name)
    assert torch.equal(model(x), model(x, y=torch.ones(3, HORIZON, NODES, 2)))
    assert_same_function(
        forward_with_seed(model.train(), x), forward_with_seed(model, x), get_grad_inputs(model, x), tolerance=0
    )
    for _ in range(2 if get_grad_inputs(model, x) else 0):
        model(x).sum().backward()
    model.eval()
    clone = build_variant(build_model, name, make_series()[20:], WINDOW, HORIZON).double().eval()
    clone.load_state_dict(model.state_dict())
    assert torch.equal(clone(x), model(x))
    assert torch.equal(copy.deepcopy(model)(x), model(x))


@parametrize_input_dependent_models
def test_output_depends_on_step_order(name, x):
    model = build_random_model(name)
    assert not torch.allclose(model(x), model(x.flip(1)), rtol=1e-9, atol=0)


@parametrize_input_dependent_models
def test_backends_and_precisions_agree(name, x):
    model = build_random_model(name)
    expected = model(x)
    with use_backend("reference"):
        assert_same_function(model(x), expected, [x, *model.parameters()])
    float32_model = copy.deepcopy(model).float()
    assert_same_function(float32_model(x).double(), expected, [x], tolerance=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        bfloat16_out = float32_model(x)
    torch.testing.assert_close(bfloat16_out.double(), expected, rtol=0, atol=0.05 * expected.abs().max().item())
    actual_grad, expected_grad = (torch.autograd.grad(out.sum(), x)[0].flatten() for out in (bfloat16_out, expected))
    assert torch.cosine_similarity(actual_grad, expected_grad, dim=0, eps=0) > 0.9


@parametrize_models()
def test_constructors_follow_the_default_device_and_dtype(name):
    data = make_series()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            model = build_variant(build_model, name, data, WINDOW, HORIZON)
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(parameter.is_meta and parameter.dtype == torch.float64 for parameter in model.parameters())
    assert all(buffer.is_meta for buffer in model.buffers())


@parametrize_models()
def test_training_step_allocates_no_node_pair_or_edge_channel_tensor(name):
    nodes, edges = 1500, make_ring(1500, reach=30)
    model = build_variant(build_model, name, GraphSeries(np.zeros((9, nodes)), edges), 4, 2)
    with OpRecorder() as recorder:
        assert_finite_step(model, torch.randn(2, 4, nodes, 1))
    assert recorder.max_numel < min(nodes * nodes, edges.size(1) * 64)
