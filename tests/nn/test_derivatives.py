"""Function transforms, forward mode and second derivatives, on graphs below and above the kernels' thresholds."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vmap
from torch_geometric_temporal.nn import recurrent as pygt

from pyg_st_ext import dropin, nn
from pyg_st_ext.graph import clear_cache
from tests.helpers import NODES, assert_same_function, make_leaf, make_ring, randomize_parameters, to_dense_adjacency
from tests.models.registered import WINDOW, build_random_model, parametrize_input_dependent_models
from tests.reference import staeformer

WIDTH = 32
LAYERS = {
    "DiffusionConv": partial(nn.DiffusionConv, WIDTH, WIDTH, 3),
    "ChebConv": partial(nn.ChebConv, WIDTH, WIDTH, 3),
    "AttentionChebConv": partial(nn.AttentionChebConv, WIDTH, WIDTH, 4, lambda_max=5),
    "GatedGraphConv": partial(nn.GatedGraphConv, WIDTH, 2, "max"),
    "GraphGRUCell": partial(nn.GraphGRUCell, WIDTH, WIDTH, partial(nn.DiffusionConv, K=2)),
}
DROPINS = {
    "GConvGRU": (WIDTH, WIDTH, 3),
    "GConvLSTM": (WIDTH, WIDTH, 2),
    "GCLSTM": (WIDTH, WIDTH, 2),
    "TGCN": (WIDTH, WIDTH),
}

parametrize_sizes = pytest.mark.parametrize("nodes", [7, 1100])


def make_graph(nodes):
    clear_cache()  # So that the graph is first prepared under the transform.
    return make_ring(nodes), torch.rand(2 * nodes, dtype=torch.float64) + 0.5


def run_two_steps(cell, edge_index, x, weight):
    zeros = [x.new_zeros(x.shape)] * (1 + ("LSTM" in type(cell).__name__))
    state = cell(x, edge_index, weight, *zeros)
    out = cell(x.cos(), edge_index, weight, *(state if isinstance(state, tuple) else [state]))
    return out[0] if isinstance(out, tuple) else out


def make_pair(name, *arguments):
    ours, theirs = (getattr(module, name)(*arguments).double() for module in (dropin, pygt))
    ours.load_state_dict(randomize_parameters(theirs, 0.1).state_dict())
    return ours, theirs


def compute_forward_ad(function, inputs, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, inputs, tangents))).tangent


def compute_jacobian(transform, function, inputs, tangents):
    """With respect to a step along each tangent, which keeps the Jacobian small."""

    def move(steps):
        return function(*(x + step * tangent for x, step, tangent in zip(inputs, steps, tangents, strict=True)))[:3, :2]

    return transform(move)(torch.zeros(len(inputs), dtype=torch.float64))


TRANSFORMS = {
    "jvp": lambda function, inputs, tangents: jvp(function, inputs, tangents)[1],
    "forward_ad": compute_forward_ad,
    "jacfwd": partial(compute_jacobian, jacfwd),
    "jacrev": partial(compute_jacobian, jacrev),
    "vectorized": partial(compute_jacobian, lambda f: partial(torch.autograd.functional.jacobian, f, vectorize=True)),
    "grad": lambda function, inputs, _: grad(lambda *args: function(*args).sin().sum(), (0, 1))(*inputs),
}


@parametrize_sizes
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", DROPINS)
def test_transform_of_dropin_matches_pygt(name, transform, nodes):
    (edge_index, weight), x = make_graph(nodes), make_leaf(nodes, WIDTH).detach()
    inputs, tangents = (x, weight), (torch.randn_like(x), torch.randn_like(weight))
    ours, theirs = (partial(run_two_steps, cell, edge_index) for cell in make_pair(name, *DROPINS[name]))
    torch.testing.assert_close(*(TRANSFORMS[transform](function, inputs, tangents) for function in (ours, theirs)))
    # Nothing that the transform has wrapped stays in the cache.
    assert_same_function(ours(x.requires_grad_(), weight), theirs(x, weight), [x])


@parametrize_sizes
@pytest.mark.parametrize("name", LAYERS)
def test_vmap_has_gradient_of_loop(name, nodes):
    layer, graph, x = randomize_parameters(LAYERS[name](), 0.1), make_graph(nodes), make_leaf(3, nodes, WIDTH)
    actual = vmap(lambda sample: layer(sample, *graph))(x)
    assert_same_function(actual, torch.stack([layer(sample, *graph) for sample in x]), [x, *layer.parameters()])


@pytest.mark.parametrize("name", ["DiffusionConv", "ChebConv", "AttentionChebConv"])
def test_vmap_over_edge_weights_has_gradient_of_loop(name):
    layer, x, weights = randomize_parameters(LAYERS[name](), 0.1), make_leaf(NODES, WIDTH), make_leaf(3, 2 * NODES)
    convolve = partial(layer, x, make_ring(NODES))
    assert_same_function(vmap(convolve)(weights.exp()), torch.stack(list(map(convolve, weights.exp()))), [x, weights])


@pytest.mark.parametrize("name", [*LAYERS, "exact eigenvalue"])
def test_layer_has_forward_mode_and_second_derivative_in_features_and_weights(name):
    layer = randomize_parameters(LAYERS.get(name, partial(nn.ChebConv, WIDTH, 2, 3, None, lambda_max="exact"))(), 0.1)
    edge_index, weight = make_graph(5)
    edge_index, inputs = torch.cat([edge_index, edge_index.flip(0)], 1), (make_leaf(5, WIDTH), weight.requires_grad_())

    def convolve(x, weight):
        return layer(x, edge_index, weight.repeat(2))

    assert torch.autograd.gradcheck(convolve, inputs, check_forward_ad=True, fast_mode=True)
    is_exact = name == "exact eigenvalue"
    with pytest.raises(RuntimeError, match="no second derivative in the edge weights") if is_exact else nullcontext():
        assert torch.autograd.gradgradcheck(convolve, inputs, fast_mode=True)
    # A penalty on the features' gradient needs only the eigenvalue's first derivative.
    assert torch.autograd.gradcheck(
        lambda w: compute_penalty(convolve(inputs[0], w), inputs[0]), weight, fast_mode=True
    )


def compute_penalty(out, x):
    return torch.autograd.grad(out.sin().sum(), x, create_graph=True)[0].square()


@pytest.mark.parametrize(("nodes", "reach"), [(8, 2), (2000, 1), (2000, 12)])
def test_gradient_penalty_through_graph_attention_matches_dense(nodes, reach):
    edge_index, x = make_ring(nodes, reach), make_leaf(nodes, 8)
    mask = to_dense_adjacency(edge_index, torch.ones(edge_index.size(1)), nodes) + torch.eye(nodes) > 0
    actual = nn.GraphAttention(8, heads=2)(x, x.sin(), x.cos(), edge_index)
    expected = staeformer.attention(x, x.sin(), x.cos(), 2, mask, None)
    assert_same_function(compute_penalty(actual, x), compute_penalty(expected, x), [x])


@pytest.mark.parametrize("batch_size", [1, 4])
def test_gradient_penalty_through_agcrn_matches_pygt(batch_size):
    x, h, embedding = make_leaf(batch_size, 307, 2), make_leaf(batch_size, 307, WIDTH), make_leaf(307, 10)
    penalties = (compute_penalty(cell(x, embedding, h), x) for cell in make_pair("AGCRN", 307, 2, WIDTH, 2, 10))
    assert_same_function(*penalties, [x, h, embedding])


@parametrize_input_dependent_models
def test_model_transforms_match_autograd(name):
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    out, tangent = model(x), torch.randn_like(x)
    cotangent = torch.randn_like(out)
    expected = torch.autograd.grad(out, [x, *model.parameters()], cotangent)

    def compute_loss(parameters, x):
        return (functional_call(model, parameters, (x,)) * cotangent).sum()

    clear_cache()
    parameter_grads, grad_x = grad(compute_loss, (0, 1))(dict(model.named_parameters()), x)
    torch.testing.assert_close((grad_x, *parameter_grads.values()), expected)
    torch.testing.assert_close((jvp(model, (x,), (tangent,))[1] * cotangent).sum(), (expected[0] * tangent).sum())
    assert_same_function(vmap(model)(x[:, None])[:, 0], model(x), [x, *model.parameters()])
