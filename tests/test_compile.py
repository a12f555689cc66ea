"""`torch.compile(fullgraph=True)` on a prepared graph."""

import shutil
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

from pyg_st_ext import SnapshotModel, build_model, dropin, nn
from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import use_recompute
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_ring,
    make_signal,
    randomize_parameters,
)
from tests.models.registered import EXAMPLES, build_variant, make_series

pytestmark = pytest.mark.slow

LAYERS = {
    "DiffusionConv": partial(nn.DiffusionConv, 3, 4, 3),
    "ChebConv": partial(nn.ChebConv, 3, 4, 3),
    "GCNConv": partial(nn.GCNConv, 3, 4),
    "AttentionChebConv": partial(nn.AttentionChebConv, 3, 4, 3),
    "LocalizedSTConv": partial(nn.LocalizedSTConv, 3, 4, 2, weighted=True),
    "GatedGraphConv": partial(nn.GatedGraphConv, 4, 1),
    "GatedGraphConv max": partial(nn.GatedGraphConv, 4, 1, "max"),
    "EvolvingConv": partial(nn.EvolvingConv, 3, 4, "H"),
    "GraphGRUCell": partial(nn.GraphGRUCell, 3, 4, partial(nn.DiffusionConv, K=2)),
    "GraphLSTMCell": partial(nn.GraphLSTMCell, 3, 4, partial(nn.ChebConv, K=2)),
    "GConvGRU": partial(dropin.GConvGRU, 3, 4, 2),
    "GConvLSTM": partial(dropin.GConvLSTM, 3, 4, 2),
    "GCLSTM": partial(dropin.GCLSTM, 3, 4, 2),
    "TGCN": partial(dropin.TGCN, 3, 4),
    "DyGrEncoder": partial(dropin.DyGrEncoder, 3, 1, "mean", 4, 1),
    "EvolveGCNO": partial(dropin.EvolveGCNO, 3),
    "EvolveGCNH": partial(dropin.EvolveGCNH, NODES, 3),
    "STConv": partial(dropin.STConv, NODES, 3, 4, 4, 2, 2),
    "DCRNN": partial(dropin.DCRNN, 3, 4, 2),
    "BatchedDCRNN": partial(dropin.BatchedDCRNN, 3, 4, 2),
    "A3TGCN": partial(dropin.A3TGCN, NODES, 4, 3),
    "ASTGCN": partial(dropin.ASTGCN, 1, 3, 2, 4, 4, 1, 2, 3, NODES),
}


@pytest.fixture(autouse=True)
def reset_compiler():
    torch.compiler.reset()
    # The tests take several gradients of one result.
    with torch._functorch.config.patch(donated_buffer=False):
        yield


def compile_module(module, backend="aot_eager"):
    """`aot_eager` captures both passes like the default backend, but needs no C++ compiler and far less time."""
    return torch.compile(module, fullgraph=True, backend=backend)


def get_first_output(out):
    return out[0] if isinstance(out, tuple) else out


def assert_compiles(layer, *inputs, extra_inputs=(), backend="aot_eager"):
    results = []
    for module in (compile_module(layer, backend), layer):
        getattr(layer, "reinitialize_weight", tuple)()
        results.append(get_first_output(module(*inputs)))
    assert_same_function(*results, [inputs[0], *extra_inputs, *layer.parameters()])


@pytest.mark.parametrize("name", LAYERS)
def test_compiled_layer_matches_eager(name):
    shape = {"A3TGCN": (NODES, NODES, 3), "ASTGCN": (2, NODES, 3, 3)}.get(name, (2, 3, NODES, 3))
    assert_compiles(randomize_parameters(LAYERS[name]()), make_leaf(*shape), Graph(*make_edge_case_graph(), NODES))


@pytest.mark.parametrize("name", ["DiffusionConv", "ChebConv", "GCNConv"])
def test_compiled_layer_with_learned_edge_weights_matches_eager(name):
    edge_index, weight = make_edge_case_graph()
    graph = Graph(edge_index, weight.requires_grad_(), NODES)
    assert_compiles(randomize_parameters(LAYERS[name]()), make_leaf(2, NODES, 3), graph, extra_inputs=[weight])


def test_compiled_layer_uses_per_call_edge_weight_and_lambda_max():
    layer, x, graph = randomize_parameters(dropin.GConvGRU(3, 4, 2)), make_leaf(NODES, 3), Graph(make_ring(NODES))
    compiled = compile_module(layer)
    for _ in range(2):
        graph_args = graph, torch.rand(2 * NODES), None, 2 + torch.rand(())
        assert_same_function(compiled(x, *graph_args), layer(x, *graph_args), [x])


