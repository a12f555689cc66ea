import tracemalloc
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric_temporal.signal import StaticGraphTemporalSignal, temporal_signal_split

from pyg_st_ext import GraphSeries
from pyg_st_ext.data import timeline
from pyg_st_ext.data.scaler import fit_scalers
from pyg_st_ext.graph import GraphSequence
from tests.helpers import NODES, make_dynamic_graph, make_edge_case_graph, make_ring, make_signal, to_dense_adjacency

HOURS = pd.date_range("2024-03-04", periods=100, freq="h")


def make_ramp_series(**options):
    """Node n has the value t + n / 10 at step t."""
    return GraphSeries(np.arange(100)[:, None] + np.arange(3) / 10, make_ring(3), **options)


def test_split_contains_its_targets_and_shares_lookback_steps():
    parts = make_ramp_series(times=HOURS).split(0.7, 0.1)
    assert [len(part) for part in parts] == [70, 10, 20]
    assert parts[2].times[0] == HOURS[80]
    windows = parts[1].windows(range(-12, 0), 3)
    x, y, calendar = windows.read_tensors([0, len(windows) - 1])
    assert x[0, :, 0, 0].tolist() == list(range(58, 70))
    assert y[:, :, 0, 0].tolist() == [[70, 71, 72], [77, 78, 79]]
    assert calendar[0, 0].tolist() == pytest.approx([10 / 24, 2])


def test_since_and_until_count_negative_index_from_end():
    part = make_ramp_series().split(0.7, 0.1)[1]
    assert part.since(-4).values[:, 0, 0].tolist() == [76, 77, 78, 79]
    assert len(part.since(-4).windows([-9], 1)) == 4
    assert [len(part.until(step)) for step in (-4, 0, 50)] == [76, 70, 80]
    with pytest.raises(ValueError, match="no step 10 among these 10"):
        part.since(10)


def test_slice_has_no_lookback_steps():
    part = make_ramp_series().split()[2][2:10]
    assert part.windows([-2, -1], 1).get_batch([0]).x[0, :, 0, 0].tolist() == [82, 83]


@pytest.mark.parametrize("shape", [(100, 2), (100, 3, 2)])
def test_windows_append_covariates_to_inputs_only(shape):
    covariates = np.random.default_rng(0).normal(size=shape)
    x, y, *_ = make_ramp_series(covariates=covariates).windows([-1], 1).read_tensors([5])
    np.testing.assert_array_equal(x[0, 0, :, 1:], np.broadcast_to(covariates[5], (3, 2)))
    assert y.shape == (1, 1, 3, 1)


def test_zero_is_valid_unless_declared_missing():
    values = np.array([[0, 1], [2, 0]])
    assert GraphSeries(values).values[0, 0] == 0
    assert np.isnan(GraphSeries(values, missing=0).values[:, :, 0]).tolist() == [[True, False], [False, True]]
    assert values[0, 0] == 0
    assert np.isnan(GraphSeries(np.ma.masked_equal(values, 2)).values[1, 0])


def test_to_frame_labels_times_nodes_and_channels():
    frame = make_ramp_series(times=HOURS, node_ids="abc").to_frame()
    assert frame.loc[HOURS[4], "c"] == 4.2
    assert GraphSeries(torch.arange(12).view(2, 3, 2), node_ids="abc").to_frame().loc[1, ("b", 1)] == 9


def test_to_signal_returns_pygt_signal_of_windows():
    signal = make_ramp_series(times=HOURS).to_signal(4, 2)
    assert type(signal) is StaticGraphTemporalSignal
    assert signal.snapshot_count == sum(1 for _ in signal) == 95
    snapshot = temporal_signal_split(signal, 0.8)[1][0]
    torch.testing.assert_close(snapshot.x[1], torch.tensor([[76.1, 77.1, 78.1, 79.1]]))
    torch.testing.assert_close(snapshot.y[1], torch.tensor([80.1, 81.1]))
    assert torch.equal(snapshot.edge_index, make_ring(3))
    assert make_ramp_series().to_signal(horizon=1, input_offsets=[-24, -1])[0].x[0].tolist() == [[0, 23]]


