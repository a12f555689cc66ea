"""`Forecaster.backtest`, and `predict` on a subgraph with `n_id`."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric_temporal.signal import StaticGraphTemporalSignalBatch

from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.graph import GraphSequence
from tests.helpers import NODES, make_dynamic_graph, make_ring
from tests.training.linear_model import (
    HORIZON,
    NODE_IDS,
    PERMUTATION,
    WINDOW,
    initialize_forecaster,
    make_series,
    make_values,
)


def make_backtest_series(kind):
    values = make_values(channel_count=2)
    values[[50, 57], [1, 4], [0, 1]] = np.nan
    values[55, 2] = 0
    if kind == "dynamic graph":
        edges, weights, present = make_dynamic_graph(60, absences=True)
        return GraphSeries(values, GraphSequence.from_graphs(edges, weights, present=present))
    if kind == "no times":
        return make_series(values, times=None, node_ids=None)
    # The test part contains the repeated hour at the end of daylight saving time.
    times = pd.date_range(end="2024-10-27 08:00", periods=60, freq="h", tz="Europe/Berlin")
    return make_series(values, times=times, channel_names=["speed", "flow"])


@pytest.fixture(scope="module", params=["times", "no times", "dynamic graph"])
def backtest_case(request):
    train, _, test = make_backtest_series(request.param).split()
    forecaster = initialize_forecaster("gcrn", train, hidden_channels=4)
    return forecaster, test, forecaster.backtest(test, batch_size=4)


def compute_scores(table, keys):
    error = (table.forecast - table.actual).abs()
    terms = {"mae": error, "rmse": error**2, "mape": 100 * error / table.actual.abs().replace(0, np.nan)}
    scores = pd.DataFrame(terms).groupby([table[key] for key in keys], sort=False).mean()
    return scores.assign(rmse=np.sqrt(scores.rmse))


def test_backtest_of_last_value_has_expected_rows():
    times = pd.date_range("2024-01-01", periods=4)
    data = GraphSeries(np.array([[1, 10], [2, 20], [4, np.nan], [8, 80]]), times=times, node_ids="ab")
    expected = {
        "origin": times[[1, 1, 1, 1, 2, 2, 2, 2]],
        "step": [1, 1, 2, 2] * 2,
        "time": times[[1, 1, 2, 2, 2, 2, 3, 3]],
        "node": ["a", "b"] * 4,
        "channel": 0,
        "actual": [2, 20, 4, np.nan, 4, np.nan, 8, 80],
        "forecast": [1.0, 10, 1, 10, 2, 20, 2, 20],
    }
    pd.testing.assert_frame_equal(Forecaster("last", 1, 2).fit(data).backtest(data), pd.DataFrame(expected))


def test_backtest_reproduces_evaluate_per_step_node_and_channel(backtest_case):
    forecaster, test, table = backtest_case
    for keys, options in [
        (["step"], {}),
        (["node"], {"by_node": True}),
        (["channel", "step"], {"by_channel": True}),
        (["channel", "node"], {"by_channel": True, "by_node": True}),
    ]:
        scores = forecaster.evaluate(test, **options)
        scores = scores[scores.index.get_level_values(-1) != "all"]
        ordered = table.sort_values("channel", key=lambda column: pd.Series(column.factorize()[0]), kind="stable")
        np.testing.assert_allclose(compute_scores(ordered, keys), scores, rtol=1e-6)


def test_backtest_rows_equal_predict_until_origin(backtest_case):
    forecaster, test, table = backtest_case
    assert table.origin.nunique() == len(test) - HORIZON + 1
    for index, (origin, rows) in enumerate(table.groupby("origin")):
        forecast = forecaster.predict(test.until(origin))
        np.testing.assert_allclose(rows.forecast, forecast.values.ravel(), rtol=1e-6)
        np.testing.assert_array_equal(rows.actual, test.values[index : index + HORIZON].ravel())
        assert list(rows.time.unique()) == ([index, index + 1] if test.times is None else list(forecast.times))


@pytest.mark.parametrize("stride", [3, 100])
def test_backtest_with_stride_keeps_every_nth_origin(backtest_case, stride):
    forecaster, test, table = backtest_case
    expected = table[table.origin.isin(table.origin.unique()[::stride])].reset_index(drop=True)
    pd.testing.assert_frame_equal(forecaster.backtest(test, stride, batch_size=3), expected)


@pytest.mark.parametrize("name", ["gcrn", "stgcn"])
def test_backtest_labels_reordered_nodes_and_channels_by_name(name):
    data = make_backtest_series("times")
    forecaster = initialize_forecaster(name, data)
    actual, expected = (
        forecaster.backtest(each, 20).set_index(["origin", "step", "node", "channel"]).sort_index()
        for each in (data.reordered(PERMUTATION, np.array([1, 0])), data)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_backtest_on_sequences_numbers_them_and_restarts_stride():
    data = make_series(times=None)
    table = initialize_forecaster("last", data).backtest([data[:9], data[20:28]], stride=3)
    rows = table.query("step == 1 and node == 'a'")
    assert rows[["sequence", "origin"]].to_numpy().tolist() == [[0, 3], [0, 6], [1, 3], [1, 6]]
    np.testing.assert_array_equal(rows.actual, data.values[[3, 6, 23, 26], 0, 0])


@pytest.mark.parametrize("kind", ["static", "dynamic", "batched"])
def test_backtest_on_signal_equals_predict_per_snapshot(kind):
    signal = make_backtest_series("dynamic graph" if kind == "dynamic" else "no times")[:10].to_signal(WINDOW, HORIZON)
    forecaster = initialize_forecaster("gcrn", signal, hidden_channels=4)
    if kind == "batched":
        batches = [Batch.from_data_list([signal[index], signal[index + 3]]) for index in range(3)]
        x, y = ([batch[key].numpy() for batch in batches] for key in "xy")
        edges = batches[0].edge_index.numpy(), batches[0].edge_attr.numpy()
        signal = StaticGraphTemporalSignalBatch(*edges, x, y, batches[0].batch.numpy())
    table = forecaster.backtest(signal, batch_size=2)
    indices = table.origin, table.node, table.channel, table.step - 1
    forecasts = np.stack([forecaster.predict(snapshot) for snapshot in signal])
    assert len(table) == forecasts.size
    np.testing.assert_allclose(table.forecast, forecasts[indices], rtol=1e-5)
    np.testing.assert_allclose(table.actual, np.stack([snapshot.y for snapshot in signal])[indices], rtol=1e-6)


@pytest.mark.parametrize("stride", [0, -1, 1.5])
def test_backtest_rejects_invalid_stride(stride):
    with pytest.raises(ValueError, match=f"stride to be a whole number of 1 or more, got {stride}"):
        initialize_forecaster("last", make_series()).backtest(make_series(), stride)


def make_subgraph_snapshot(data, nodes, **attributes):
    snapshot = data.select_nodes([NODE_IDS[node] for node in nodes]).to_signal(WINDOW, HORIZON)[0]
    return snapshot.update({"n_id": torch.tensor(nodes)} | attributes)


@pytest.mark.parametrize("name", ["gcrn", "stgcn", "astgcn", "agcrn", "stid", "average"])
def test_predict_with_permuted_n_id_permutes_forecast(name):
    data = make_series()
    forecaster = initialize_forecaster(name, data)
    expected = forecaster.predict(data[:WINDOW]).values[:, PERMUTATION, 0].T
    np.testing.assert_allclose(forecaster.predict(make_subgraph_snapshot(data, PERMUTATION)), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["gconvgru", "stid", "average"])
def test_predict_with_n_id_of_connected_component_equals_whole_graph_forecast(name):
    data = make_series(graph=(torch.cat([make_ring(5), make_ring(3, 1) + 5], dim=1),))
    forecaster = initialize_forecaster(name, data)
    expected = forecaster.predict(data[:WINDOW]).values[:, :, 0].T
    snapshots = [make_subgraph_snapshot(data, nodes) for nodes in ([7, 5, 6], [0, 1, 2, 3, 4])]
    np.testing.assert_allclose(forecaster.predict(snapshots[0]), expected[[7, 5, 6]], rtol=1e-5)
    batch = Batch.from_data_list(snapshots)
    np.testing.assert_allclose(forecaster.predict(batch), expected[batch.n_id], rtol=1e-5)


def test_predict_treats_negative_n_id_as_unseen_node():
    forecaster = initialize_forecaster("gcrn", make_series(), hidden_channels=4)
    snapshot = make_subgraph_snapshot(make_series(), range(NODES), n_id=torch.full((NODES,), -1))
    expected = forecaster.predict(make_series(node_ids="stuvwxyz")[:WINDOW]).values[:, :, 0].T
    np.testing.assert_allclose(forecaster.predict(snapshot), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "attributes", "message"),
    [
        ("gcrn", {"n_id": torch.tensor([0, 1, 8])}, "3 integers below 8"),
        ("gcrn", {"n_id": torch.tensor([0, 1])}, "3 integers below 8"),
        ("gcrn", {"n_id": torch.tensor([0.0, 1, 2])}, "3 integers below 8"),
        ("gcrn", {"n_id": [0, 1, 2]}, "n_id as a torch tensor, got list"),
        ("gcrn", {"edge_index": None}, "subgraph's own edge_index"),
        ("stid", {"n_id": torch.tensor([0, 1, -1])}, "3 distinct nodes from 0 to 7"),
        ("stid", {"n_id": torch.tensor([0, 1, 1])}, "3 distinct nodes from 0 to 7"),
    ],
)
def test_predict_rejects_invalid_n_id(name, attributes, message):
    snapshot = Data(**make_subgraph_snapshot(make_series(), [0, 1, 2]).to_dict() | attributes)
    with pytest.raises((TypeError, ValueError), match=message):
        initialize_forecaster(name, make_series()).predict(snapshot)
