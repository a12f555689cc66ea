"""The preprocessing of CCRNN and PDFormer, against dense references."""

from functools import partial

import numpy as np
import pytest
import torch

from pyg_st_ext.graph import Graph, generate_graph, k_hop_pattern, low_rank, positions, warping
from pyg_st_ext.models.delay_patterns import compute_delay_patterns, update_k_shape_centroids, z_normalize
from pyg_st_ext.ops.tiling import partition_nodes
from tests.helpers import make_ring, to_dense_adjacency, to_dense_matrix
from tests.reference import ccrnn, pdformer


def make_random_walk_series(steps, nodes, channels=2):
    return np.random.default_rng(0).normal(size=(steps, nodes, channels)).cumsum(axis=0)


def generate_dense_graph(values, **options):
    return ccrnn.generated_adjacency(torch.tensor((values - values.mean()) / values.std()), **options)


@pytest.mark.parametrize("kernel", ["official", "gaussian"])
@pytest.mark.parametrize("landmarks", [None, 40], ids=["streamed", "all nodes as landmarks"])
@pytest.mark.parametrize(
    "generate",
    [generate_graph, partial(low_rank.compute_graph_factors, chunk_numel=300)],
    ids=["one chunk", "many chunks"],
)
def test_generate_graph_matches_truncated_svd(kernel, landmarks, generate):
    values = 50 + make_random_walk_series(30, 40)
    expected = generate_dense_graph(values, xi=3, kernel=kernel)
    for rank in (40, 6):
        left, right = generate(values, rank, 3, kernel, landmarks)
        singular_values = torch.linalg.svdvals(expected)
        torch.testing.assert_close(
            (left @ right.T - expected).norm(), singular_values[rank:].norm(), rtol=1e-6, atol=1e-6
        )
        for factor in (left, right):
            torch.testing.assert_close(factor.square().sum(dim=0), singular_values[:rank], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("landmarks", "tolerance"), [(None, 1e-3), (100, 0.03)])
def test_generate_graph_with_subspace_iteration_is_close_to_truncated_svd(landmarks, tolerance):
    values = make_random_walk_series(60, 300)
    left, right = low_rank.compute_graph_factors(values, 10, 20, "official", landmarks, max_dense_nodes=0)
    expected = generate_dense_graph(values)
    assert (left @ right.T - expected).norm() < torch.linalg.svdvals(expected)[10:].norm() + tolerance * expected.norm()


@pytest.mark.parametrize("values", [np.ones((5, 4)), np.full((5, 4), np.nan), np.arange(5)[:, None]])
def test_degenerate_series_give_finite_factors(values):
    assert all(factor.isfinite().all() for factor in generate_graph(values))


@pytest.mark.parametrize(("steps", "band"), [(1, 2), (9, 0), (9, 2), (4, 6)])
def test_dtw_neighbors_match_reference(steps, band):
    profiles = make_random_walk_series(steps, 12).round()
    profiles[:, 7] = profiles[:, 2]
    expected = pdformer.dtw_neighbours(torch.tensor(profiles).transpose(0, 1), 5, band)
    np.testing.assert_array_equal(warping.find_dtw_neighbors(profiles, 5, band, chunk_pairs=30), expected)


def test_dtw_candidate_search_has_high_recall_and_includes_query_node():
    profiles = make_random_walk_series(48, 200, 1)
    exact, approximate = (warping.find_dtw_neighbors(profiles, 5, 3, num_candidates) for num_candidates in (None, 30))
    assert (exact == approximate).mean() > 0.95
    assert warping.find_dtw_neighbors(np.ones((4, 40, 1)), 3, 1, num_candidates=5)[:, 0].tolist() == list(range(40))


@pytest.mark.parametrize("max_dense_nodes", [1024, 0], ids=["dense", "Lanczos"])
def test_laplacian_eigenvectors_skip_one_zero_eigenvalue_per_component(max_dense_nodes):
    edge_index = torch.cat([make_ring(40), 40 + make_ring(25), torch.tensor([[66], [66]])], dim=1)
    weight = torch.rand(edge_index.size(1), dtype=torch.float64) + 0.1
    W = to_dense_adjacency(edge_index, weight, 68)
    _, expected = pdformer.laplacian_eigenvectors(W.maximum(W.T), 8)
    features = torch.tensor(positions.compute_laplacian_eigenvectors(Graph(edge_index, weight, 68), 8, max_dense_nodes))
    torch.testing.assert_close((features.T @ expected).abs(), torch.eye(8).double(), rtol=0, atol=1e-3)


def test_k_shape_update_matches_reference():
    windows, centroids = (
        z_normalize(make_random_walk_series(4, 60).transpose(1, 0, 2)),
        z_normalize(make_random_walk_series(4, 5).transpose(1, 0, 2)),
    )
    members, old_centroids = torch.tensor(windows), torch.tensor(centroids)
    cluster = pdformer.assign_shapes(members, old_centroids)
    expected = [pdformer.update_centroid(members[cluster == index], old_centroids[index]) for index in range(5)]
    np.testing.assert_allclose(update_k_shape_centroids(windows, centroids), torch.stack(expected), atol=1e-9)


def test_delay_patterns_recover_known_shapes_despite_nan():
    values = np.arange(50.0)[:, None, None] * np.array([1, -3])[:, None]
    values[20] = np.nan
    patterns = compute_delay_patterns(values, 2, 3)[..., 0]
    np.testing.assert_allclose(sorted(patterns.tolist()), 1.5**0.5 * np.array([[-1, 0, 1], [1, 0, -1]]), atol=1e-9)
    assert not compute_delay_patterns(values * np.nan, 2, 3).any()


@pytest.mark.parametrize("max_sources", [1, 4, 9, 30])
def test_capped_k_hop_pattern_stops_at_last_complete_hop(max_sources):
    edge_index = torch.cat([torch.randint(30, (2, 50)), torch.stack([torch.arange(20), torch.full((20,), 3)])], dim=1)
    hops = pdformer.hop_distances(to_dense_adjacency(edge_index, torch.ones(70), 30)).T
    max_hops = 1 + sum((hops <= count).sum(dim=1, keepdim=True) <= max_sources for count in (2, 3))
    pattern = k_hop_pattern(Graph(edge_index, num_nodes=30).pattern, 3, max_sources)
    assert torch.equal(to_dense_matrix(pattern, torch.ones(pattern.num_entries)) > 0, hops <= max_hops)


def test_laplacian_eigenvectors_span_repeated_eigenvalues():
    W = to_dense_adjacency(make_ring(300, 1), torch.ones(300).double(), 300)
    values, _ = pdformer.laplacian_eigenvectors(W + W.T, 8)
    features = torch.tensor(positions.compute_laplacian_eigenvectors(Graph(make_ring(300, 1)), 8, max_dense_nodes=0))
    projected = features.T @ pdformer.normalized_laplacian(W + W.T) @ features
    torch.testing.assert_close(projected, values.diag(), rtol=0, atol=1e-5)


def test_partition_is_balanced_with_small_edge_cut():
    edge_index = torch.randperm(700)[make_ring(700)]
    group = partition_nodes(Graph(edge_index).pattern, 7)
    assert group.bincount().tolist() == [100] * 7
    assert (group[edge_index[0]] != group[edge_index[1]]).float().mean() < 0.03
