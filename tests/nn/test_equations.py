"""Each operator against its dense reference, in values and in every gradient."""

from functools import partial

import pytest
import torch
import torch_geometric

from pyg_st_ext.graph import Graph
from pyg_st_ext.nn import AttentionChebConv, ChebConv, DiffusionConv, GraphGRUCell, LocalizedSTConv
from tests import translate
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_undirected_graph,
    parametrize_backends,
    randomize_parameters,
    to_dense_adjacency,
    to_dense_matrix,
)
from tests.reference import astgcn, chebyshev, dcrnn, stsgcn

pytestmark = parametrize_backends

# Small channel counts, large ones and learned edge weights use different code paths.
parametrize_channels = pytest.mark.parametrize("channels", [3, 17])
parametrize_learned = pytest.mark.parametrize("learned", [False, True])
parametrize_graphs = pytest.mark.parametrize("graph", [make_edge_case_graph, make_undirected_graph])


def make_graph_and_adjacency(learned, graph=make_edge_case_graph):
    edge_index, weight = graph()
    return edge_index, weight.requires_grad_(learned), to_dense_adjacency(edge_index, weight)


@parametrize_channels
@parametrize_learned
@parametrize_graphs
@pytest.mark.parametrize(("K", "batch_shape", "bias"), [(1, (2,), True), (2, (), False), (4, (2, 3), True)])
def test_diffusion_conv_matches_reference(channels, learned, graph, K, batch_shape, bias):
    edge_index, weight, W = make_graph_and_adjacency(learned and K > 1, graph)
    conv, x = randomize_parameters(DiffusionConv(channels, 4, K, bias)), make_leaf(*batch_shape, NODES, channels)
    expected = dcrnn.diffusion_conv(x, W, translate.convert_diffusion_weight(conv), conv.bias)
    assert_same_function(conv(x, edge_index, weight), expected, [x, weight, *conv.parameters()])


@parametrize_channels
@parametrize_learned
@pytest.mark.parametrize("normalization", ["sym", "rw", None])
@pytest.mark.parametrize("lambda_max", [None, 2.5])
def test_cheb_conv_matches_reference(channels, learned, normalization, lambda_max):
    edge_index, weight, W = make_graph_and_adjacency(learned)
    conv, x = (
        randomize_parameters(ChebConv(channels, 4, 4, normalization, lambda_max=lambda_max)),
        make_leaf(2, NODES, channels),
    )
    expected = chebyshev.cheb_conv(x, W, conv.weight, conv.bias, normalization, lambda_max)
    assert_same_function(conv(x, edge_index, weight), expected, [x, weight, *conv.parameters()])


@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_cheb_conv_matches_pyg(normalization):
    edge_index, weight = make_edge_case_graph()
    pyg_conv, conv = (
        randomize_parameters(torch_geometric.nn.ChebConv(3, 4, 3, normalization)),
        ChebConv(3, 4, 3, normalization),
    )
    state = {"weight": torch.stack([linear.weight.T for linear in pyg_conv.lins]), "bias": pyg_conv.bias}
    conv.double().load_state_dict(state)
    x = make_leaf(NODES, 3)
    assert_same_function(conv(x, edge_index, weight), pyg_conv(x, edge_index, weight), [x])


@parametrize_channels
@parametrize_learned
@pytest.mark.parametrize("recursion", ["matrix", "elementwise"])
@pytest.mark.parametrize(("K", "attention_batch_shape"), [(1, (2,)), (3, (2,)), (4, (2,)), (3, ()), (3, None)])
def test_attention_cheb_conv_matches_reference(channels, learned, recursion, K, attention_batch_shape):
    edge_index, weight, W = make_graph_and_adjacency(learned and K > 1)
    conv, x = (
        randomize_parameters(AttentionChebConv(channels, 4, K, recursion=recursion)),
        make_leaf(2, 3, NODES, channels),
    )
    pairs = conv.pairs(edge_index, NODES)
    attention = (
        torch.ones(pairs.num_entries).double()
        if attention_batch_shape is None
        else make_leaf(*attention_batch_shape, pairs.num_entries)
    )
    polynomials = astgcn.chebyshev_polynomials(W, K, recursion == "elementwise")
    S = to_dense_matrix(pairs, attention).mT.expand(2, -1, -1)
    expected = astgcn.graph_conv(x.permute(0, 2, 3, 1), polynomials, S, conv.weight).permute(0, 3, 1, 2) + conv.bias
    out = conv(x, edge_index, weight, attention=None if attention_batch_shape is None else attention)
    assert_same_function(out, expected, [x, weight, attention, *conv.parameters()])


@pytest.mark.parametrize("activation", ["glu", "relu"])
@pytest.mark.parametrize(
    ("num_convs", "num_windows", "masked", "weighted"),
    [(3, 3, True, False), (1, None, True, True), (2, None, False, True)],
)
def test_localized_conv_matches_reference(activation, num_convs, num_windows, masked, weighted):
    edge_index, weight, W = make_graph_and_adjacency(weighted)
    graph = Graph(edge_index, num_nodes=NODES) if masked else None
    conv = LocalizedSTConv(3, 4, num_convs, activation, num_windows=num_windows, graph=graph, weighted=weighted)
    conv, x = randomize_parameters(conv), make_leaf(2, 5, NODES, 3)
    parameters = {"modules": translate.convert_localized_modules(conv)}
    expected = stsgcn.layer(x, W, parameters, translate.convert_localized_mask(conv.mask), activation, weighted)
    assert_same_function(conv(x, edge_index, weight), expected, [x, weight, *conv.parameters()])
    torch.testing.assert_close(conv(x[0], edge_index, weight), expected[0])


@parametrize_channels
@parametrize_learned
@pytest.mark.parametrize("with_state", [False, True])
def test_gru_cell_matches_reference(channels, learned, with_state):
    edge_index, weight, W = make_graph_and_adjacency(learned)
    cell = randomize_parameters(GraphGRUCell(2, channels, partial(DiffusionConv, K=3)))
    x, h = make_leaf(2, NODES, 2), make_leaf(2, NODES, channels) if with_state else None
    expected = dcrnn.dcgru_cell(x, h, W, translate.convert_gru_cell(cell))
    assert_same_function(cell(x, edge_index, weight, h), expected, [x, weight, *cell.parameters(), *[h] * with_state])


def test_gru_cell_with_cheb_conv_matches_gru_equations():
    edge_index, weight = make_edge_case_graph()
    cell, x, h = (
        randomize_parameters(GraphGRUCell(2, 17, partial(ChebConv, K=3))),
        make_leaf(NODES, 2),
        make_leaf(NODES, 17),
    )
    r, u = cell.gates(torch.cat([x, h], 1), edge_index, weight).sigmoid().chunk(2, 1)
    expected = u * h + (1 - u) * cell.candidate(torch.cat([x, r * h], 1), edge_index, weight).tanh()
    assert_same_function(cell(x, edge_index, weight, h), expected, [x, h, *cell.parameters()])
