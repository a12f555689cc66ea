"""`SnapshotModel` and `Forecaster` on dynamic graphs."""

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch
from torch_geometric.loader import DataLoader
from torch_geometric_temporal.signal import (
    DynamicGraphStaticSignal,
    DynamicGraphTemporalSignal,
    DynamicGraphTemporalSignalBatch,
)

from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel, build_model
from pyg_st_ext.graph import GraphSequence
from tests.helpers import NODES, make_dynamic_graph, make_relay_series, make_ring, randomize_parameters
from tests.models.registered import build_variant, parametrize_models

FIT_OPTIONS = {"enable_progress_bar": False, "seed": 0}


def make_dynamic_signal(sizes):
    rng = np.random.default_rng(0)
    edges = [rng.integers(size, size=(2, 2 * size)) for size in sizes]
    arrays = (
        [rng.random(shape(size)) for size in sizes] for shape in (lambda n: 2 * n, lambda n: (n, 4), lambda n: (n, 2))
    )
    return DynamicGraphTemporalSignal(edges, *arrays)


@parametrize_models(inductive=True)
@pytest.mark.parametrize("sizes", [[NODES] * 5, [5, 9, 6, 9, 4]], ids=["fixed nodes", "varying nodes"])
def test_evaluate_in_batches_equals_single_snapshots(name, sizes):
    signal = make_dynamic_signal(sizes)
    forecaster = build_variant(Forecaster, name).fit(signal, signal, max_epochs=1, batch_size=3, **FIT_OPTIONS)
    errors = torch.cat([forecaster.predict(snapshot) - snapshot.y for snapshot in signal]).abs()
    assert forecaster.evaluate(signal).loc["all", "mae"] == pytest.approx(errors.mean().item(), rel=1e-5)


@parametrize_models(uses_changing_graphs=True)
def test_snapshot_model_on_loader_batch_equals_single_snapshots(name):
    signal = make_dynamic_signal([NODES] * 3)
    model = randomize_parameters(build_variant(SnapshotModel, name, signal)).eval()
    expected = torch.cat([model(snapshot.x, snapshot.edge_index, snapshot.edge_attr) for snapshot in signal])
    (batch,) = DataLoader(list(signal), batch_size=3)
    for batch_index in (batch.batch, None):
        torch.testing.assert_close(model(batch.x, batch.edge_index, batch.edge_attr, batch_index), expected)
    with pytest.raises(ValueError, match="needs a graph"):
        model(batch.x)


def test_evaluate_on_batched_signal_equals_unbatched_signal():
    signal = make_dynamic_signal([5, 9, 6, 4])
    batches = [Batch.from_data_list([signal[first], signal[first + 1]]) for first in (0, 2)]
    fields = ([batch[key].numpy() for batch in batches] for key in ("edge_index", "edge_attr", "x", "y", "batch"))
    forecaster = Forecaster("evolvegcnh").fit(signal, max_epochs=1, **FIT_OPTIONS)
    np.testing.assert_allclose(
        forecaster.evaluate(DynamicGraphTemporalSignalBatch(*fields)), forecaster.evaluate(signal), 1e-5
    )


def test_snapshot_model_accepts_one_graph_per_lag():
    signal = make_dynamic_signal([NODES] * 2)
    edges, weights, _ = make_dynamic_graph(4)
    model = SnapshotModel("gconvgru", signal)
    x = signal[0].x
    torch.testing.assert_close(
        model(x, edges, weights), model.model(x.T[None, :, :, None], edges, weights)[0, :, :, 0].T
    )


@pytest.mark.parametrize("name", ["dcrnn", "tgcn", "gconvgru", "gclstm", "dygrae", "evolvegcno", "evolvegcnh"])
@pytest.mark.slow
def test_fit_uses_graph_of_each_step(name):
    train, val, test = make_relay_series().split(0.7, 0.1)
    forecaster = Forecaster(name, 2, 1, hidden_channels=16).fit(
        train, val, max_epochs=12, batch_size=8, lr=0.02, **FIT_OPTIONS
    )
    static_series = GraphSeries(test.values, test.graphs[0])
    assert forecaster.evaluate(test).loc["all", "mae"] < 0.9 * forecaster.evaluate(static_series).loc["all", "mae"]


def test_evaluate_with_absent_nodes_equals_predict_per_window():
    edges, weights, present = make_dynamic_graph(12, absences=True)
    graphs = GraphSequence.from_graphs(edges, weights, present=present)
    data = GraphSeries(np.random.default_rng(0).normal(size=(12, NODES)), graphs)
    forecaster = Forecaster("dcrnn", 3, 1).fit(data, max_epochs=1, **FIT_OPTIONS)
    forecasts = np.concatenate([forecaster.predict(data[:stop]).values for stop in range(3, 12)])
    assert forecaster.evaluate(data).loc["all", "mae"] == pytest.approx(
        np.nanmean(np.abs(forecasts - data.values[3:])), 1e-5
    )
    test = data.split(0.5, 0.25)[2]
    assert test.graphs[0] is graphs[9]
    assert torch.equal(test.to_signal(3, 1)[0].edge_index, edges[8])


