"""Nearest-neighbor search over node profiles by dynamic time warping (DTW)."""

import numpy as np
from scipy.spatial import KDTree

NUM_SKETCH_POINTS = 12
CHUNK_PAIRS = 2**13


def find_dtw_neighbors(
    profiles: np.ndarray,
    num_neighbors: int,
    band: int,
    num_candidates: int | None = None,
    chunk_pairs: int = CHUNK_PAIRS,
) -> np.ndarray:
    """Return `[N, num_neighbors]`: each node, then its nearest neighbors by banded DTW. Ties go to the lower index.

    Args:
        profiles: `[steps, N, F]`.
        num_neighbors: Includes the node itself, and is capped at `N`.
        band: The Sakoe-Chiba radius: the maximum offset in steps between two matched points.
        num_candidates: Compare each node only with this many nodes, preselected by the Euclidean distance of
            downsampled profiles. By default, compare all pairs.
        chunk_pairs: The approximate number of pairs that are compared at once.
    """
    num_nodes = profiles.shape[1]
    num_candidates = num_nodes if num_candidates is None else min(num_nodes, max(num_candidates, num_neighbors))
    if num_candidates == num_nodes:
        candidates = np.broadcast_to(np.arange(num_nodes), (num_nodes, num_nodes))
    else:
        candidates = _select_candidates(profiles, num_candidates)
    profiles = np.ascontiguousarray(profiles.transpose(0, 2, 1), dtype=np.float32)
    num_chunks = min(num_nodes, -(-num_nodes * num_candidates // chunk_pairs))
    neighbors = []
    for rows in np.array_split(np.arange(num_nodes), num_chunks):
        columns = candidates[rows]
        queries = profiles.take(rows.repeat(num_candidates), 2)
        distance = compute_dtw_distance(queries, profiles.take(columns.ravel(), 2), band)
        distance = np.where(columns == rows[:, None], -1, distance.reshape(columns.shape))
        neighbors.append(np.take_along_axis(columns, np.lexsort((columns, distance))[:, :num_neighbors], axis=1))
    return np.concatenate(neighbors)


def compute_dtw_distance(x: np.ndarray, y: np.ndarray, band: int) -> np.ndarray:
    """Compute the DTW distance with L1 cost for each pair of series in `x` and `y`, both `[steps, F, pairs]`."""
    num_steps = len(x)
    # Row i stores C[i, j] at index j − i + band + 1, with one cell of infinite padding at each end.
    previous_row = np.full((2 * band + 3, x.shape[2]), np.inf, dtype=x.dtype)
    previous_row[band + 1] = 0
    for i in range(num_steps):
        y_start = max(0, i - band)
        y_stop = min(num_steps, i + band + 1)
        start = y_start - i + band + 1
        stop = y_stop - i + band + 1
        cost = np.abs(x[i] - y[y_start:y_stop]).sum(axis=1)
        row = np.full_like(previous_row, np.inf)
        row[start:stop] = cost + np.minimum(previous_row[start:stop], previous_row[start + 1 : stop + 1])
        for index in range(start + 1, stop):
            np.minimum(row[index], row[index - 1] + cost[index - start], out=row[index])
        previous_row = row
    return previous_row[band + 1]


def _select_candidates(profiles: np.ndarray, num_candidates: int) -> np.ndarray:
    segments = np.array_split(profiles, min(len(profiles), NUM_SKETCH_POINTS))
    sketch = np.concatenate([segment.mean(axis=0) for segment in segments], axis=1)
    candidates = KDTree(sketch).query(sketch, range(1, num_candidates + 1), workers=-1)[1]
    # With many equal profiles, the query may omit the node itself.
    nodes = np.arange(len(candidates))
    candidates[:, -1] = np.where((candidates == nodes[:, None]).any(axis=1), candidates[:, -1], nodes)
    return candidates
