"""The drop-in classes that compute their papers' equations, against dense references."""

import pytest
import torch
import torch_geometric_temporal.nn as pygt
from torch_geometric.data import Batch, Data

from pyg_st_ext import dropin
from tests import translate
from tests.helpers import (
    NODES,
    OpRecorder,
    assert_same_function,
    make_dynamic_graph,
    make_edge_case_graph,
    make_leaf,
    make_ring,
    parametrize_backends,
    randomize_parameters,
    to_dense_adjacency,
)
from tests.reference import astgcn, dcrnn
from tests.reference import dropin as reference

ARGUMENTS = {
    "DCRNN": (3, 5, 2),
    "BatchedDCRNN": (3, 5, 2),
    "ChebConvAttention": (3, 5, 2),
    "ASTGCN": (2, 3, 3, 4, 5, 2, 3, 6, NODES),
    "MSTGCN": (2, 3, 3, 4, 5, 2, 3, 6),
}


def theirs_named(name):
    return getattr(pygt.recurrent, name, None) or getattr(pygt.attention, name)


@parametrize_backends
@pytest.mark.parametrize("learned", [False, True])
def test_the_dcrnn_cells(learned):
    cell, batched = randomize_parameters(dropin.DCRNN(3, 16, 4)), dropin.BatchedDCRNN(3, 16, 4).double()
    batched.cell = cell.cell
    x, (edge_index, weight) = make_leaf(2, 3, NODES, 3), make_edge_case_graph()
    adjacency, expected, stepped = to_dense_adjacency(edge_index, weight.requires_grad_(learned)), [None], [None]
    for step in x.unbind(1):
        expected.append(dcrnn.dcgru_cell(step, expected[-1], adjacency, translate.convert_gru_cell(cell.cell)))
        stepped.append(cell(step, edge_index, weight, stepped[-1]))
    for actual in (torch.stack(stepped[1:], dim=1), batched(x, edge_index, weight)):
        assert_same_function(actual, torch.stack(expected[1:], dim=1), [x, weight, *cell.parameters()])


def test_the_inputs_that_crash_pygts_dcrnn_work():
    edge_index, x = torch.tensor([[0, 0, 1, 2], [1, 1, 2, 3]]), make_leaf(1, 2, 5, 3)
    for weight in (None, torch.tensor([1.0, 0, 0, 2])):
        layer = dropin.BatchedDCRNN(3, 4, 3, bias=False)
        out = layer(x, edge_index, weight)
        assert out.isfinite().all()
        assert torch.autograd.grad(out.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("normalization", [None, "sym", "rw"])
def test_the_attention_convolution(normalization):
    layer = randomize_parameters(dropin.ChebConvAttention(3, 5, 4, normalization, aggr="add"))
    x, attention, (edge_index, weight) = make_leaf(2, NODES, 3), make_leaf(2, NODES, NODES), make_edge_case_graph()
    polynomials = reference.chebyshev_polynomials(to_dense_adjacency(edge_index, weight), 4, normalization)
    expected = astgcn.graph_conv(x[..., None], polynomials, attention, layer.conv.weight)[..., 0] + layer.conv.bias
    pairs = layer.conv.pairs(edge_index, NODES)
    for given in (attention, attention[:, pairs.source, pairs.target]):
        assert_same_function(layer(x, edge_index, given, weight), expected, [x, attention, *layer.parameters()])


@pytest.mark.parametrize("lambdas", [None, [3.0, 5.0]])
def test_the_attention_convolution_has_an_eigenvalue_for_each_graph_of_a_batch(lambdas):
    layer, x, attention = (
        randomize_parameters(dropin.ChebConvAttention(3, 5, 3)),
        make_leaf(2, 13, 3),
        make_leaf(2, 13, 13),
    )
    graphs = [Data(edge_index=make_ring(nodes), edge_attr=torch.rand(2 * nodes), num_nodes=nodes) for nodes in (5, 8)]
    expected = [
        layer(x[:, part], graph.edge_index, attention[:, part, part], graph.edge_attr, lambda_max=lambda_max)
        for graph, part, lambda_max in zip(graphs, (slice(5), slice(5, 13)), lambdas or [None] * 2, strict=True)
    ]
    batch = Batch.from_data_list(graphs)
    actual = layer(x, batch.edge_index, attention, batch.edge_attr, batch.batch, lambdas and torch.tensor(lambdas))
    assert_same_function(actual, torch.cat(expected, dim=1), [x, attention])


def branch_parameters(model):
    head = model.branch.head
    blocks = [
        translate.convert_astgcn_block(block, None, False) | {"b_theta": block.graph_conv.bias}
        for block in model.branch.blocks
    ]
    return {"blocks": blocks, "Wo": head.weight.view(len(head.bias), -1, 5), "bo": head.bias}


@pytest.mark.parametrize("changing", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("MSTGCN", ()), ("ASTGCN", ()), ("ASTGCN", ("sym", False)), ("ASTGCN", ("rw",))]
)
def test_the_whole_models(name, options, changing):
    model, x = randomize_parameters(getattr(dropin, name)(*ARGUMENTS[name], *options)), make_leaf(2, NODES, 3, 6)
    before = dict(model.named_parameters())
    graph = make_dynamic_graph(6)[:2] if changing else make_edge_case_graph()
    adjacency = list(map(to_dense_adjacency, *graph)) if changing else to_dense_adjacency(*graph)
    expected = getattr(reference, name.lower())(x, adjacency, branch_parameters(model), 2, *options[:1])
    assert_same_function(model(x, *graph), expected, [x, *model.parameters()], tolerance=1e-8)
    assert dict(model.named_parameters()).keys() == before.keys()
    with pytest.raises(ValueError, match=r"\[2, 8, 3, 6\], got \[2, 8, 3, 5\]"):
        model(x[..., 1:], *graph)


