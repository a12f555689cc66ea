"""Graph files, matched to a series by id."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from pyg_st_ext import GraphSeries
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.distances import build_knn_graph
from tests.helpers import to_dense_adjacency

IDS = ["30", "10", "40", "20"]
WEIGHTS = np.array([[1, 0.5, 0, 0], [0, 1, 0.25, 0], [0, 0, 1, 0], [0.75, 0, 0, 1]])
MATRIX = pd.DataFrame(WEIGHTS, IDS, IDS)
SORTED = MATRIX.sort_index().sort_index(axis=1)
EDGES = MATRIX.stack().loc[lambda weight: weight > 0].rename_axis(["From", "To"]).reset_index(name="Weight")
ROADS = "from,to,distance\n30,10,1\n10,40,2\n20,30,9\n"


def adjacency(data):
    return to_dense_adjacency(data.edge_index, data.edge_weight, data.num_nodes).numpy()


@pytest.fixture
def read(tmp_path):
    def read(content, name="graph.csv", ids=IDS, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return GraphSeries.from_frame(pd.DataFrame(np.ones((3, 4)), columns=ids), tmp_path / name, **options)

    return read


FORMS = {
    "bare matrix": MATRIX.to_csv(header=False, index=False),
    "matrix with spaces": MATRIX.to_csv(header=False, index=False, sep=" "),
    "matrix with ids": SORTED.to_csv(),
    "matrix with ids above": SORTED.to_csv(index=False),
    "matrix with ids beside": SORTED.to_csv(header=False),
    "matrix with rows in another order": SORTED[::-1].rename_axis("id").to_csv(sep=";", decimal=","),
    "matrix of more nodes": SORTED.reindex(index=[*IDS, "50"], columns=["50", *IDS], fill_value=0.1).to_csv(),
    "matrix with blanks for 0": "Title\n" + SORTED.replace(0, np.nan).to_csv(),
    "edges": EDGES.to_csv(index=False),
    "edges, repeated, with other columns": pd.concat([EDGES, EDGES]).assign(road="A1").iloc[:, ::-1].to_csv(),
    "edges without a header": EDGES.to_csv(index=False, header=False),
    "edges with ids as floats": EDGES.astype(float).to_csv(index=False, sep=";", decimal=","),
}


@pytest.mark.parametrize("name", FORMS)
def test_csv_forms(read, name):
    np.testing.assert_array_equal(adjacency(read(FORMS[name])), WEIGHTS)


def test_binary_forms(read, tmp_path):
    np.save(tmp_path / "matrix.npy", WEIGHTS)
    np.savez(tmp_path / "matrix.npz", adj=WEIGHTS)
    scipy.sparse.save_npz(tmp_path / "sparse.npz", scipy.sparse.csr_array(WEIGHTS))
    np.savez(tmp_path / "edges.npz", edge_index=WEIGHTS.nonzero(), edge_weight=WEIGHTS[WEIGHTS > 0])
    EDGES.to_parquet(tmp_path / "edges.parquet")
    for protocol in (0, 2, 4, 5):
        listed = [list(np.array(SORTED.index, dtype=int)), {}, np.asfortranarray(SORTED.to_numpy(">f4"))]
        (tmp_path / f"{protocol}.pkl").write_bytes(pickle.dumps(listed, protocol))
    for path in list(tmp_path.iterdir()):
        np.testing.assert_array_equal(adjacency(read(None, path.name)), WEIGHTS, path.name)


def test_distances_go_through_the_thresholded_kernel(read):
    kernel = np.exp(-np.square(np.array([1, 2, 9]) / np.std([1, 2, 9])))
    assert kernel[2] < 0.1
    for data in (read(ROADS), read(ROADS.replace("distance", "x"), edge_values="distances")):
        assert data.edge_index.tolist() == [[0, 1], [1, 2]]
        np.testing.assert_allclose(data.edge_weight, kernel[:2], rtol=1e-6)
    wide = adjacency(read(ROADS, kernel_width=9, undirected=True))
    np.testing.assert_allclose([wide[0, 3], wide[3, 0]], np.exp(-1), rtol=1e-6)
    matrix = adjacency(read("0,3,inf,0\n0,0,4,0\n0,0,0,0\n0,0,0,0", kernel_width=4))
    np.testing.assert_allclose(matrix, np.eye(4) + np.diag(np.exp([-9 / 16, -1, -np.inf]), 1), rtol=1e-6)


MISTAKES = {
    "from 1 to 9, are weights .* or distances": ROADS.replace("distance", "value"),
    "from 0.25 to 0.75, are weights .* or distances": (MATRIX - np.eye(4)).to_csv(),
    "has no nodes '99'": ROADS + "99,10,3",
    "from 30 to 10 is listed with two values": ROADS + "30,10,3",
    "from 10 to 20 has no value": ROADS + "10,20,",
    "distances of 0 or more, got -9": ROADS.replace("9", "-9"),
    "would leave no edge": "from,to,km\n30,10,100\n10,40,101",
    "Choose from 'weight', 'km'": "from,to,km,weight\n30,10,1,2",
    "lacks the series' nodes '40'": SORTED.rename(index={"40": "41"}, columns={"40": "41"}).to_csv(),
    "series' 4 nodes, got 5": pd.DataFrame(np.eye(5)).to_csv(header=False, index=False),
    "square matrix, got 2 rows and 4 columns": "1,0,0,0\n0,1,0,0",
    "names 'latitude' and 'longitude'": "30,40.1,-73.5\n10,40.2,-73.6",
    "a latitude and a longitude in degrees": "id,lat,lon\n30,100.5,3\n10,4,3\n40,5,3\n20,6,3",
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_named_with_their_file(read, message):
    with pytest.raises(ValueError, match=f"graph.csv.*{message}"):
        read(MISTAKES[message])


def test_a_faulty_first_edge_is_not_taken_for_a_row_of_units(read):
    with pytest.raises(ValueError, match="got 'about 1' in column 'km'"):
        read("from,to,km\na,b,about 1\nb,c,2\nc,d,3", ids=list("abcd"))


def test_positions_count_only_where_one_side_has_no_ids_or_the_user_says_so(read):
    with pytest.raises(ValueError, match="by_position"):
        read("0,1\n3,2")
    for data in (
        read("0,1\n3,2", by_position=True),
        read("0,1\n3,2", ids=None),
        read("30,10\n20,40\n5,6", skip_unknown=True),
    ):
        assert data.edge_index.tolist() == [[0, 3], [1, 2]]
    assert read("A,b\nD,c", ids=list("aBcd")).edge_index.tolist() == [[0, 3], [1, 2]]
    assert read(SORTED.to_csv(), ids=None).node_ids == sorted(IDS)


def test_a_vast_node_number_is_refused_at_once(read):
    with pytest.raises(ValueError, match="nodes 0 to 3, got '1000000000000'"):
        read("0,1\n1000000000000,2", ids=None)
    with pytest.raises(ValueError, match="at most 268,435,456 nodes"):
        Graph(torch.tensor([[0], [10**12]]))


def haversine(degrees):
    latitude, longitude = np.radians(degrees).T
    across = np.cos(latitude[:, None]) * np.cos(latitude) * np.sin((longitude[:, None] - longitude) / 2) ** 2
    return 2 * 6371.0088 * np.arcsin(np.sqrt(np.sin((latitude[:, None] - latitude) / 2) ** 2 + across))


def test_nearest_neighbours_by_great_circle_across_the_date_line_and_at_one_place():
    degrees = np.random.default_rng(0).uniform((60, 170), (89, 190), (40, 2))
    degrees[:, 1] = (degrees[:, 1] + 180) % 360 - 180
    degrees[:6] = degrees[0]
    (source, target), lengths = build_knn_graph(degrees, 3)
    expected = haversine(degrees) + np.diag(np.full(40, np.inf))
    assert (source != target).all()
    np.testing.assert_allclose(lengths, expected[source, target], atol=1e-6)
    np.testing.assert_allclose(lengths.reshape(40, 3), np.sort(expected)[:, :3], atol=1e-6)


@pytest.mark.parametrize("header", ["Sensor,Longitude,Lat\n", ""])
def test_coordinates(read, header):
    data = read(header + "10,-118.1,34\n20,-118.2,34\n99,-118.21,34\n30,-118.4,34\n40,-118.8,34", neighbours=1)
    assert data.edge_index.T.tolist() == [[0, 2], [1, 3], [3, 0], [3, 1]]
    assert data.coordinates[0].tolist() == [34, -118.4]
    assert data.edge_weight[0] < data.edge_weight[2] < data.edge_weight[1]


def test_a_libcity_folder(tmp_path):
    rows = [
        f"{2 * step + place},state,2024-01-01T0{step}:00:00Z,{node},{step + node}"
        for place, node in enumerate((5, 7))
        for step in range(2)
    ]
    (tmp_path / "a.dyna").write_text("\n".join(["dyna_id,type,time,entity_id,speed", *rows]))
    (tmp_path / "a.geo").write_text(
        'geo_id,type,coordinates\n7,Point,"[-118.1, 34]"\n5,Point,"[-118.2, 34]"\n6,Point,"[-119, 34]"'
    )
    data = GraphSeries.read(tmp_path, neighbours=1)
    assert (data.node_ids, data.edge_index.tolist()) == (["7", "5", "6"], [[0, 1, 1], [1, 0, 2]])
    np.testing.assert_array_equal(data.values[..., 0], [[7, 5, np.nan], [8, 6, np.nan]])
    (tmp_path / "a.rel").write_text("rel_id,type,origin_id,destination_id,cost\n0,geo,5,7,0.5\n1,geo,6,7,900")
    assert GraphSeries.read(tmp_path).edge_index.tolist() == [[1], [0]]
    (tmp_path / "config.json").write_text(json.dumps({"info": {"set_weight_link_or_dist": "link"}}))
    assert GraphSeries.read(tmp_path).edge_weight.tolist() == [1, 1]


@pytest.mark.parametrize("label", [None, "index", "sensor_id"])
@pytest.mark.parametrize("form", ["csv", "parquet", "frame"])
def test_coordinates_with_the_ids_in_the_index(read, tmp_path, form, label):
    places = pd.DataFrame({"lat": 52.5, "lon": [13.4, 13.5, 13.7, 14.1]}, pd.Index(IDS, name=label))
    if form == "frame":
        data = GraphSeries.from_frame(MATRIX.reset_index(drop=True), places.sort_index(), neighbours=1)
    else:
        getattr(places.sort_index(), f"to_{form}")(tmp_path / f"graph.{form}")
        data = read(None, f"graph.{form}", neighbours=1)
    np.testing.assert_array_equal(data.coordinates, places)


def test_a_large_number_for_no_road_is_not_taken_as_a_weight(read):
    with pytest.raises(ValueError, match="are weights"):
        read(MATRIX.replace({0: 99999, 1: 99999}).to_csv())


def test_distances_with_units_are_not_left_out(read):
    with pytest.raises(ValueError, match="got '1 km'"):
        read("from,to,distance\n30,10,1 km\n10,40,2 km\n")


def test_further_forms(read, tmp_path):
    np.savetxt(tmp_path / "edges.txt", EDGES.to_numpy(float))
    reversed_edges = EDGES[["To", "From", "Weight"]].to_csv(index=False, header=["to_stop", "from_stop", "weight"])
    for data in (
        read(None, "edges.txt"),
        read(reversed_edges),
        read(pd.DataFrame(WEIGHTS).to_csv(), by_position=True),
        GraphSeries.from_frame(MATRIX.reset_index(drop=True), SORTED),
    ):
        np.testing.assert_array_equal(adjacency(data), WEIGHTS)
