"""The drop-in classes that compute PyG-T's function, against the installed PyG-T."""

import copy
import inspect
import pickle

import pytest
import torch
import torch_geometric_temporal.nn as pygt

from pyg_st_ext import dropin
from pyg_st_ext.nn import use_chunk_size
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_ring,
    parametrize_backends,
    randomize_parameters,
)

WIDTH = 16
SAME = {
    "GConvGRU": [(3, WIDTH, 3), (WIDTH, 5, 2, "rw", False), (3, 5, 1), (3, 5, 4, None)],
    "GConvLSTM": [(3, WIDTH, 3), (WIDTH, 5, 2, None, False)],
    "GCLSTM": [(3, WIDTH, 3), (3, 5, 2, "rw", False)],
    "TGCN": [(3, WIDTH), (3, 5, True, True), (3, 5, False, False, False)],
    "TGCN2": [(3, 5, 2, True)],
    "A3TGCN": [(3, 5, 4), (3, WIDTH, 3, True, False, False)],
    "A3TGCN2": [(3, 5, 4, 2)],
    "AGCRN": [(NODES, 3, 5, 1, 4), (NODES, 3, WIDTH, 2, 2), (NODES, 3, 5, 4, 4)],
    "DyGrEncoder": [(3, 1, "add", 5, 1), (WIDTH, 2, "mean", 5, 1), (6, 3, "max", 5, 1)],
    "EvolveGCNO": [(3,), (3, True), (3, False, False, False), (3, False, True, True, False)],
    "EvolveGCNH": [(NODES, 3), (NODES, 5, True, False, False)],
    "STConv": [(NODES, 3, WIDTH, 5, 3, 3), (NODES, 3, 4, 5, 2, 2, "rw", False)],
    "TemporalConv": [(3, 5), (3, 5, 1)],
}
CELLS = ["GConvGRU", "GConvLSTM", "GCLSTM", "TGCN", "A3TGCN", "AGCRN", "DyGrEncoder", "EvolveGCNO", "EvolveGCNH"]

every_form = pytest.mark.parametrize(("name", "arguments"), [(name, form) for name in SAME for form in SAME[name]])


@pytest.fixture(autouse=True)
def in_float64():
    """PyG-T makes its zero states in the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def theirs_named(name):
    return getattr(pygt.recurrent, name, None) or getattr(pygt.attention, name)


def pair(name, arguments):
    ours, theirs = getattr(dropin, name)(*arguments), randomize_parameters(theirs_named(name)(*arguments))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def inputs(name, layer, *leading):
    """Three calls' worth."""
    channels = getattr(layer, "in_channels", 3)
    if name in ("STConv", "TemporalConv"):
        return make_leaf(3, 2, 7, NODES, channels)
    batch = leading or ((2,) if name in ("TGCN2", "A3TGCN2", "AGCRN") else ())
    return make_leaf(3, *batch, NODES, channels, *([4] if "A3" in name else []))


def unroll(name, layer, steps, graph, **options):
    """All results of PyG-T's usual loop, the first call without a state."""
    state, results = (), []
    for x in steps:
        out = layer(x, *(() if name == "TemporalConv" else graph), *state, **options)
        out = out if isinstance(out, tuple) else (out,)
        state = () if name.startswith(("Evolve", "ST", "Temporal")) else out[-2:]
        results += out
    return torch.stack(results)


def graph_for(name, layer, learned=False):
    if name == "AGCRN":
        return (make_leaf(NODES, layer.embedding_dimensions),)
    edge_index, weight = make_edge_case_graph()
    return edge_index, weight.requires_grad_(learned)


def assert_parity(name, ours, theirs, steps, graph, **options):
    actual, expected = (unroll(name, layer, steps, graph, **options) for layer in (ours, theirs))
    given = [steps, *(part for part in (*graph, *options.values()) if torch.is_tensor(part) and name != "TemporalConv")]
    assert_same_function(actual, expected, given)
    direction = torch.randn_like(expected)
    for out in (actual, expected):
        out.backward(direction)
    gradients = [{key: parameter.grad for key, parameter in layer.named_parameters()} for layer in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-10)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@parametrize_backends
@every_form
def test_outputs_and_gradients(name, arguments):
    ours, theirs = pair(name, arguments)
    assert_parity(name, ours, theirs, inputs(name, ours), graph_for(name, ours))


@every_form
def test_without_weights_and_in_evaluation(name, arguments):
    ours, theirs = (layer.eval() for layer in pair(name, arguments))
    graph = graph_for(name, ours)
    assert_parity(name, ours, theirs, inputs(name, ours), graph if name == "AGCRN" else (graph[0], None))


@pytest.mark.parametrize("name", SAME)
@use_chunk_size(30)
def test_learned_weights_match_in_chunks(name):
    ours, theirs = pair(name, SAME[name][-1])
    # PyG's gradient is NaN at a node of degree 0.
    graph = graph_for(name, ours) if name == "AGCRN" else (make_ring(NODES), torch.rand(2 * NODES).requires_grad_())
    assert_parity(name, ours, theirs, inputs(name, ours), graph)


