import pytest
import torch
from scipy.sparse import csr_array

from pyg_st_ext.graph import Graph, k_hop_pattern, localized_graph, random_walks, scaled_laplacian
from pyg_st_ext.graph.hops import compute_reachability
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_ring,
    to_dense_adjacency,
    to_dense_matrix,
)
from tests.reference import astgcn, stsgcn


def to_dense(matrix):
    return to_dense_matrix(matrix.pattern, matrix.weight)


def test_random_walks_match_known_values():
    reverse, forward = random_walks(Graph(torch.tensor([[0, 0, 1, 2], [1, 2, 2, 0]]), torch.tensor([2.0, 1, 3, 4])))
    torch.testing.assert_close(to_dense(reverse), torch.tensor([[0, 2 / 3, 1 / 3], [0, 0, 1], [1, 0, 0]]))
    torch.testing.assert_close(to_dense(forward), torch.tensor([[0, 0, 1], [1, 0, 0], [1 / 4, 3 / 4, 0]]))


@pytest.mark.parametrize("num_nodes", [NODES, 300])
def test_scaled_laplacian_with_exact_lambda_max_matches_reference(num_nodes):
    edge_index = torch.cat([make_ring(num_nodes, 1), torch.randint(num_nodes, (2, 3 * num_nodes))], dim=1)
    weight = torch.rand(edge_index.size(1), dtype=torch.float64, requires_grad=True)
    laplacian = scaled_laplacian(Graph(edge_index, weight), None, "exact")
    assert_same_function(
        to_dense(laplacian).T,
        astgcn.scaled_laplacian(to_dense_adjacency(edge_index, weight, num_nodes)),
        [weight],
        1e-7,
    )


@pytest.mark.parametrize(("closed", "expected"), [(False, 1), (True, 2)])
def test_exact_lambda_max_is_accurate_on_long_directed_path_and_cycle(closed, expected):
    edge_index = make_ring(3000, 1)[:, : None if closed else -1]
    laplacian = scaled_laplacian(Graph(edge_index), None, "exact")
    assert laplacian.weight.min().item() == pytest.approx(-2 / expected, rel=1e-2)


@pytest.mark.parametrize("lambda_max", ["exact", None])
def test_scaled_laplacian_without_edges_is_negative_identity(lambda_max):
    laplacian = scaled_laplacian(Graph(torch.tensor([[1], [1]]), num_nodes=3), None, lambda_max)
    assert torch.equal(to_dense(laplacian), -torch.eye(3))


@pytest.mark.parametrize("num_hops", range(4))
def test_k_hop_pattern_matches_reference(num_hops):
    edge_index, weight = make_edge_case_graph()
    pattern = k_hop_pattern(Graph(edge_index, num_nodes=NODES).pattern, num_hops)
    expected = astgcn.polynomial_pattern(to_dense_adjacency(edge_index, weight), num_hops + 1).T.nonzero().T
    assert torch.equal(torch.stack([pattern.target, pattern.source]), expected)
    adjacency = csr_array((to_dense_adjacency(edge_index, weight).T > 0).numpy())
    chunked = compute_reachability(adjacency, num_hops, chunk_pairs=5)
    assert [index.tolist() for index in chunked.tocoo().coords] == expected.tolist()


def test_k_hop_pattern_rejects_hub_that_exceeds_pair_limit():
    spokes = torch.stack([torch.arange(1, 10_000), torch.zeros(9999, dtype=torch.long)])
    star = Graph(torch.cat([spokes, spokes.flip(0)], dim=1))
    with pytest.raises(ValueError, match=r"node 0 alone has 9,999.*recursion='elementwise'"):
        k_hop_pattern(star.pattern, 2)


@pytest.mark.parametrize("weighted", [False, True])
def test_localized_graph_matches_reference(weighted):
    edge_index, weight = make_edge_case_graph()
    matrix = localized_graph(Graph(edge_index, weight, NODES), weighted)
    assert torch.equal(to_dense(matrix), stsgcn.localized_adjacency(to_dense_adjacency(edge_index, weight), weighted))
    assert matrix.pattern.num_entries == 3 * 10 + 7 * NODES
