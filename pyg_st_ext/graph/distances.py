"""Graph construction from distances and coordinates."""

import numpy as np
from scipy.spatial import KDTree

from pyg_st_ext._validation import check_counts

EARTH_RADIUS_KM = 6371.0088


def compute_gaussian_weights(distances: np.ndarray, width: float | None = None, threshold: float = 0.1) -> np.ndarray:
    """Compute DCRNN's edge weights `exp(−(d / width)²)`, and set those below `threshold` to 0.

    `width` defaults to the standard deviation of the finite distances.
    """
    if (invalid := ~(distances >= 0)).any():
        raise ValueError(f"Expected distances of 0 or more, got {distances[invalid][0]}.")
    if not 0 <= threshold <= 1 or not (width is None or width > 0):
        raise ValueError(f"Expected a kernel width above 0 and a threshold from 0 to 1, got {width} and {threshold}.")
    finite = np.isfinite(distances)
    if width is None:
        if not finite.any() or np.ptp(distances[finite]) == 0:
            return finite.astype(float)
        width = distances[finite].std()
    weights = np.exp(-np.square(distances / width))
    return np.where(weights < threshold, 0, weights)


def build_knn_graph(coordinates: np.ndarray, num_neighbors: int = 8) -> tuple[np.ndarray, np.ndarray]:
    """Return the edges `[2, E]` into each node from its nearest neighbors, and their great-circle lengths in km.

    `coordinates` is `[N, 2]`: latitude and longitude in degrees.
    """
    check_counts(neighbours=num_neighbors)
    if (invalid := ~(np.abs(coordinates) <= (90, 360)).all(axis=1)).any():
        raise ValueError(f"Expected a latitude and a longitude in degrees, got {coordinates[invalid][0].tolist()}.")
    latitude, longitude = np.radians(coordinates).T
    # On the unit sphere, chord length is monotonic in great-circle distance.
    points = np.stack([np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)], 1)
    num_neighbors = min(num_neighbors, len(points) - 1)
    nodes = np.arange(len(points))[:, None]
    chord_lengths, indices = KDTree(points).query(points, range(1, num_neighbors + 2))
    # With duplicate coordinates, a node's first match may be another node.
    mask = indices != nodes
    mask &= mask.cumsum(axis=1) <= num_neighbors
    edge_index = np.stack([indices[mask], np.broadcast_to(nodes, indices.shape)[mask]])
    return edge_index, 2 * EARTH_RADIUS_KM * np.arcsin(np.minimum(chord_lengths[mask] / 2, 1))