@pytest.mark.parametrize("name", SAME)
def test_one_call_without_a_state_gives_every_weight_a_gradient(name):
    ours, theirs = pair(name, SAME[name][0])
    assert_parity(name, ours, theirs, inputs(name, ours)[:1], graph_for(name, ours))


@pytest.mark.parametrize("name", ["GConvGRU", "GConvLSTM", "GCLSTM"])
@pytest.mark.parametrize("lambda_max", [1.7, torch.tensor(3.5), torch.tensor([2.5], requires_grad=True)])
def test_a_given_eigenvalue(name, lambda_max):
    ours, theirs = pair(name, SAME[name][0])
    lambda_max = lambda_max.double() if torch.is_tensor(lambda_max) else lambda_max
    assert_parity(name, ours, theirs, inputs(name, ours), graph_for(name, ours), lambda_max=lambda_max)


@every_form
def test_a_seed_gives_pygts_initial_weights_in_its_order(name, arguments):
    states = []
    for kind in (getattr(dropin, name), theirs_named(name)):
        torch.manual_seed(1)
        states.append(list(kind(*arguments).state_dict().items()))
    assert [key for key, _ in states[0]] == [key for key, _ in states[1]]
    torch.testing.assert_close(*map(dict, states))


@pytest.mark.parametrize("name", dropin.__all__)
@pytest.mark.parametrize("method", ["__init__", "forward"])
def test_signatures_start_with_pygts(name, method):
    ours, theirs = (
        inspect.signature(getattr(kind, method)).parameters for kind in (getattr(dropin, name), theirs_named(name))
    )
    assert list(ours)[: len(theirs)] == list(theirs)
    for key, parameter in ours.items():
        expected = theirs[key].default if key in theirs else None
        assert parameter.default == expected or (expected is parameter.empty and parameter.default is None)


@pytest.mark.parametrize("name", CELLS)
def test_cells_take_leading_axes(name):
    ours, theirs = pair(name, SAME[name][0])
    steps, graph, expected = inputs(name, ours, 2, 3), graph_for(name, ours), []
    for sample in steps.flatten(1, 2).unbind(1):
        getattr(theirs, "reinitialize_weight", list)()
        expected.append(unroll(name, theirs, sample[:, None] if name == "AGCRN" else sample, graph))
    actual = unroll(name, ours, steps, graph).flatten(1, 2)
    assert_same_function(actual, torch.stack(expected, dim=1).view_as(actual), [steps])


