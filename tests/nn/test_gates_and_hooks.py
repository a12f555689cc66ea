"""Recurrent layers with PyG's and users' convolutions as gates, and hooks on every layer."""

import copy
from functools import partial

import pytest
import torch
import torch_geometric.nn as pyg
from torch.nn.utils import prune
from torch_geometric import EdgeIndex
from torch_geometric.explain import Explainer, PGExplainer
from torch_geometric.explain.algorithm.utils import set_masks
from torch_geometric_temporal.nn import attention as pygt_attention
from torch_geometric_temporal.nn import recurrent as pygt_recurrent

from pyg_st_ext import dropin, nn
from pyg_st_ext.graph import Graph, as_graph
from pyg_st_ext.ops import use_recompute
from tests.helpers import NODES, assert_same_function, make_edge_case_graph, make_leaf, make_ring, randomize_parameters


class EdgeDifferenceConv(pyg.MessagePassing):
    def __init__(self, in_channels, out_channels):
        super().__init__(aggr="max", node_dim=0)
        self.linear = torch.nn.Linear(2 * in_channels, out_channels)

    def forward(self, x, edge_index, edge_weight):
        return self.propagate(edge_index, x=x, edge_weight=edge_weight)

    def message(self, x_i, x_j, edge_weight):
        return edge_weight[:, None] * self.linear(torch.cat([x_i, x_j - x_i], dim=1)).tanh()


# Each convolution, with the arguments that it receives after `edge_index`.
CONVS = {
    "GATv2Conv": (partial(pyg.GATv2Conv, heads=2, concat=False), lambda weight: ()),
    "GATv2Conv with edge_dim": (partial(pyg.GATv2Conv, edge_dim=1), lambda weight: (weight[:, None],)),
    "SAGEConv": (pyg.SAGEConv, lambda weight: ()),
    "GCNConv": (pyg.GCNConv, lambda weight: (weight,)),
    "user's": (EdgeDifferenceConv, lambda weight: (weight,)),
    "AttentionChebConv": (partial(nn.AttentionChebConv, K=2), lambda weight: (weight,)),
}


def step_reference(cell, x, state, *edges):
    """One sample's step, from the equations."""
    h, cell_state = state or [x.new_zeros(len(x), cell.hidden_channels)] * 2
    gates = cell.gates(torch.cat([x, h], dim=1), *edges)
    if isinstance(cell, nn.GraphGRUCell):
        reset, update = gates.sigmoid().chunk(2, dim=1)
        return update * h + (1 - update) * cell.candidate(torch.cat([x, reset * h], dim=1), *edges).tanh(), None
    (i, f, c, o), (w_i, w_f, w_o) = gates.chunk(4, dim=1), cell.peepholes
    cell_state = (f + w_f * cell_state).sigmoid() * cell_state + (i + w_i * cell_state).sigmoid() * c.tanh()
    return (o + w_o * cell_state).sigmoid() * cell_state.tanh(), cell_state


def encode_reference(rnn, x, *edges):
    outputs = []
    for sample in x:
        states = [()] * len(rnn.cells)
        for features in sample:
            for layer, cell in enumerate(rnn.cells):
                states[layer] = step_reference(cell, features, states[layer], *edges)
                features = states[layer][0]
        outputs.append(features)
    return torch.stack(outputs)


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("rnn_class", [nn.GraphGRU, nn.GraphLSTM])
@pytest.mark.parametrize("name", CONVS)
def test_rnn_with_any_convolution_matches_loop_over_samples(name, rnn_class, recompute):
    (conv, select_arguments), (edge_index, weight) = CONVS[name], make_edge_case_graph()
    rnn, x = randomize_parameters(rnn_class(3, 4, conv, num_layers=2)), make_leaf(3, 3, NODES, 3)
    with use_recompute(recompute):
        actual = rnn(x, edge_index, weight)[-1]
    assert_same_function(
        actual, encode_reference(rnn, x, edge_index, *select_arguments(weight)), [x, *rnn.parameters()]
    )


