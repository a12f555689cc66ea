"""The models on dynamic graphs, against their dense references."""

import pytest
import torch

from pyg_st_ext.graph import GraphSequence
from pyg_st_ext.models import A3TGCN, DCRNN, GCLSTM, GCRN, TGCN, DyGrAE, EvolveGCNH, EvolveGCNO, GConvGRU, GConvLSTM
from pyg_st_ext.nn import use_chunk_size
from tests import translate_recurrent as translate
from tests.helpers import (
    NODES,
    assert_same_function,
    make_dynamic_graph,
    make_edge_case_graph,
    make_leaf,
    make_random_model,
    to_dense_adjacency,
)
from tests.models.registered import WINDOW, build_random_model, parametrize_models
from tests.reference import changing as reference

STEPS = 4
CASES = {
    "dcrnn": (DCRNN, {}, reference.dcrnn, {}),
    "tgcn": (TGCN, {}, reference.tgcn, {"cell": "factorised"}),
    "tgcn coupled": (TGCN, {"cell": "coupled"}, reference.tgcn, {"cell": "coupled"}),
    "a3tgcn": (A3TGCN, {}, reference.a3tgcn, {"cell": "factorised"}),
    "gconvgru": (GConvGRU, {}, reference.gconv_gru, {}),
    "gconvlstm": (GConvLSTM, {}, reference.gconv_lstm, {}),
    "gcrn": (GCRN, {}, reference.gcrn, {}),
    "gclstm": (GCLSTM, {}, reference.gc_lstm, {}),
    "gclstm stacked": (GCLSTM, {"num_layers": 2, "normalization": None}, reference.gc_lstm, {"normalization": None}),
    "evolvegcno": (EvolveGCNO, {}, reference.evolvegcn, {"variant": "O"}),
    "evolvegcnh": (EvolveGCNH, {}, reference.evolvegcn, {"variant": "H"}),
    "evolvegcnh narrow": (EvolveGCNH, {"hidden_channels": 3, "num_layers": 3}, reference.evolvegcn, {"variant": "H"}),
    **{
        f"dygrae {aggr}": (
            DyGrAE,
            {"aggr": aggr, "conv_channels": 5, "num_layers": 2},
            reference.dygrae,
            {"aggr": aggr},
        )
        for aggr in ("add", "mean", "max", "weighted_mean")
    },
}


@pytest.mark.parametrize("graph_type", ["static", "dynamic", "learned weights", "absent nodes"])
@pytest.mark.parametrize("name", CASES)
@use_chunk_size(600)
def test_model_matches_reference(name, graph_type):
    model_class, options, reference_function, reference_options = CASES[name]
    model, x = (
        make_random_model(model_class, STEPS, 3, **{"hidden_channels": 16, **options}).eval(),
        make_leaf(2, STEPS, NODES, 3),
    )
    edges, weights, present = make_dynamic_graph(STEPS, absences=graph_type == "absent nodes")
    graph_args = edges, [weight.requires_grad_(graph_type == "learned weights") for weight in weights]
    if graph_type == "static":
        graph_args = make_edge_case_graph()
        edges, weights = ([tensor] * STEPS for tensor in graph_args)
    elif present is not None:
        graph_args = (GraphSequence.from_graphs(edges, weights, present=present),)
    adjacencies = (
        list(zip(edges, weights, strict=True))
        if model_class is DyGrAE
        else list(map(to_dense_adjacency, edges, weights))
    )
    expected = reference_function(
        x, adjacencies, translate.convert_recurrent_model(model), 3, present, **reference_options
    )
    # GC-LSTM has no state to filter at the first step.
    assert_same_function(model(x, *graph_args), expected, [x, *weights[model_class is GCLSTM :], *model.parameters()])


@parametrize_models(uses_changing_graphs=True)
def test_repeated_graph_list_matches_static_graph_and_invalid_lists_raise(name):
    model, x, (edge_index, weight) = build_random_model(name), make_leaf(2, WINDOW, NODES, 3), make_edge_case_graph()
    assert_same_function(model(x, [edge_index] * WINDOW, [weight] * WINDOW), model(x), [x, *model.parameters()])
    with pytest.raises(ValueError, match="each of 5 steps, got 2 graphs"):
        model(x, [edge_index] * 2)
    with pytest.raises(ValueError, match="got 5 graphs and 2 weights"):
        model(x, [edge_index] * WINDOW, [weight] * 2)
    with pytest.raises(ValueError, match="list of edge weights for one edge_index"):
        model(x, edge_index, [weight] * WINDOW)


@parametrize_models(uses_changing_graphs=True)
def test_steps_without_edges_or_nodes_give_finite_outputs_and_gradients(name):
    present = torch.tensor([[False] * NODES, [True] * NODES] * 3)[:WINDOW]
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    out = model(x, GraphSequence.from_graphs([torch.empty(2, 0, dtype=torch.long)] * WINDOW, present=present))
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out.sum(), [x, *model.parameters()]))
