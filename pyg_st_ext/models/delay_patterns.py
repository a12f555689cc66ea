"""PDFormer's short-term traffic patterns, from k-Shape clustering (Paparrizos and Gravano, SIGMOD 2015)."""

import numpy as np

NUM_SAMPLED_WINDOWS = 20_000
NUM_ITERATIONS = 5


def compute_delay_patterns(values: np.ndarray, num_patterns: int, length: int) -> np.ndarray:
    """Cluster a seeded sample of the NaN-free windows of `[T, N, F]` into centroids `[num_patterns, length, F]`."""
    rng = np.random.default_rng(0)
    centroids = np.zeros((num_patterns, length, values.shape[2]))
    if len(values) < length:
        return centroids
    start, node = rng.integers((len(values) - length + 1, values.shape[1]), size=(NUM_SAMPLED_WINDOWS, 2)).T
    windows = np.asarray(values[start[:, None] + np.arange(length), node[:, None]], dtype=np.float64)
    windows = z_normalize(windows[~np.isnan(windows).any(axis=(1, 2))])
    unique_windows = rng.permutation(np.unique(windows.round(6), axis=0))[:num_patterns]
    centroids[: len(unique_windows)] = unique_windows
    for _ in range(NUM_ITERATIONS):
        centroids = update_k_shape_centroids(windows, centroids)
    return centroids


def update_k_shape_centroids(windows: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    """Assign each z-normalized window to the centroid of maximum cross-correlation, and return the new centroids."""
    length = windows.shape[1]
    padded = np.pad(windows, ((0, 0), (length, length), (0, 0)))
    shifts = sorted(range(1 - length, length), key=abs)
    shifted = np.stack([padded[:, length + shift : 2 * length + shift] for shift in shifts], axis=1)
    norms = np.linalg.norm(centroids, axis=(1, 2))
    correlation = np.tensordot(shifted, centroids, axes=((2, 3), (1, 2))) / np.where(norms > 0, norms, 1)
    cluster = correlation.max(axis=1).argmax(axis=1)
    rows = np.arange(len(windows))
    aligned = shifted[rows, correlation[rows, :, cluster].argmax(axis=1)]
    new_centroids = centroids.copy()
    for index in np.unique(cluster):
        members = aligned[cluster == index].transpose(2, 0, 1)
        members = members - members.mean(axis=2, keepdims=True)
        eigenvector = np.linalg.eigh(members.swapaxes(1, 2) @ members)[1][:, :, -1]
        projection = (members.sum(axis=1) * eigenvector).sum(axis=1, keepdims=True)
        new_centroids[index] = z_normalize((np.sign(projection) * eigenvector).T)
    return new_centroids


def z_normalize(x: np.ndarray) -> np.ndarray:
    """Standardize `[..., steps, F]` along the step axis. A constant channel becomes 0."""
    std = np.where(np.ptp(x, axis=-2, keepdims=True) > 0, x.std(axis=-2, keepdims=True), np.inf)
    return (x - x.mean(axis=-2, keepdims=True)) / std