def test_from_signal_inverts_to_signal():
    data = make_ramp_series(covariates=np.arange(100.0)[:, None])
    recovered = GraphSeries.from_signal(data.to_signal(4, 2))
    np.testing.assert_array_equal(recovered.values, data.values)
    np.testing.assert_array_equal(recovered.covariates[:98, 1], data.covariates[:98])
    with pytest.raises(ValueError, match="snapshot 1 disagrees"):
        GraphSeries.from_signal(make_signal())


def test_windows_do_not_copy_memory_map(tmp_path):
    np.save(tmp_path / "values.npy", np.ones((5000, 400), np.float32))
    tracemalloc.start()
    signal = GraphSeries(np.load(tmp_path / "values.npy", mmap_mode="r"), make_ring(400)).split()[0].to_signal()
    assert signal[3000].x.sum() == 400 * 12
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


def test_fit_scalers_reads_only_its_split_in_blocks(monkeypatch):
    monkeypatch.setattr("pyg_st_ext.data.windows.BLOCK_NUMEL", 50)
    values = np.stack([1e9 + np.random.default_rng(0).normal(size=(100, 3)), np.full((100, 3), 0.1)], axis=-1)
    values[:30] = np.nan
    scaler, *_ = fit_scalers(GraphSeries(values).split()[0].windows([-1], 1))
    np.testing.assert_allclose(scaler.mean, values[30:70].mean(axis=(0, 1)), rtol=1e-14)
    np.testing.assert_allclose(scaler.deviation, [values[30:70, :, 0].std(), 1], rtol=1e-6)


def test_calendar_uses_local_time():
    times = pd.date_range("2024-03-31", periods=4, freq="h", tz="Europe/Berlin")
    assert (24 * timeline.calendar(times)[:, 0]).tolist() == pytest.approx([0, 1, 3, 4])


