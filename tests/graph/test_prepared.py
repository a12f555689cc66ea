import copy
import pickle

import pytest
import torch

from pyg_st_ext.graph import Graph, as_graph, cache, clear_cache, fold_copies, random_walks
from tests.helpers import NODES, make_edge_case_graph, make_ring, to_dense_adjacency, to_dense_matrix


def test_pattern_and_transpose_match_dense_adjacency():
    edge_index, weight = make_edge_case_graph()
    graph = Graph(edge_index, weight, NODES)
    pattern, merged = graph.pattern, graph.merged(graph.edge_weight)
    assert torch.equal(to_dense_matrix(pattern, merged), to_dense_adjacency(edge_index, weight).T)
    assert torch.equal(
        to_dense_matrix(pattern.transposed, merged[pattern.by_source]), to_dense_adjacency(edge_index, weight)
    )
    assert pattern.rowptr.tolist() == [0, 0, 2, 5, 7, 9, 10, 11, 11]


def test_as_graph_caches_by_content():
    edge_index, weight = make_edge_case_graph()
    graph = as_graph(edge_index, weight, NODES)
    assert as_graph(edge_index.int(), weight.clone().unsqueeze(1), NODES) is graph
    assert as_graph(edge_index, weight, NODES + 1) is not graph
    assert as_graph(edge_index, None, NODES).edge_weight.eq(1).all()
    assert as_graph(edge_index, 2 * weight, NODES).pattern is graph.pattern


def test_as_graph_detects_in_place_updates_and_preserves_cached_graph():
    edge_index, weight = make_edge_case_graph()
    before = as_graph(edge_index, weight, NODES)
    weight.numpy()[0] = 9  # Bypasses torch's version counter.
    assert as_graph(edge_index, weight, NODES).edge_weight[0] == 9
    edge_index.numpy()[1, 0] = 7
    assert as_graph(edge_index, weight, NODES).pattern.target[-1] == 7
    assert torch.equal(
        to_dense_adjacency(before.edge_index, before.edge_weight), to_dense_adjacency(*make_edge_case_graph())
    )


def test_cache_is_bounded_in_graph_count_and_total_size():
    no_edges = torch.empty(2, 0, dtype=torch.long)
    clear_cache()
    for weight in range(1030):
        as_graph(make_ring(3), torch.full((6,), weight), 3)
    assert len(cache._entries) == 1024
    for nodes in range(2**17, 2**17 + 20):
        as_graph(no_edges, None, nodes)
    assert [entry.graph.num_nodes - 2**17 for entry in cache._entries] == list(range(19, 3, -1))
    as_graph(no_edges, None, 2**24 - 2**18)
    assert [entry.graph.num_nodes for entry in cache._entries] == [2**24 - 2**18, 2**17 + 19]
    clear_cache()
    assert not cache._entries


def test_cache_retains_all_graphs_of_long_signal():
    graphs = [(make_ring(9, 1 + step % 3), torch.rand(9 * (1 + step % 3))) for step in range(100)]
    first = [as_graph(*graph, 9) for graph in graphs]
    assert all(
        as_graph(edges.clone(), weight.clone(), 9) is cached
        for (edges, weight), cached in zip(graphs, first, strict=True)
    )


def test_learned_weights_are_not_cached():
    edge_index, weight = make_edge_case_graph()
    graph = as_graph(edge_index, weight.requires_grad_(), NODES)
    assert all(cached.graph.is_constant for cached in cache._entries)
    before = graph.derive(random_walks)[1].weight
    with torch.no_grad():
        weight[0] = 5
    assert not torch.equal(graph.derive(random_walks)[1].weight, before)


def test_temporarily_frozen_weights_are_not_cached():
    edge_index, weight = make_edge_case_graph()
    graph = Graph(edge_index, weight.requires_grad_(), NODES)
    weight.requires_grad_(False)
    before = graph.to("cpu", torch.float32).derive(random_walks)[1].weight
    weight[0] = 5
    assert not torch.equal(graph.to("cpu", torch.float32).derive(random_walks)[1].weight, before)


def test_graph_is_equal_after_deepcopy_and_pickle():
    graph = Graph(*make_edge_case_graph(), NODES)
    expected = graph.derive(random_walks)[0].weight
    for clone in (copy.deepcopy(graph), pickle.loads(pickle.dumps(graph))):
        assert torch.equal(clone.derive(random_walks)[0].weight, expected)


def test_fold_copies_returns_none_unless_copies_are_equal():
    edge_index, weight = make_edge_case_graph()
    batched_edge_index = torch.cat([edge_index, edge_index.flip(1) + NODES], dim=1)
    weights = torch.cat([weight, weight.flip(0)])
    single = fold_copies(Graph(batched_edge_index, weights, 2 * NODES), 2)
    assert torch.equal(
        to_dense_adjacency(single.edge_index, single.edge_weight), to_dense_adjacency(edge_index, weight)
    )
    assert fold_copies(Graph(batched_edge_index, weights.flip(0).roll(1), 2 * NODES), 2) is None
    assert fold_copies(Graph(batched_edge_index, weights, 2 * NODES), 2, torch.arange(2).repeat(NODES)) is None
    assert fold_copies(Graph(make_ring(2 * NODES)), 2) is None


@pytest.mark.parametrize(
    ("edge_index", "weight", "message"),
    [
        ([[0, 1], [1, 3]], None, "nodes 0 to 2 in edge_index, got 3 at edge 1"),
        ([[0, -1], [1, 2]], None, "got -1 at edge 1"),
        ([[0, 1.5], [1, 2]], None, "whole numbers in edge_index, got 1.5"),
        ([[0, torch.nan], [1, 2]], None, "whole numbers in edge_index, got nan"),
        ([[0, 1], [1, 2], [2, 0]], None, r"\[2, edges\], got \[3, 2\]. Transpose"),
        ([[True], [False]], None, "torch.bool"),
        ([[0, 1], [1, 2]], [1.0], r"each of 2 edges, got edge_weight of shape \[1\]"),
        ([[0, 1], [1, 2]], [1, torch.nan], "finite edge weights, got nan at edge 1"),
        ([[0, 1], [1, 2]], [torch.inf, 1], "got inf at edge 0"),
        ([[0, 1], [1, 2]], [1, -2.0], "0 or more.*got -2.0 at edge 1"),
    ],
)
def test_invalid_edges_and_weights_raise(edge_index, weight, message):
    with pytest.raises(ValueError, match=message):
        random_walks(as_graph(torch.tensor(edge_index), weight and torch.tensor(weight), 3))


def test_as_graph_rejects_bool_edge_index_equal_to_cached_graph():
    as_graph(torch.tensor([[1], [0]]), None, 3)
    with pytest.raises(ValueError, match=r"torch\.bool"):
        as_graph(torch.tensor([[True], [False]]), None, 3)


def test_as_graph_rejects_invalid_formats():
    with pytest.raises(TypeError, match="got ndarray"):
        as_graph(make_ring(3).numpy(), None, 3)
    with pytest.raises(ValueError, match="3 x 3 sparse matrix, got 4 x 4"):
        as_graph(torch.eye(4).to_sparse(), None, 3)
    with pytest.raises(ValueError, match="its own weights"):
        as_graph(torch.eye(3).to_sparse(), torch.ones(3), 3)
    with pytest.raises(ValueError, match="3 nodes, got 4"):
        as_graph(Graph(make_ring(3)), None, 4)