def test_cached_pyg_gates_take_any_batch_size():
    rnn, edge_index = nn.GraphGRU(3, 4, partial(pyg.GCNConv, cached=True)).double(), make_ring(NODES)
    for batch_size in (1, 3, 2):
        x = make_leaf(batch_size, 2, NODES, 3)
        assert_same_function(rnn(x, edge_index)[0], encode_reference(rnn, x, edge_index), [x])


@pytest.mark.slow
def test_compiled_pyg_gates_receive_edge_weights():
    rnn = nn.GraphGRU(3, 4, lambda *widths: torch.compile(pyg.GCNConv(*widths), backend="eager")).double()
    x, edges = make_leaf(2, 2, NODES, 3), make_edge_case_graph()
    assert_same_function(rnn(x, *edges)[0], encode_reference(rnn, x, *edges), [x])


def test_recomputation_updates_batch_norm_of_gates_once():
    rnn = nn.GraphGRU(3, 4, lambda *widths: pyg.GINConv(pyg.MLP([widths[0], 5, widths[1]]))).double()
    x, results = make_leaf(2, 3, NODES, 3), []
    for recompute, module in [(False, copy.deepcopy(rnn)), (True, rnn)]:
        with use_recompute(recompute):
            results.append([torch.autograd.grad(module(x, make_ring(NODES))[0].sum(), x), module.state_dict()])
    torch.testing.assert_close(*results)


def test_lazy_gates_run_on_input_that_is_measured():
    rnn, x = nn.GraphGRU(3, 4, lambda _, width: pyg.SAGEConv(-1, width)), torch.randn(4, 12, 700, 3)
    torch.testing.assert_close(rnn(x, make_ring(700))[0], encode_reference(rnn, x, make_ring(700)))


def test_rnn_measures_bfloat16_input_under_autocast():
    rnn, x = nn.GraphGRU(3, 4, nn.GCNConv), torch.randn(4, 12, 700, 3).bfloat16()
    with torch.autocast("cpu"):
        actual = rnn(x, make_ring(700))[0]
    torch.testing.assert_close(actual.float(), rnn(x.float(), make_ring(700))[0], rtol=0, atol=0.05)


@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
def test_propagate_hook_of_gated_conv_matches_pyg(aggr):
    conv, peer = nn.GatedGraphConv(4, 2, aggr).double(), pyg.GatedGraphConv(4, 2, aggr).double()
    peer.load_state_dict(conv.state_dict())
    for module in (conv, peer):
        module.register_propagate_forward_hook(lambda _module, _inputs, output: -2 * output)
    x, edges = make_leaf(NODES, 4), make_edge_case_graph()
    assert_same_function(conv(x, *edges), peer(x, *edges), [x])


def test_explainer_mask_applies_to_every_sample_of_pyg_gates():
    rnn, x, edge_index = nn.GraphGRU(3, 4, pyg.SAGEConv).double(), make_leaf(2, 3, NODES, 3), make_ring(NODES)
    mask = make_leaf(2 * NODES)
    set_masks(rnn, mask, edge_index)
    assert_same_function(rnn(x, edge_index)[0], encode_reference(rnn, x, edge_index), [x, mask])


def test_cell_rejects_gates_of_wrong_width():
    with pytest.raises(ValueError, match="GATv2Conv to return 8 channels, got 16"):
        nn.GraphGRUCell(3, 4, partial(pyg.GATv2Conv, heads=2))(torch.ones(NODES, 3), make_ring(NODES))


