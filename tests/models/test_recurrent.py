"""The recurrent models against their dense references, in values and in every gradient."""

import numpy as np
import pytest
import torch

from pyg_st_ext import Forecaster, GraphSeries, build_model
from pyg_st_ext.data import simulate_traffic
from pyg_st_ext.graph import Graph, generate_graph
from pyg_st_ext.models import A3TGCN, AGCRN, CCRNN, GCRN, TGCN, GConvGRU, GConvLSTM, agcrn
from pyg_st_ext.nn import CoupledConv, CoupledGraphs, use_chunk_size
from pyg_st_ext.nn.conv import coupled_conv
from tests import translate_recurrent as translate
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_random_model,
    parametrize_backends,
    randomize_parameters,
    to_dense_adjacency,
)
from tests.reference import agcrn as dense_agcrn
from tests.reference import ccrnn, recurrent

pytestmark = parametrize_backends


def assert_matches_reference(model, reference, learned, **options):
    x, (edge_index, weight) = make_leaf(2, 4, NODES, 3), make_edge_case_graph()
    expected = reference(
        x,
        to_dense_adjacency(edge_index, weight.requires_grad_(learned)),
        translate.convert_recurrent_model(model),
        3,
        **options,
    )
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()])


parametrize_learned = pytest.mark.parametrize("learned", [False, True])


@parametrize_learned
@pytest.mark.parametrize("cell_type", ["factorised", "coupled"])
@pytest.mark.parametrize(("model_class", "reference"), [(TGCN, recurrent.tgcn), (A3TGCN, recurrent.a3tgcn)])
def test_tgcn_matches_reference(model_class, reference, cell_type, learned):
    assert_matches_reference(
        make_random_model(model_class, 4, 3, hidden_channels=16, cell=cell_type), reference, learned, cell=cell_type
    )


@parametrize_learned
@pytest.mark.parametrize("normalization", ["sym", "rw", None])
def test_gconvgru_matches_reference(normalization, learned):
    model = make_random_model(GConvGRU, 4, 3, hidden_channels=16, normalization=normalization)
    assert_matches_reference(model, recurrent.gconv_gru, learned, normalization=normalization)


@parametrize_learned
def test_gconvlstm_matches_reference(learned):
    assert_matches_reference(make_random_model(GConvLSTM, 4, 3, hidden_channels=16), recurrent.gconv_lstm, learned)


def test_unrolled_lstm_cell_matches_encoder():
    encoder, x = make_random_model(GConvLSTM, 4, 3, hidden_channels=5).encoder, make_leaf(2, 2, NODES, 3)
    (cell,) = encoder.cells
    h, _ = cell(x[:, 1], *make_edge_case_graph(), cell(x[:, 0], *make_edge_case_graph()))
    assert_same_function(h, encoder(x, *make_edge_case_graph())[0], [x, *cell.parameters()])


@parametrize_learned
def test_stacked_gcrn_matches_reference(learned):
    assert_matches_reference(make_random_model(GCRN, 4, 3, hidden_channels=5), recurrent.gcrn, learned)


def compute_agcrn_reference(model, x, candidates=None):
    def convert_pools(conv):
        return {"theta": conv.weight_pool, "beta": conv.bias_pool}

    cells = [
        {"gate": convert_pools(cell.gates), "update": convert_pools(cell.candidate)} for cell in model.encoder.cells
    ]
    return dense_agcrn.agcrn(x, {"E": model.embedding, "cells": cells, **translate.convert_head(model)}, 3, candidates)


def build_small_agcrn(graph=make_edge_case_graph, **options):
    model = make_random_model(AGCRN, 4, 3, graph, hidden_channels=5, embedding_channels=3, **options)
    torch.nn.init.normal_(model.embedding)
    return model


@pytest.mark.parametrize("batch_size", [1, 4], ids=["pooled weights", "weights per node"])
@pytest.mark.parametrize(("K", "chunked"), [(1, False), (2, False), (4, True)])
def test_agcrn_matches_reference(K, chunked, batch_size):
    model, x = build_small_agcrn(K=K), make_leaf(batch_size, 4, NODES, 3)
    with use_chunk_size(3 * NODES if chunked else None):
        out = model(x)
    assert_same_function(out, compute_agcrn_reference(model, x), [x, *model.parameters()])


def test_sparse_agcrn_uses_zero_score_outside_candidates():
    model, x = build_small_agcrn(mode="sparse"), make_leaf(2, 4, NODES, 3)
    candidates = (to_dense_adjacency(*make_edge_case_graph()).T + torch.eye(NODES)) > 0
    assert_same_function(model(x), compute_agcrn_reference(model, x, candidates), [x, *model.parameters()])
    with torch.no_grad():
        model.embedding.mul_(30)
    torch.testing.assert_close(model(x), compute_agcrn_reference(model, x, candidates))


