"""Places for the nodes of a graph that has no coordinates."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components, dijkstra

PIVOTS = 30


def layout(edge_index: np.ndarray, num_nodes: int) -> np.ndarray:
    """`[N, 2]`. Each component is drawn by its hop distances, and they are set in rows, the largest first."""
    edges = scipy.sparse.csr_array((np.ones(edge_index.shape[1]), tuple(edge_index)), shape=(num_nodes, num_nodes))
    _, component = connected_components(edges, directed=False)
    groups = np.split(component.argsort(kind="stable"), np.bincount(component).cumsum()[:-1])
    places, width = np.zeros((num_nodes, 2)), 1.3 * np.sqrt(num_nodes) + 1
    left = top = row_height = 0.0
    for nodes in sorted(groups, key=len, reverse=True):
        points = _by_hops(edges[nodes][:, nodes]) if len(nodes) > 1 else np.zeros((1, 2))
        size = np.ptp(points, axis=0) + 1
        if left and left + size[0] > width:
            left, top, row_height = 0.0, top - row_height, 0.0
        places[nodes] = points - points.min(axis=0) + (left, top - size[1])
        left, row_height = left + size[0], max(row_height, size[1])
    return places


def _by_hops(edges: scipy.sparse.csr_array) -> np.ndarray:
    """Scaling by the distances to a few far-flung nodes, which takes time linear in the edges."""
    size, hops = edges.shape[0], []
    nearest = np.full(size, np.inf)
    for _ in range(min(PIVOTS, size)):
        hops.append(dijkstra(edges, directed=False, unweighted=True, indices=int(nearest.argmax())))
        nearest = np.minimum(nearest, hops[-1])
    squares = np.square(hops).T
    left, strengths, _ = np.linalg.svd(
        squares - squares.mean(0) - squares.mean(1)[:, None] + squares.mean(), full_matrices=False
    )
    points = left[:, :2] * np.sqrt(strengths[:2])
    # Nodes with the same distances would lie on top of each other.
    return points * np.sqrt(size) / np.ptp(points, axis=0).max() + np.random.default_rng(0).normal(0, 0.12, (size, 2))