@pytest.mark.parametrize("rnn_class", [nn.GraphGRU, nn.GraphLSTM])
@pytest.mark.parametrize("module", ["cells.0", "cells.0.gates"])
def test_forward_and_backward_hooks_fire_at_every_step(rnn_class, module):
    rnn, x = rnn_class(3, 4, partial(nn.ChebConv, K=2)).double(), make_leaf(2, 5, NODES, 3)
    expected, calls = rnn(x, make_ring(NODES))[0], []
    rnn.get_submodule(module).register_forward_hook(lambda *_: calls.append("forward"))
    rnn.get_submodule(module).register_full_backward_hook(lambda *_: calls.append("backward"))
    assert_same_function(rnn(x, make_ring(NODES))[0], expected, [x, *rnn.parameters()])
    assert calls == ["forward"] * 5 + ["backward"] * 5


def test_rnn_calls_forward_of_subclasses():
    class DoubledConv(nn.GCNConv):
        def forward(self, x, edge_index):
            return 2 * super().forward(x, edge_index)

    class NegatedCell(nn.GraphGRUCell):
        def forward(self, *args):
            return -super().forward(*args)

    class NegatedGRU(nn.GraphGRU):
        cell = NegatedCell

    rnn, x = NegatedGRU(3, 4, DoubledConv).double(), make_leaf(2, 1, NODES, 3)
    assert_same_function(rnn(x, make_ring(NODES))[0], -encode_reference(rnn, x, make_ring(NODES)), [x])


@pytest.mark.parametrize("nodes", [NODES, 1100])
def test_propagate_hook_that_changes_output_matches_pyg(nodes):
    ours, theirs, x = nn.GCNConv(32, 32).double(), pyg.GCNConv(32, 32).double(), make_leaf(nodes, 32)
    theirs.lin.weight.data = torch.eye(32).double()
    ours.weight.data = torch.eye(32).double()[None]
    for conv in (ours, theirs):
        conv.register_propagate_forward_hook(lambda module, inputs, out: out.tanh())
    assert_same_function(ours(x, make_ring(nodes)), theirs(x, make_ring(nodes)), [x])


# The constructor's arguments, and the input's shape for N nodes.
DROPINS = {
    "GConvGRU": (lambda n: (4, 32, 2), lambda n: (n, 4)),
    "GConvLSTM": (lambda n: (4, 32, 2), lambda n: (n, 4)),
    "GCLSTM": (lambda n: (4, 32, 2), lambda n: (n, 4)),
    "TGCN": (lambda n: (4, 32), lambda n: (n, 4)),
    "A3TGCN": (lambda n: (4, 32, 3), lambda n: (n, 4, 3)),
    "STConv": (lambda n: (n, 4, 8, 8, 2, 2), lambda n: (2, 4, n, 4)),
    "DyGrEncoder": (lambda n: (4, 2, "mean", 32, 1), lambda n: (n, 4)),
    "EvolveGCNO": (lambda n: (4,), lambda n: (n, 4)),
}


def make_dropin_pair(name, nodes):
    theirs = getattr(pygt_attention if name == "STConv" else pygt_recurrent, name)(*DROPINS[name][0](nodes))
    ours = getattr(dropin, name)(*DROPINS[name][0](nodes))
    ours.load_state_dict(randomize_parameters(theirs).float().state_dict())
    return ours, theirs


def run_dropin(layer, x, nodes):
    getattr(layer, "reinitialize_weight", tuple)()
    state = [x[:, :1].expand(-1, 32).sin()] if "LSTM" in type(layer).__name__ else []
    out = layer(x, make_ring(nodes), torch.linspace(1, 2, 2 * nodes), *state)
    return out[0] if isinstance(out, tuple) else out