@pytest.mark.parametrize("name", SAME)
def test_copies_and_float32_compute_the_same(name):
    ours, theirs = pair(name, SAME[name][0])
    steps, graph = inputs(name, ours), graph_for(name, ours)
    for layer in (ours, theirs):
        unroll(name, layer, steps, graph)
    expected = unroll(name, theirs, steps, graph)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        torch.testing.assert_close(unroll(name, twin, steps, graph), expected)
    single = copy.deepcopy(ours).float()
    torch.testing.assert_close(unroll(name, single, steps, graph), expected.float(), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu", torch.bfloat16):
        half = unroll(name, ours.float(), steps, graph)
    half.sum().backward()
    assert (half - expected).abs().mean() < 0.03 * expected.abs().max()


@pytest.mark.parametrize("name", CELLS)
def test_results_can_be_viewed_and_changed_in_place(name):
    layer, _ = pair(name, SAME[name][0])
    out = layer(inputs(name, layer, 2)[0], *graph_for(name, layer))
    out = out[0] if isinstance(out, tuple) else out
    out.view(-1).relu_().sum().backward()
    assert any(parameter.grad.any() for parameter in layer.parameters())


def test_a_cached_cell_notices_another_graph():
    cached, plain, x = dropin.TGCN(3, 5, cached=True), pygt.recurrent.TGCN(3, 5), make_leaf(NODES, 3)
    plain.load_state_dict(cached.state_dict())
    cached(x, *make_edge_case_graph())
    torch.testing.assert_close(cached(x, make_ring(NODES)), plain(x, make_ring(NODES)))


@parametrize_backends
@pytest.mark.parametrize(("width", "layers"), [(5, 3), (1, 1), (1, 2)])
def test_dygrencoder_takes_its_own_state_back(width, layers):
    ours, theirs = pair("DyGrEncoder", (4, 2, "add", width, layers))
    steps, graph = make_leaf(3, NODES, 3), make_edge_case_graph()
    results = ours(steps[0], *graph)
    torch.testing.assert_close(results, theirs(steps[0], *graph))
    for x in steps[1:]:
        results = ours(x, *graph, *results[1:])
    out, state = theirs.recurrent_layer(torch.stack([theirs.conv_layer(x, *graph) for x in steps]))
    for actual, expected in zip(results, (out[-1], *state), strict=True):
        assert_same_function(actual, expected.squeeze(), [steps])


@pytest.mark.parametrize(("nodes", "channels"), [(26, 14), (6, 6), (4, 6)])
def test_evolvegcnh_takes_the_sizes_that_crash_pygt(nodes, channels):
    ours, theirs = pair("EvolveGCNH", (nodes, channels))
    x = make_leaf(nodes, channels)
    direction = theirs.pooling_layer.select.weight[0]
    scores = (x @ direction / direction.norm()).tanh()
    top = scores.argsort(descending=True)[[min(place, nodes - 1) for place in range(channels)]]
    weight = theirs.recurrent_layer((x * scores[:, None])[None, top], theirs.initial_weight)[1][0]
    assert_same_function(ours(x, make_ring(nodes)), theirs.conv_layer(weight, x, make_ring(nodes)), [x])


@pytest.mark.parametrize("nodes", [12, 2048])
def test_evolvegcnh_breaks_saturated_ties_as_pygt_does(nodes):
    ours, theirs = pair("EvolveGCNH", (nodes, 3))
    x = 100 * torch.randn(nodes, 3)
    torch.testing.assert_close(ours(x, make_ring(nodes)), theirs(x, make_ring(nodes)))


@parametrize_backends
@pytest.mark.parametrize("name", ["EvolveGCNO", "EvolveGCNH"])
@pytest.mark.parametrize(("retain", "update"), [(False, False), (False, True), (True, True), (True, False)])
def test_evolvegcn_trains_for_several_epochs_without_a_reset(name, retain, update):
    ours, theirs = pair(name, SAME[name][0])
    steps = inputs(name, ours).detach()
    for layer in (ours, theirs):
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
        for _ in range(3):
            unroll(name, layer, steps, make_edge_case_graph()).square().mean().backward(retain_graph=retain)
            if update:
                optimizer.step()
            if layer is theirs and (update or not retain):
                layer.weight = layer.weight.detach()
    torch.testing.assert_close(*([parameter.grad for parameter in layer.parameters()] for layer in (ours, theirs)))
    ours.reinitialize_weight()
    theirs.reinitialize_weight()
    torch.testing.assert_close(ours(steps[0], make_ring(NODES)), theirs(steps[0], make_ring(NODES)))


@pytest.mark.parametrize("name", ["EvolveGCNO", "EvolveGCNH"])
def test_scripts_may_change_the_evolving_weight_in_place(name):
    ours, theirs = pair(name, SAME[name][0])
    x = make_leaf(NODES, 3)
    for layer in (ours, theirs):
        layer(x, make_ring(NODES))
        layer.weight.detach_()
        layer.weight.data = 2 * layer.weight.data
    assert_same_function(ours(x, make_ring(NODES)), theirs(x, make_ring(NODES)), [x])


@pytest.mark.parametrize("name", SAME)
def test_the_usual_reset_loop_renews_the_same_weights(name):
    changed = []
    for layer in pair(name, SAME[name][0]):
        before = copy.deepcopy(layer.state_dict())
        layer.apply(lambda module: getattr(module, "reset_parameters", tuple)())
        changed.append([key for key, value in layer.state_dict().items() if not torch.equal(value, before[key])])
    assert changed[0] == changed[1]


def test_one_term_takes_negative_weights():
    ours, theirs = pair("GConvGRU", (3, 5, 1))
    assert_parity("GConvGRU", ours, theirs, inputs("GConvGRU", ours), (make_ring(NODES), torch.randn(2 * NODES)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", [torch.jit.trace, torch.export.export])
def test_a_trace_that_would_freeze_the_graph_is_refused(trace):
    with pytest.raises(RuntimeError, match="A trace would keep this graph"):
        trace(dropin.TGCN(3, 5), (torch.ones(NODES, 3), *make_edge_case_graph()))


def test_mistakes_are_named():
    x, edges = torch.ones(NODES, 3), make_ring(NODES)
    mistakes = {
        r"nodes, 4\], got \[8, 3\]": lambda: dropin.GConvGRU(4, 5, 2)(x, edges),
        r"state of shape \[8, 5\], got \[8, 3\]": lambda: dropin.TGCN(3, 5)(x, edges, None, x),
        "lambda_max.*got -1": lambda: dropin.GCLSTM(3, 5, 2)(x, edges, lambda_max=torch.tensor(-1)),
        "4 periods.*got 2": lambda: dropin.A3TGCN(3, 5, 4)(torch.ones(NODES, 3, 2), edges),
        r"nodes, 3, steps\], got \[8, 3\]": lambda: dropin.A3TGCN(3, 5, 4)(x, edges),
        "both H and C or neither, got only H": lambda: dropin.DyGrEncoder(3, 1, "add", 3, 1)(x, edges, H=x),
        "at most 2 input channels": lambda: dropin.DyGrEncoder(2, 1, "add", 3, 1)(x, edges),
        "graph's 5 nodes, got 8": lambda: dropin.AGCRN(NODES, 3, 5, 2, 3)(x, x[:5]),
        "5 steps or more.*got 4": lambda: dropin.STConv(NODES, 3, 4, 5, 3, 2)(x.expand(1, 4, -1, -1), edges),
        "each of 9 nodes, and got 8": lambda: dropin.STConv(9, 3, 4, 5, 2, 2)(x.expand(1, 4, -1, -1), edges),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