@pytest.mark.parametrize("name", ["agcrn", "stid", "ccrnn", "average"])
def test_model_without_graph_input_ignores_dynamic_graph(name):
    signal = make_dynamic_signal([NODES] * 4)
    forecaster = Forecaster(name).fit(signal, max_epochs=1, **FIT_OPTIONS)
    batch = Batch.from_data_list(list(signal))
    torch.testing.assert_close(
        forecaster.predict(batch), torch.cat([forecaster.predict(snapshot) for snapshot in signal])
    )


def test_invalid_dynamic_graph_input_raises_error_that_names_cause():
    signal = make_dynamic_signal([NODES] * 4)
    data = make_relay_series(20)
    static = Forecaster("stsgcn", 4, 2).fit(GraphSeries(data.values, make_ring(NODES)), max_epochs=1, **FIT_OPTIONS)
    invalid_signal = make_dynamic_signal([NODES] * 4)
    invalid_signal.edge_indices[2][0, 0] = 99
    invalid_calls = [
        (
            "ASTGCN has parameters per node or edge, so it cannot take a changing graph",
            lambda: SnapshotModel("astgcn", signal),
        ),
        ("cannot take a changing graph", lambda: static.evaluate(signal)),
        ("MSTGCN takes one graph for all steps", lambda: build_model("mstgcn", data)),
        ("STSGCN takes one graph for all steps", lambda: static.predict(data)),
        ("In snapshot 2: .*got 99", lambda: SnapshotModel("tgcn", invalid_signal)),
        ("19 graphs of 8 nodes, got 20 of 8", lambda: GraphSeries(data.values[1:], data.graphs)),
        ("which of a snapshot's lags", lambda: GraphSeries.from_signal(signal)),
    ]
    for message, invalid_call in invalid_calls:
        with pytest.raises(ValueError, match=message):
            invalid_call()


def test_values_of_absent_nodes_do_not_affect_scores():
    edges, weights, present = make_dynamic_graph(12, absences=True)
    graphs = GraphSequence.from_graphs(edges, weights, present=present)
    values = np.random.default_rng(0).random((12, NODES))
    filled = np.where(present, values, 1000)
    results = []
    for array in (values, filled):
        for data in (GraphSeries(array, graphs), graphs.to_signal(array[..., None], array)):
            results.append(Forecaster("evolvegcnh", 1, 1).fit(data, max_epochs=1, **FIT_OPTIONS).evaluate(data))
    np.testing.assert_array_equal(results[:2], results[2:])


def test_to_signal_preserves_node_presence():
    edges, weights, present = make_dynamic_graph(12, absences=True)
    data = GraphSeries(
        np.random.default_rng(0).random((12, NODES)), GraphSequence.from_graphs(edges, weights, present=present)
    )
    signal = data.to_signal(1, 1)
    forecaster = Forecaster("gconvgru", 1, 1).fit(data, max_epochs=1, **FIT_OPTIONS)
    assert torch.equal(GraphSequence.from_signal(signal).present, present[:-1])
    np.testing.assert_allclose(forecaster.evaluate(signal), forecaster.evaluate(data), rtol=1e-5)
    np.testing.assert_allclose(forecaster.predict(signal[4]), forecaster.predict(data[:5]).values[0], rtol=1e-5)
    model = SnapshotModel("gconvgru", signal)
    snapshot = signal[4]
    out = model(snapshot.x, snapshot.edge_index, snapshot.edge_attr, present=snapshot.present)
    torch.testing.assert_close(out, model(snapshot.x, data.graphs[4]))


def test_graph_lists_and_static_feature_signals_are_accepted():
    edges, weights, _ = make_dynamic_graph(3)
    assert torch.equal(GraphSeries(np.ones((3, NODES)), edges, weights).graphs[2].edge_weight, weights[2])
    dynamic = make_dynamic_signal([NODES] * 3)
    signal = DynamicGraphStaticSignal(dynamic.edge_indices, dynamic.edge_weights, dynamic.features[0], dynamic.targets)
    forecaster = Forecaster("tgcn").fit(signal, max_epochs=1, **FIT_OPTIONS)
    errors = torch.cat([forecaster.predict(snapshot) - snapshot.y for snapshot in signal])
    assert forecaster.evaluate(signal).loc["all", "mae"] == pytest.approx(errors.abs().mean().item(), rel=1e-5)