def test_sparse_agcrn_is_exact_when_candidates_cover_positive_scores():
    model, x = build_small_agcrn(mode="sparse"), make_leaf(2, 4, NODES, 3)
    positive = (model.embedding @ model.embedding.T > 0).nonzero().T
    model.graph = Graph(positive)
    assert positive.size(1) < NODES**2
    assert_same_function(model(x), compute_agcrn_reference(model, x), [x, *model.parameters()])


def test_agcrn_refreshes_nearest_neighbors_in_training():
    model, x = build_small_agcrn(nearest=3), make_leaf(2, 4, NODES, 3)
    model.passes.fill_(agcrn.REFRESH_PASSES - 2)
    scores, stale = model.embedding @ model.embedding.T, model(x)
    top_k_mask = scores >= scores.topk(3).values[:, -1:]
    assert_same_function(model(x), compute_agcrn_reference(model, x, top_k_mask), [x, *model.parameters()])
    assert not torch.allclose(model(x), stale)


def convert_coupled_conv(conv):
    return {"theta": list(conv.weights), "c": conv.biases, "w_alpha": conv.scale * conv.attention}


def convert_coupled_graphs(graphs):
    root = graphs.scale**0.5
    couplings = torch.eye(graphs.W.size(1)) + coupled_conv.LEARNING_RATE_SCALE * graphs.W
    return {"E1": root * graphs.E1, "E2": root * graphs.E2, "W": couplings, "b": root * graphs.b}


def undo_parameter_scaling(module):
    """Undo the downscaling of the graph and attention parameters, so that they affect the output."""
    for name, parameter in module.named_parameters():
        if name.split(".")[-1] in ("E1", "E2", "W", "b", "attention"):
            parameter.data /= coupled_conv.LEARNING_RATE_SCALE
    return module


@pytest.mark.parametrize(("num_layers", "K", "num_levels"), [(1, 3, 3), (2, 5, 1)])
@pytest.mark.parametrize("teacher_forcing", [False, True])
def test_ccrnn_matches_reference(num_layers, K, num_levels, teacher_forcing):
    options = {"num_layers": num_layers, "K": K, "num_levels": num_levels, "sampling_decay": 1e12}
    model, x = (
        undo_parameter_scaling(make_random_model(CCRNN, 4, 3, hidden_channels=5, rank=4, **options)),
        make_leaf(2, 4, NODES, 3),
    )
    parameters = {"graphs": convert_coupled_graphs(model.graphs), "W_o": model.projection.weight.T}
    for name in ("encoder", "decoder"):
        cells = getattr(model, name).cells
        parameters[name] = [{key: convert_coupled_conv(conv) for key, conv in cell.named_children()} for cell in cells]
    y = make_leaf(2, 3, NODES, 2).detach() if teacher_forcing else None
    expected = ccrnn.ccrnn(x, parameters | {"b_o": model.projection.bias}, 3, y, [teacher_forcing] * 3)
    assert_same_function(model(x, y=y), expected, [x, *model.parameters()])


def test_coupled_conv_above_250_nodes_matches_reference():
    graphs, conv = (
        undo_parameter_scaling(randomize_parameters(module, 0.1))
        for module in (CoupledGraphs(300, 4, 3), CoupledConv(3, 2, 300))
    )
    x = make_leaf(2, 300, 3)
    expected = ccrnn.cgc(x, ccrnn.coupled_graphs(convert_coupled_graphs(graphs)), convert_coupled_conv(conv))
    assert_same_function(conv(x, graphs()), expected, [x, *graphs.parameters(), *conv.parameters()])


def test_ccrnn_initializes_graph_from_series_or_signal():
    values = np.random.default_rng(0).normal(size=(30, 260)).cumsum(axis=0)
    left, right = generate_graph(values)
    for data in (GraphSeries(values), GraphSeries(values).to_signal(4, 2)):
        factors = convert_coupled_graphs(build_model("ccrnn", data).graphs)
        torch.testing.assert_close(factors["E1"] @ factors["E2"].T, (left @ right.T).float())


def test_ccrnn_spectral_radius_stays_bounded_in_training():
    forecaster = Forecaster("ccrnn", 2, 1).fit(
        simulate_traffic(side=15, days=1), max_epochs=1, batch_size=2, seed=0, enable_progress_bar=False
    )
    graphs = forecaster.model.graphs()
    assert max(torch.linalg.eigvals(core @ graphs.gram).abs().max() for core in graphs.cores) < 1.5