def test_astgcn_holds_nothing_per_pair_of_nodes():
    nodes = 2000
    model = dropin.ASTGCN(2, 1, 3, 8, 8, 1, 3, 6, nodes, "sym")
    with OpRecorder() as recorder:
        model(torch.randn(1, nodes, 1, 6), make_ring(nodes)).sum().backward()
    assert max(recorder.max_numel, *map(torch.numel, model.parameters())) < nodes * nodes / 10


@pytest.mark.parametrize("name", ARGUMENTS)
def test_pygts_weights_are_refused_with_the_reason_and_our_own_load(name):
    ours, twin, theirs = (
        torch.nn.ModuleDict({"head": torch.nn.Linear(2, 2), "layer": kind(*ARGUMENTS[name])})
        for kind in (getattr(dropin, name), getattr(dropin, name), theirs_named(name))
    )
    for strict in (True, False):
        with pytest.raises(RuntimeError, match=f"trained with PyG-T's {name}, which .*Train it anew"):
            ours.load_state_dict(theirs.state_dict(), strict)
    twin.load_state_dict(ours.state_dict())
    torch.testing.assert_close(twin.state_dict(), ours.state_dict())


@pytest.mark.parametrize("name", ["DCRNN", "BatchedDCRNN", "ChebConvAttention"])
def test_pygts_weights_load_where_the_function_is_the_same(name):
    ours, theirs = getattr(dropin, name)(3, 5, 1), randomize_parameters(theirs_named(name)(3, 5, 1)).float()
    state = theirs.state_dict()
    ours.load_state_dict(state)
    assert state.keys() == theirs.state_dict().keys()
    x, weight = torch.randn(2, 4, NODES, 3, requires_grad=True), torch.rand(2 * NODES)
    arguments = {
        "DCRNN": (x[0, 0], make_ring(NODES), weight, torch.randn(NODES, 5)),
        "BatchedDCRNN": (x, make_ring(NODES), weight),
        "ChebConvAttention": (x[0], make_ring(NODES), torch.rand(4, NODES, NODES), weight, None, 3.0),
    }[name]
    assert_same_function(ours(*arguments), theirs(*arguments), [x], tolerance=1e-5)