@pytest.mark.parametrize(
    ("step", "count"), [("5min", 288), ("h", 24), ("D", 1), ("7min", None), ("W", None), ("MS", None)]
)
def test_steps_per_day_is_set_only_if_frequency_divides_day(step, count):
    assert make_ramp_series(times=list(pd.date_range("2024-01-01", periods=100, freq=step))).steps_per_day == count


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: make_ramp_series().split(80, 10), "train=80 and val=10"),
        (lambda: make_ramp_series().split(0, 0.1), "train=0 "),
        (lambda: make_ramp_series()[:4].split(0.6, 0.1), "parts of 2, 0 and 2"),
        (lambda: make_ramp_series().split(0.8, 0.3), "sum of at most 1, got train=0.8 and val=0.3"),
        (lambda: make_ramp_series().split("2024-03-05"), "Expected fractions, as the series has no times"),
        (lambda: make_ramp_series().since("2024-03-05"), "Expected an index, as the series has no times"),
        (lambda: make_ramp_series(times=HOURS).split(0.5, "2024-03-07"), "two fractions or two timestamps"),
        (lambda: make_ramp_series(times=HOURS).split("2024-03-06", "2024-03-05"), "parts of 48, -24 and 76"),
        (lambda: make_ramp_series(times=HOURS).split("2025"), "parts of 100 and 0"),
        (lambda: make_ramp_series(times=HOURS).split(None), "index or a timestamp, got None"),
        (lambda: make_ramp_series(times=HOURS).since("2025"), "no step 2025"),
        (lambda: make_ramp_series(times=HOURS).until(0.5), "index or a timestamp, got 0.5"),
        (lambda: make_ramp_series(times=HOURS).until("2024-03-05T00:00Z"), "without a time zone"),
        (lambda: make_ramp_series(node_ids="abc").select_nodes([0]), "no node '0'. Its ids are 'a', 'b', 'c'"),
        (lambda: make_ramp_series().select_nodes([0, 3, -1]), "no node '3', '-1'"),
        (lambda: make_ramp_series().select_nodes([1, 1]), "distinct ids.*got 1 among 2"),
        (lambda: make_ramp_series().select_nodes([False] * 3), "at least one"),
        (lambda: make_ramp_series().select_nodes([True, False]), "mask with one entry for each of 3 nodes, got 2"),
        (lambda: make_ramp_series()[:20].to_signal(), "12 steps of history and 12 to forecast, but the series has 20"),
        (lambda: make_ramp_series()[7:7], "holds none of the 100"),
        (lambda: make_ramp_series()[::2], "consecutive steps"),
        (lambda: make_ramp_series(times=HOURS[:5]), "each of 100 steps, got 5"),
        (lambda: make_ramp_series(times=HOURS[::-1]), "increasing"),
        (lambda: make_ramp_series(times=range(100)), "got numbers"),
        (
            lambda: make_ramp_series(times=HOURS.delete(50).append(HOURS[-1:] + HOURS.freq)),
            "evenly spaced.*03:00:00 after",
        ),
        (lambda: make_ramp_series(node_ids="aba"), "'a' twice"),
        (lambda: make_ramp_series(covariates=np.ones(100)), r"\[100, C\] or \[100, 3, C\], got \[100\]"),
        (lambda: GraphSeries(np.ones(5)), r"got \[5\]"),
        (lambda: GraphSeries([["a"]]), "numbers"),
        (lambda: GraphSeries(np.ones((5, 2)), make_ring(3)), "nodes 0 to 1"),
        (lambda: GraphSeries(np.full((5, 2), np.inf)).to_signal(1, 1)[0], "infinite"),
    ],
)
def test_invalid_argument_raises_error_that_names_cause(invalid_call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        invalid_call()


def test_constructor_takes_times_and_node_ids_from_dataframe():
    frame = pd.DataFrame(np.arange(200).reshape(100, 2), HOURS, ["a", "b"]).convert_dtypes()
    frame.iloc[3, 1] = pd.NA
    data = GraphSeries(frame)
    pd.testing.assert_frame_equal(data.to_frame(), frame.astype(float), check_names=False)
    assert data.steps_per_day == 24
    with pytest.raises(ValueError, match="increasing times"):
        GraphSeries(frame[::-1])


def test_constructor_accepts_bfloat16_uint32_and_tuple_ids():
    for _ in range(2):
        data = GraphSeries(torch.ones(4, 2).bfloat16(), np.uint32([[0], [1]]), node_ids=[(0, 0), (0, 1)])
    assert data.edge_index.tolist() == [[0], [1]]
    assert data.to_frame().sum().to_dict() == {(0, 0): 4, (0, 1): 4}
    with pytest.raises(TypeError, match="edge_index to hold numbers"):
        GraphSeries(np.ones((4, 2)), [["a"], ["b"]])


@pytest.mark.parametrize(
    ("arguments", "expected_sizes"),
    [
        (("2024-03-06", "2024-03-07"), [48, 24, 28]),
        ((date(2024, 3, 6), np.datetime64("2024-03-06T23:30")), [48, 24, 28]),
        ((HOURS[90],), [90, 10]),
        ((0.7, 0.3), [70, 30]),
        ((0.9,), [90, 10]),
    ],
)
def test_split_by_timestamps_or_without_test_part_starts_parts_at_boundaries(arguments, expected_sizes):
    parts = make_ramp_series(times=HOURS).split(*arguments)
    assert [len(part) for part in parts] == expected_sizes
    assert np.concatenate([part.values[:, 0, 0] for part in parts]).tolist() == list(range(100))
    assert parts[1].windows(1, 1)[0]["x"][0, 0].item() == expected_sizes[0] - 1


def test_timestamps_on_split_part_address_original_steps():
    part = make_ramp_series(times=HOURS).split()[2]
    assert [each.values[0, 0, 0] for each in part.split(HOURS[85], HOURS[95])] == [80, 85, 95]
    assert [part.since(HOURS[step]).values[0, 0, 0] for step in (10, 90)] == [80, 90]
    assert [len(part.until(time)) for time in (HOURS[10], HOURS[90], "2025")] == [10, 90, 100]


@pytest.mark.parametrize(
    ("start", "time", "expected_step"),
    [
        pytest.param("2024-03-31", "2024-03-31 02:30", 2, id="skipped hour"),
        pytest.param("2024-03-31", "2024-04-01", 23, id="short day"),
        pytest.param("2024-10-27", "2024-10-27 02:00", 2, id="repeated hour"),
        pytest.param("2024-10-27", "2024-10-27 02:00+01:00", 3, id="repeated hour with offset"),
        pytest.param("2024-10-27", "2024-10-28", 25, id="long day"),
        pytest.param("2024-10-27", pd.Timestamp("2024-10-27", tz="America/New_York"), 6, id="other zone"),
    ],
)
def test_since_until_and_split_resolve_timestamp_across_daylight_saving_time(start, time, expected_step):
    data = make_ramp_series(times=pd.date_range(start, periods=100, freq="h", tz="Europe/Berlin"))
    assert data.since(time).values[0, 0, 0] == len(data.until(time)) == len(data.split(time)[0]) == expected_step


@pytest.mark.parametrize(
    ("node_ids", "selection", "expected_nodes"),
    [
        ("abcdefgh", ["f", "b", "c", "d"], [5, 1, 2, 3]),
        ("abcdefgh", "h", [7]),
        ("abcdefgh", np.arange(NODES) % 3 > 0, [1, 2, 4, 5, 7]),
        (range(10, 18), ["13", 11], [3, 1]),
        (None, torch.tensor([5, 1, 2, 3]), [5, 1, 2, 3]),
        (None, torch.arange(NODES) < 3, [0, 1, 2]),
    ],
)
def test_select_nodes_returns_induced_subgraph_in_selection_order(node_ids, selection, expected_nodes):
    values, covariates = np.random.default_rng(0).normal(size=(2, 10, NODES, 2))
    data = GraphSeries(values, *make_edge_case_graph(), node_ids=node_ids, covariates=covariates)
    data.coordinates = values[0]
    selected = data.since(6).select_nodes(selection)
    assert selected.node_ids == [(node_ids or range(NODES))[node] for node in expected_nodes]
    np.testing.assert_array_equal(selected.values, values[6:, expected_nodes])
    np.testing.assert_array_equal(selected.coordinates, values[0, expected_nodes])
    np.testing.assert_array_equal(selected.windows(2, 1)[0]["x"], np.dstack([values, covariates])[4:6, expected_nodes])
    actual = to_dense_adjacency(selected.edge_index, selected.edge_weight, len(expected_nodes))
    torch.testing.assert_close(actual, to_dense_adjacency(*make_edge_case_graph())[expected_nodes][:, expected_nodes])
    assert data.num_nodes == NODES


def test_select_nodes_restricts_dynamic_graph_and_keeps_shared_covariates():
    edges, weights, present = make_dynamic_graph(6, absences=True)
    graphs = GraphSequence.from_graphs(edges, weights, present=present)
    nodes = [6, 0, 3, 2]
    selected = GraphSeries(np.ones((6, NODES)), graphs, covariates=np.eye(6)).select_nodes(nodes)
    np.testing.assert_array_equal(selected.covariates, np.eye(6))
    np.testing.assert_array_equal(np.isnan(selected.values[..., 0]), ~present[:, nodes])
    assert torch.equal(selected.graphs.present, present[:, nodes])
    for graph, edge_index, weight in zip(selected.graphs, edges, weights, strict=True):
        expected = to_dense_adjacency(edge_index, weight)[nodes][:, nodes]
        torch.testing.assert_close(to_dense_adjacency(graph.edge_index, graph.edge_weight, 4), expected)
