"""Published files, against a plain reading of each."""

import pickle

import numpy as np
import pandas as pd
import pytest

from pyg_st_ext import GraphSeries
from tests.data.test_reading_graphs import adjacency, haversine


def series_of(ids):
    return pd.DataFrame(np.zeros((2, len(ids))), columns=ids)


def kernel_matrix(roads, ids):
    place, roads = {str(name): index for index, name in enumerate(ids)}, roads.drop_duplicates().to_numpy(object)
    matrix, width = np.zeros((len(ids), len(ids))), roads[:, 2].astype(float).std()
    for source, target, distance in roads:
        matrix[place[str(source)], place[str(target)]] = np.exp(-((distance / width) ** 2))
    return matrix * (matrix >= 0.1)


def test_los_loop(real_data):
    folder = real_data("los_loop")
    data, raw = (
        GraphSeries.read(folder / "los_speed.csv", folder / "los_adj.csv"),
        np.loadtxt(folder / "los_speed.csv", delimiter=","),
    )
    assert data.node_ids == [f"{name:.0f}" for name in raw[0]]
    np.testing.assert_allclose(data.values[..., 0], raw[1:], rtol=1e-14)
    np.testing.assert_allclose(adjacency(data), np.loadtxt(folder / "los_adj.csv", delimiter=","), rtol=1e-6)


@pytest.mark.filterwarnings("ignore")
def test_dcrnns_files(real_data):
    folder, plain = real_data("formats") / "dcrnn", real_data("metr_la_20")
    data, frame = (
        GraphSeries.read(folder / "metr-la-20x14d.h5", folder / "adj_mx.pkl"),
        pd.read_hdf(folder / "metr-la-20x14d.h5"),
    )
    _, place, matrix = pickle.loads((folder / "adj_mx.pkl").read_bytes(), encoding="latin1")
    order = [place[name] for name in frame.columns]
    assert data.times.equals(frame.index)
    np.testing.assert_array_equal(data.values[..., 0], frame)
    np.testing.assert_array_equal(adjacency(data), matrix[np.ix_(order, order)])
    same = GraphSeries.read(plain / "speed.npz", plain / "adj.npy", missing=0)
    np.testing.assert_array_equal(np.nan_to_num(same.values), np.load(plain / "speed.npz")["data"])
    np.testing.assert_allclose(adjacency(same), np.load(plain / "adj.npy"))


def test_the_bay_areas_distances_and_coordinates(real_data):
    folder = real_data("formats") / "dcrnn"
    sensors = pd.read_csv(folder / "graph_sensor_locations_bay.csv", header=None)[::-1]
    series, roads = series_of(sensors[0].tolist()), folder / "distances_bay_2017.csv"
    with pytest.raises(ValueError, match="edge_values"):
        GraphSeries.from_frame(series, roads)
    expected = kernel_matrix(pd.read_csv(roads, header=None), sensors[0])
    np.testing.assert_allclose(
        adjacency(GraphSeries.from_frame(series, roads, edge_values="distances")), expected, rtol=1e-6
    )
    near, lengths = (
        GraphSeries.from_frame(series, folder / "graph_sensor_locations_bay.csv"),
        haversine(sensors[[1, 2]].to_numpy()),
    )
    np.testing.assert_allclose((lengths * (adjacency(near) > 0)).sum(0), np.sort(lengths)[:, 1:9].sum(1))


def test_pems_files(real_data, tmp_path):
    folder, raw_ids = real_data("pems08"), real_data("formats") / "pems03"
    data = GraphSeries.read(folder / "pems08_flow_tail.npz", folder / "distance.csv")
    np.testing.assert_array_equal(data.values, np.load(folder / "pems08_flow_tail.npz")["data"])
    np.testing.assert_allclose(
        adjacency(data), kernel_matrix(pd.read_csv(folder / "distance.csv"), range(170)), rtol=1e-6
    )
    ids = (raw_ids / "PEMS03.txt").read_text().split()
    np.save(tmp_path / "flow.npy", np.zeros((2, len(ids))))
    data = GraphSeries.read(tmp_path / "flow.npy", raw_ids / "PEMS03.csv", node_ids=raw_ids / "PEMS03.txt")
    np.testing.assert_allclose(adjacency(data), kernel_matrix(pd.read_csv(raw_ids / "PEMS03.csv"), ids), rtol=1e-6)


def test_libcity(real_data):
    folder = real_data("formats") / "libcity"
    data, dyna, rel = (
        GraphSeries.read(folder),
        pd.read_csv(folder / "HZMETRO.dyna"),
        pd.read_csv(folder / "HZMETRO.rel"),
    )
    assert (data.channel_names, data.steps_per_day) == (["inflow", "outflow"], 144)
    np.testing.assert_array_equal(
        data.values, dyna[["inflow", "outflow"]].to_numpy().reshape(80, -1, 2).transpose(1, 0, 2)
    )
    np.testing.assert_array_equal(adjacency(data), rel["connection"].to_numpy().reshape(80, 80))


def test_bicycle_counts(real_data):
    counts, stations = (
        real_data("formats") / f"long_csv/Station{name}-Bicycle.csv" for name in ("DailyTimeSeries", "Locations")
    )
    data, rows = GraphSeries.read(counts, stations, neighbours=3), pd.read_csv(counts, parse_dates=["date"])
    expected = rows.pivot_table("count", "date", "station").asfreq("D")
    assert data.node_ids == list(map(str, expected.columns))
    assert data.times.equals(expected.index)
    np.testing.assert_array_equal(data.values[..., 0], expected)
    np.testing.assert_array_equal(
        data.coordinates, pd.read_csv(stations, index_col=0).loc[expected.columns, ["lat", "lon"]]
    )


def test_the_large_graph_and_the_bike_docks(real_data):
    folder, bikes = real_data("pems_11160"), real_data("nyc_bike") / "bike_drop_tail.npz"
    sensors, file = pd.read_csv(folder / "graph_sensor_locations_11k.csv"), np.load(folder / "adj_coo.npz")
    data = GraphSeries.from_frame(series_of(sensors["sensor_id"].tolist()), folder / "adj_coo.npz")
    order = np.lexsort(file["edge_index"][::-1])
    np.testing.assert_array_equal(data.edge_index, file["edge_index"][:, order])
    np.testing.assert_allclose(data.edge_weight, file["edge_weight"][order], rtol=1e-6)
    near = GraphSeries.from_frame(data.to_frame(), folder / "graph_sensor_locations_11k.csv")
    assert (near.edge_index[1].bincount() == 8).all()
    np.testing.assert_array_equal(GraphSeries.read(bikes).values, np.load(bikes)["data"])