@pytest.mark.parametrize("nodes", [NODES, 1100])
@pytest.mark.parametrize("name", DROPINS)
def test_pruned_dropin_trains_like_pygt(name, nodes):
    x, results = torch.randn(DROPINS[name][1](nodes)), []
    for layer in make_dropin_pair(name, nodes):
        for module in list(layer.modules()):
            for key, parameter in list(module.named_parameters(recurse=False)):
                if key.startswith("weight") and parameter.dim() > 1:
                    prune.l1_unstructured(module, key, 0.5)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            out = run_dropin(layer, x, nodes)
            (out - 1).square().mean().backward()
            optimizer.step()
        results.append(out)
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("change", ["hook", "flow"])
@pytest.mark.parametrize("name", ["GConvGRU", "GConvLSTM", "GCLSTM", "TGCN", "A3TGCN", "STConv"])
def test_customized_convolution_of_dropin_matches_pygt(name, change):
    x, (ours, theirs) = torch.randn(DROPINS[name][1](NODES), requires_grad=True), make_dropin_pair(name, NODES)
    original = run_dropin(ours, x, NODES)
    path = next(path for path, module in theirs.named_modules() if isinstance(module, pyg.MessagePassing))
    for conv in (ours.get_submodule(path), theirs.get_submodule(path)):
        if change == "hook":
            conv.register_propagate_forward_hook(lambda module, inputs, out: 3 * out.tanh())
        else:
            conv.flow = "target_to_source"
    assert_same_function(run_dropin(ours, x, NODES), run_dropin(theirs, x, NODES), [x], tolerance=1e-4)
    assert not torch.allclose(run_dropin(ours, x, NODES), original)


@pytest.mark.parametrize("nodes", [NODES, 1100])
@pytest.mark.parametrize(
    "build",
    [
        partial(dropin.GConvGRU, 3, 4, 2),
        partial(dropin.TGCN, 3, 4),
        partial(dropin.DCRNN, 3, 4, 2),
        partial(dropin.EvolveGCNO, 3),
        partial(nn.ChebConv, 3, 4, 2),
    ],
    ids=lambda build: build.func.__name__,
)
def test_pgexplainer_finds_edges_into_explained_node(build, nodes):
    layer, x, edge_index = build(), torch.randn(nodes, 3), make_ring(nodes)
    config = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    explainer = Explainer(layer, PGExplainer(epochs=2), "phenomenon", config, edge_mask_type="object")
    target = layer(x, edge_index).detach()
    for epoch in range(2):
        explainer.algorithm.train(epoch, layer, x, edge_index, target=target, index=4)
    mask = explainer(x, edge_index, target=target, index=4).edge_mask
    assert (mask[edge_index[1] == 4] > 0).all()


def test_conv_rejects_reversed_flow():
    cell = nn.GraphGRUCell(3, 4, nn.GCNConv)
    cell.gates.flow = "target_to_source"
    with pytest.raises(ValueError, match="flow='source_to_target', got 'target_to_source'"):
        cell(torch.ones(NODES, 3), make_ring(NODES))


@pytest.mark.parametrize("through_graph", [False, True])
def test_weights_that_require_grad_after_graph_construction_get_gradient(through_graph):
    conv, x, (edge_index, weight) = nn.DiffusionConv(3, 4, 2).double(), make_leaf(NODES, 3), make_edge_case_graph()
    graph = Graph(edge_index, weight, NODES)
    conv(x, graph), copy.deepcopy(conv).float()(x.float(), graph)
    weight = (graph.edge_weight if through_graph else weight).requires_grad_()
    assert_same_function(conv(x, graph), conv(x, edge_index, weight), [weight])
    assert_same_function(copy.deepcopy(conv).float()(x.float(), graph).double(), conv(x, graph), [weight], 1e-5)


def test_edge_index_size_includes_isolated_last_nodes():
    edge_index = EdgeIndex(make_ring(5), sparse_size=(7, 7))
    assert Graph(edge_index).num_nodes == as_graph(edge_index).num_nodes == 7
    assert nn.AttentionChebConv(2, 2, 2).pairs(edge_index).num_targets == 7
    with pytest.raises(ValueError, match="7 nodes of the EdgeIndex's sparse_size, got 5"):
        nn.GCNConv(2, 2)(torch.ones(5, 2), edge_index)
