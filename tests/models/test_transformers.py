"""STAEformer and PDFormer against their dense references, in values and in every gradient."""

import numpy as np
import pandas as pd
import pytest
import torch

from pyg_st_ext import Forecaster, GraphSeries, build_model
from pyg_st_ext.models import PDFormer, STAEformer
from tests.helpers import (
    NODES,
    assert_same_function,
    make_calendar,
    make_edge_case_graph,
    make_leaf,
    make_random_model,
    make_ring,
    parametrize_backends,
    to_dense_adjacency,
)
from tests.reference import pdformer, staeformer

pytestmark = parametrize_backends

STEPS_PER_DAY = 288


def convert_linear(layer):
    return {"W": layer.weight.T, "b": layer.bias}


def convert_common_parameters(layer):
    norms = {"norm1": layer.first_norm, "norm2": layer.second_norm}
    converted = {
        "o": convert_linear(layer.output),
        "ff1": convert_linear(layer.widen),
        "ff2": convert_linear(layer.narrow),
    }
    return converted | {name: {"gain": norm.weight, "bias": norm.bias} for name, norm in norms.items()}


def convert_projections(module):
    return {"q": convert_linear(module.query), "k": convert_linear(module.key), "v": convert_linear(module.value)}


def assert_staeformer_matches_reference(
    graph=make_edge_case_graph, with_calendar=False, neighbors=None, with_groups=False, **options
):
    sizes = {"embedding_channels": 4, "adaptive_channels": 8, "feed_forward_channels": 5, "num_layers": 2}
    model = make_random_model(
        STAEformer, 4, 3, graph, steps_per_day=STEPS_PER_DAY if with_calendar else None, **sizes, **options
    ).eval()
    x, calendar = make_leaf(2, 4, NODES, 3), make_calendar(2, 4, STEPS_PER_DAY).double() if with_calendar else None
    parameters = {
        "in": convert_linear(model.input_layer),
        "E_a": model.adaptive_embedding,
        "out": convert_linear(model.head),
    }
    for name in ("temporal", "spatial"):
        parameters[name] = [
            convert_common_parameters(layer) | convert_projections(layer) for layer in getattr(model, name)
        ]
    if with_calendar:
        parameters |= {"E_tod": model.calendar.time_of_day, "E_dow": model.calendar.weekday}
    groups = model.groups if with_groups else None
    expected = staeformer.staeformer(x, parameters, 3, calendar, neighbours=neighbors, groups=groups)
    assert_same_function(model(x, calendar=calendar), expected, [x, *model.parameters()])


@pytest.mark.parametrize("with_calendar", [False, True])
def test_exact_staeformer_matches_reference(with_calendar):
    assert_staeformer_matches_reference(with_calendar=with_calendar)


@pytest.mark.parametrize("groups", [0, 3])
def test_sparse_staeformer_matches_reference(groups):
    assert_staeformer_matches_reference(
        neighbors=to_dense_adjacency(*make_edge_case_graph()) > 0,
        with_groups=groups > 0,
        mode="sparse",
        num_groups=groups,
    )


@pytest.mark.parametrize("groups", [0, 3])
def test_sparse_staeformer_is_exact_on_complete_graph(groups):
    assert_staeformer_matches_reference(
        lambda: (torch.ones(NODES, NODES).nonzero().T, None), mode="sparse", num_groups=groups
    )


def test_sparse_staeformer_is_exact_with_groups_of_one_node():
    assert_staeformer_matches_reference(mode="sparse", num_groups=NODES)


def convert_pdformer(model):
    layers = []
    for index, (layer, skip) in enumerate(zip(model.layers, model.skip.weight.chunk(2, dim=1), strict=True)):
        projections = zip(
            layer.projection.weight.split(layer.widths), layer.projection.bias.split(layer.widths), strict=True
        )
        linear_parameters = iter({"W": weight.T, "b": bias} for weight, bias in projections)
        converted = {group: {name: next(linear_parameters) for name in "qkv"} for group in ("time", "geo", "sem")}
        converted["delay"] = [convert_projections(term) for term in layer.delays]
        layers.append(
            convert_common_parameters(layer) | converted | {"skip": {"W": skip.T, "b": model.skip.bias * (index == 0)}}
        )
    linears = {"in": model.input_layer, "u": model.position_layer, "time": model.over_time, "out": model.output}
    parameters = {name: convert_linear(layer) for name, layer in linears.items()}
    if model.calendar is not None:
        parameters |= {"E_min": model.calendar.time_of_day.repeat_interleave(5, 0), "E_dow": model.calendar.weekday}
    return parameters | {"layers": layers, "e": [convert_linear(embedding) for embedding in model.pattern_embeddings]}


@pytest.mark.parametrize(
    ("with_calendar", "hops", "mode"), [(True, 1, "exact"), (False, 2, "exact"), (False, 2, "sparse")]
)
def test_pdformer_matches_reference(with_calendar, hops, mode):
    edge_index, weight = make_edge_case_graph()
    weight[1] = 0
    similar = torch.cat([torch.arange(NODES)[:, None], torch.randint(NODES, (NODES, 2))], dim=1)
    options = {
        "similar": similar,
        "patterns": torch.randn(5, 3, 2),
        "steps_per_day": STEPS_PER_DAY if with_calendar else None,
    }
    sizes = {"hidden_channels": 16, "skip_channels": 6, "num_layers": 2, "hops": hops}
    model = make_random_model(PDFormer, 4, 3, lambda: (edge_index, weight), mode=mode, **options, **sizes).eval()
    x, calendar = make_leaf(2, 4, NODES, 3), make_calendar(2, 4, STEPS_PER_DAY) if with_calendar else None
    W = to_dense_adjacency(edge_index, weight)
    masks = pdformer.hop_sets(W + W.T, hops + 1), torch.zeros(NODES, NODES, dtype=bool).scatter(0, similar.T, True)
    expected = pdformer.pdformer(x, *masks, model.positions, model.patterns, convert_pdformer(model), calendar)
    assert_same_function(model(x, calendar=calendar), expected, [x, *model.parameters()])


@pytest.mark.parametrize("mode", ["exact", "sparse"])
def test_pdformer_selects_similar_nodes_by_daily_profile(mode):
    values = np.random.default_rng(0).normal(size=(3, 24, NODES))
    data = GraphSeries(values.reshape(72, NODES), make_ring(NODES), times=pd.date_range("2024", periods=72, freq="h"))
    model = build_model("pdformer", data, mode=mode)
    assert torch.equal(model.similar, pdformer.dtw_neighbours(torch.tensor(values.mean(axis=0).T), 5, 6))
    torch.testing.assert_close(model.patterns.std(dim=1, correction=0), torch.ones(16, 1))


@pytest.mark.parametrize("name", ["agcrn", "staeformer", "pdformer"])
def test_mode_depends_on_node_count_and_appears_in_repr_and_state_dict(name):
    small, large = (GraphSeries(np.random.default_rng(0).normal(size=(6, n)), make_ring(n)) for n in (NODES, 1025))
    assert [build_model(name, data, 2, 1).mode.name for data in (small, large)] == ["exact", "sparse"]
    forecaster = Forecaster(name, 2, 1).fit(small, max_epochs=1, enable_progress_bar=False)
    assert "mode='exact'" in repr(forecaster)
    assert "Mode(exact)" in repr(forecaster.model)
    with pytest.raises(ValueError, match="Build the model with mode='exact'"):
        build_model(name, small, 2, 1, mode="sparse").load_state_dict(forecaster.model.state_dict())