def test_compiled_graph_attention_matches_eager():
    x = make_leaf(2, NODES, 4)
    assert_compiles(nn.GraphAttention(4, 2, hops=2), x, x.cos(), x.sin(), Graph(*make_edge_case_graph(), NODES))


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "average"])
def test_compiled_model_matches_eager(name):
    options = {"num_layers": 1} if " " not in name and "num_layers" in EXAMPLES[name].get_option_names() else {}
    assert_compiles(
        randomize_parameters(build_variant(build_model, name, make_series(), 2, 2, **options), 0.1).eval(),
        make_leaf(2, 2, NODES, 3),
    )


@pytest.mark.parametrize("name", ["dcrnn", "astgcn", "stsgcn", "dgcn", "ccrnn", "stgcn", "agcrn", "gcrn", "dygrae"])
def test_compiled_model_with_recomputation_matches_eager(name):
    options = {"num_layers": 1} if "num_layers" in EXAMPLES[name].get_option_names() else {}
    with use_recompute(True):
        assert_compiles(
            randomize_parameters(build_model(name, make_series(), 2, 1, **options), 0.1).eval(),
            make_leaf(10, 2, NODES, 3),
        )


def test_compiled_agcrn_uses_neighbors_from_loaded_state_dict():
    model, other = (
        randomize_parameters(build_model("agcrn", make_series(), 1, 1, nearest=2, num_layers=1)).eval()
        for _ in range(2)
    )
    compiled, x = compile_module(model), make_leaf(2, 1, NODES, 3)
    compiled(x)
    model.load_state_dict(other.state_dict())
    torch.testing.assert_close(compiled(x), other(x))


def test_compiled_snapshot_model_matches_eager():
    model = randomize_parameters(SnapshotModel("tgcn", make_signal((2,))))
    assert_compiles(model, make_leaf(NODES, 2), Graph(*make_edge_case_graph(), NODES))
    assert_compiles(
        model, make_leaf(2 * NODES, 2), Graph(torch.cat([make_ring(NODES), NODES + make_ring(NODES)], dim=1))
    )


def test_compiled_layer_matches_eager_after_graph_and_batch_size_change():
    layer = randomize_parameters(nn.AttentionChebConv(3, 4, 2))
    compiled = compile_module(layer)
    for batch_size in (2, 3, 4):
        graph, x = Graph(make_ring(NODES), torch.rand(2 * NODES)), make_leaf(batch_size, NODES, 3)
        attention = make_leaf(batch_size, 3 * NODES)
        assert_same_function(compiled(x, graph, None, attention), layer(x, graph, None, attention), [x, attention])


def test_edge_tensors_raise_with_fullgraph_and_work_with_graph_breaks():
    layer, x, (edge_index, weight) = (
        randomize_parameters(nn.ChebConv(3, 4, 2)),
        make_leaf(NODES, 3),
        make_edge_case_graph(),
    )
    with pytest.raises(Exception, match=r"Pass a Graph\(edge_index"):
        compile_module(layer)(x, edge_index, weight)
    torch.compiler.reset()
    with_breaks = torch.compile(layer, backend="aot_eager")
    for _ in range(2):
        weight[0] += 1
        assert_same_function(with_breaks(x, edge_index, weight), layer(x, edge_index, weight), [x])


@pytest.mark.skipif(not shutil.which("g++"), reason="the default backend needs a C++ compiler")
def test_inductor_backend_matches_eager():
    layer, x, attention = (
        randomize_parameters(nn.AttentionChebConv(3, 4, 2)),
        make_leaf(2, NODES, 3),
        make_leaf(2, 3 * NODES),
    )
    assert_compiles(layer, x, Graph(make_ring(NODES)), None, attention, extra_inputs=[attention], backend="inductor")


@pytest.mark.parametrize(
    "name", ["DiffusionConv", "AttentionChebConv", "LocalizedSTConv", "GraphGRUCell", "GConvLSTM", "TGCN"]
)
def test_new_graph_needs_no_recompilation(name):
    layer, x = randomize_parameters(LAYERS[name]()), make_leaf(2, 3, NODES, 3)
    counter = CompileCounterWithBackend("aot_eager")
    compiled_layer = torch.compile(layer, fullgraph=True, backend=counter)

    def count_compilations(reach):
        graph = Graph(torch.randperm(NODES)[make_ring(NODES, reach)], torch.rand(reach * NODES, dtype=torch.float64))
        outputs = [tree_leaves(module(x, graph))[0] for module in (compiled_layer, layer)]
        assert_same_function(*outputs, [x, *layer.parameters()])
        return counter.frame_count

    # The second edge count makes the sizes dynamic, as for any tensor.
    assert [count_compilations(reach) for reach in (1, 1, 1, 2, 3, 3)] == [1, 1, 1, 2, 2, 2]
