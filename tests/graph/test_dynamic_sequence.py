import pickle
import sys

import numpy as np
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric_temporal.signal import (
    DynamicGraphStaticSignal,
    DynamicGraphTemporalSignal,
    StaticGraphTemporalSignal,
    temporal_signal_split,
)

from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.dynamic import GraphSequence

EDGES = [[[1, 0], [2, 1]], [], [[0], [3]]]
WEIGHTS = [[2.0, 3.0], [], [5.0]]
PRESENT = [[True, True, True, False], [False, True, False, False], [True, False, False, True]]


def listed(sequence):
    return [(graph.edge_index.tolist(), graph.edge_weight.tolist()) for graph in sequence]


def test_graphs_come_as_tensors_arrays_or_lists_and_are_copied():
    edges = [EdgeIndex([[1, 0], [2, 1]]), None, np.array([[0], [3]], np.uint32)]
    weights, x = [torch.tensor([2.0, 3.0]), [], None], np.ones((3, 5, 2), np.float32)
    sequence = GraphSequence.from_graphs(edges, weights, x=x)
    edges[2][:], weights[0][:], x[:] = 0, 0, 0
    assert listed(sequence) == [([[1, 0], [2, 1]], [2, 3]), ([[], []], []), ([[0], [3]], [1])]
    assert (len(sequence), sequence.num_nodes, sequence.num_edges, sequence.x.sum()) == (3, 5, 3, 30)
    assert all(isinstance(graph, Graph) and graph.num_nodes == 5 and graph.present is None for graph in sequence)
    assert sequence[0].dtype == torch.float32
    assert len(GraphSequence.from_graphs([])) == 0


@pytest.mark.parametrize("present", [None, PRESENT])
def test_a_graph_is_kept_shared_with_slices_and_left_out_of_pickles(present):
    sequence = GraphSequence.from_graphs(EDGES, WEIGHTS, present=present, x=torch.randn(3, 4))
    size = len(pickle.dumps(sequence))
    assert sequence[1:][1:][0] is sequence[2] is sequence[-1] is sequence[np.int64(2)] is sequence.with_x(None)[2]
    assert len(pickle.dumps(sequence)) == size
    assert listed(pickle.loads(pickle.dumps(sequence[1:]))) == listed(sequence)[1:]
    assert torch.equal(sequence[-2:].x, sequence.x[1:])
    assert len(sequence[2:1]) == 0
    with pytest.raises(IndexError, match="one of 3 snapshots, got -4"):
        sequence[-4]
    with pytest.raises(ValueError, match="stride of 2"):
        sequence[::2]


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (PRESENT, PRESENT),
        (np.array(PRESENT, int), PRESENT),
        (GraphSequence.from_graphs([[]] * 3, present=PRESENT).presence, PRESENT),
        ("active", [[1, 1, 1, 0], [0, 0, 0, 0], [1, 0, 0, 1]]),
        ("span", [[1, 1, 1, 0], [1, 0, 0, 0], [1, 0, 0, 1]]),
    ],
)
def test_nodes_come_and_go(present, expected):
    sequence = GraphSequence.from_graphs(EDGES, present=present)
    assert [graph.present.tolist() for graph in sequence] == sequence.present.tolist() == expected
    assert sequence[1:].present.tolist() == expected[1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_nodes": 3}, "snapshot 2: Expected nodes 0 to 2 in edge_index, got 3"),
        ({"num_nodes": 2**32}, "key fits int64, got 4,294,967,296"),
        ({"edge_weights": [None]}, "edge_weights for each of 3 snapshots, got 1"),
        ({"edge_weights": [[1], None, None]}, "snapshot 0: Expected one weight for each of 2 edges"),
        ({"edge_weights": [None, None, [np.nan]]}, "finite edge weights, got nan"),
        ({"edge_weights": [torch.ones(2, requires_grad=True), None, None]}, "needs a gradient"),
        ({"x": np.ones((2, 4))}, r"x of shape \[3, 4, ...\], got \[2, 4\]"),
        ({"x": [[1], [1, 2], [1]]}, "x with parts of one shape"),
        ({"present": PRESENT[:2]}, "present for each of 3 snapshots, got 2"),
        ({"present": PRESENT[::-1]}, "absent node 1 in snapshot 0"),
        ({"present": np.full((3, 4), 2)}, "booleans, or 0 and 1, got 2"),
        ({"present": "all"}, "'active', 'span'; got 'all'"),
    ],
)
def test_bad_graphs_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GraphSequence.from_graphs(EDGES, **options)


def test_a_signal_holds_the_graphs_and_their_presence():
    x, y = torch.randn(3, 4, 2), np.array(PRESENT)
    signal = GraphSequence.from_graphs(EDGES, WEIGHTS, present=PRESENT, x=x).to_signal(targets=y)
    assert isinstance(signal, DynamicGraphTemporalSignal)
    assert [snapshot.edge_attr.tolist() for snapshot in signal] == WEIGHTS
    assert [snapshot.present.tolist() for snapshot in signal] == [snapshot.y.tolist() for snapshot in signal] == PRESENT
    late = GraphSequence.from_signal(pickle.loads(pickle.dumps(temporal_signal_split(signal, 0.4)[1])))
    assert late.present.tolist() == PRESENT[1:]
    assert torch.equal(late.x, x[1:])


def test_a_signal_without_features_keeps_its_isolated_nodes():
    signal = GraphSequence.from_graphs(EDGES, num_nodes=9).to_signal()
    back = GraphSequence.from_signal(signal)
    assert (signal[0].num_nodes, back.num_nodes, back.x, back.presence) == (9, 9, None, None)


def test_what_a_signal_holds_once_is_stored_once():
    edge_index, features = np.array(EDGES[0]), np.random.default_rng(0).random((3, 4, 2))
    signal = StaticGraphTemporalSignal(edge_index, np.array([2, 3]), features, [None] * 3)
    next(iter(signal))
    sequence = GraphSequence.from_signal(signal)
    assert signal.t == 1
    assert sequence[0] is sequence[2]
    assert listed(sequence) == [(EDGES[0], [2, 3])] * 3
    assert torch.equal(sequence.x[1], signal[1].x)
    sequence = GraphSequence.from_signal(DynamicGraphStaticSignal(EDGES, WEIGHTS, features[0], [None] * 3))
    assert (sequence.x.shape, sequence.x.stride(0)) == ((3, 4, 2), 0)


def test_a_changing_node_count_means_that_nodes_come_and_go():
    features = [np.ones((count, 2)) for count in (3, 1, 4)]
    sequence = GraphSequence.from_signal(DynamicGraphTemporalSignal(EDGES, WEIGHTS, features, [None] * 3))
    assert sequence.x is None
    for each in (sequence, GraphSequence.from_signal(sequence.to_signal(features))):
        assert each.present.tolist() == [[1, 1, 1, 0], [1, 0, 0, 0], [1, 1, 1, 1]]


def test_bad_signals_are_refused(monkeypatch):
    sequence = GraphSequence.from_graphs(EDGES)
    with pytest.raises(TypeError, match=r"PyG-T signal.* got list"):
        GraphSequence.from_signal([])
    with pytest.raises(ValueError, match="targets for each of 3 snapshots, got 2"):
        sequence.to_signal(targets=np.ones((2, 4)))
    with pytest.raises(ValueError, match=r"features for 4 nodes, got shape \[2\]"):
        sequence.to_signal(np.ones((3, 2)))
    monkeypatch.setitem(sys.modules, "torch_geometric_temporal.signal", None)
    with pytest.raises(ImportError, match=r"\[pygt\]"):
        sequence.to_signal()
