"""Low-rank factors of the graph that CCRNN generates from a series. The `N × N` matrix is computed in chunks."""

from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from pyg_st_ext._validation import check_choice, check_counts, check_optional_counts

type Kernel = Literal["official", "gaussian"]
type LinearOperator = Callable[[Tensor], Tensor]

KERNEL_EXPONENTS = {"official": 1, "gaussian": 2}
# The Nyström approximation is more accurate for the flat official kernel, so its threshold is lower.
MAX_STREAMED_NODES = {"official": 4096, "gaussian": 20_000}
DEFAULT_NUM_LANDMARKS = 1024
# Number of elements in one chunk of the series or the kernel matrix.
CHUNK_NUMEL = 2**21
# Up to this size, the SVD uses a dense `N × N` Gram matrix.
MAX_DENSE_NODES = 1024
SUBSPACE_ITERATIONS = 3
OVERSAMPLING = 20


def generate_graph(
    values: np.ndarray, rank: int = 50, features: int = 20, kernel: Kernel = "official", landmarks: int | None = None
) -> tuple[Tensor, Tensor]:
    """Compute float64 factors `[N, rank]` of `Â = D⁻¹(κ − I) ≈ E1 E2ᵀ`, where `κ` is the nodes' similarity kernel.

    Args:
        values: The training series, `[T, N]` or `[T, N, F]`. NaN is replaced by the mean.
        rank: The rank of the factors, capped at `N`.
        features: The number of singular vectors of the z-scored series that are used as node features.
        kernel: `"official"` is `exp(−δ / ε²)`, from the authors' code; `"gaussian"` is the paper's `exp(−δ² / ε²)`.
        landmarks: The number of landmark nodes for a linear-time Nyström approximation. By default `κ` is exact up to
            4,096 nodes (20,000 for the Gaussian), and uses 1,024 landmarks above that.
    """
    check_choice("kernel", kernel, KERNEL_EXPONENTS)
    check_counts(rank=rank, features=features)
    check_optional_counts(landmarks=landmarks)
    if np.ndim(values) not in (2, 3):
        raise ValueError(f"Expected values [steps, nodes] or [steps, nodes, channels], got {list(np.shape(values))}.")
    if landmarks is None and np.shape(values)[1] > MAX_STREAMED_NODES[kernel]:
        landmarks = DEFAULT_NUM_LANDMARKS
    return compute_graph_factors(np.atleast_3d(values), rank, features, kernel, landmarks)


def compute_graph_factors(
    values: np.ndarray,
    rank: int,
    num_features: int,
    kernel: Kernel,
    num_landmarks: int | None,
    *,
    chunk_numel: int = CHUNK_NUMEL,
    max_dense_nodes: int = MAX_DENSE_NODES,
) -> tuple[Tensor, Tensor]:
    """Compute the result of `generate_graph` from validated arguments. `values` is `[T, N, F]`."""
    num_nodes = values.shape[1]
    points = _compute_node_features(values, num_features, chunk_numel, max_dense_nodes)
    if num_landmarks is None:
        apply_kernel = _make_exact_operator(points, KERNEL_EXPONENTS[kernel], chunk_numel)
    else:
        apply_kernel = _make_nystrom_operator(points, KERNEL_EXPONENTS[kernel], num_landmarks, chunk_numel)
    degree = apply_kernel(points.new_ones(num_nodes, 1))
    inverse_degree = degree.reciprocal().where(degree > 1e-100, 0)

    def apply_gram(v: Tensor) -> Tensor:
        return apply_kernel(inverse_degree * (inverse_degree * apply_kernel(v)))

    right, singular_values = _compute_truncated_svd(apply_gram, num_nodes, rank, max_dense_nodes)
    scale = singular_values.sqrt()
    return inverse_degree * apply_kernel(right) / scale.where(scale > 0, torch.inf), right * scale


def _compute_node_features(values: np.ndarray, num_features: int, chunk_numel: int, max_dense_nodes: int) -> Tensor:
    """Compute `V Σ` of the z-scored series, which has one column per node and is read in chunks of steps."""
    num_nodes = values.shape[1]
    chunk_size = max(1, chunk_numel // values[0].size)

    def iterate_chunks() -> Iterator[Tensor]:
        for start in range(0, len(values), chunk_size):
            chunk = np.array(values[start : start + chunk_size], dtype=np.float64)
            yield torch.from_numpy(chunk).mT.reshape(-1, num_nodes)

    num_valid = max(1, sum(int((~chunk.isnan()).sum()) for chunk in iterate_chunks()))
    mean = sum(float(chunk.nansum()) for chunk in iterate_chunks()) / num_valid
    variance = sum(float((chunk - mean).square().nansum()) for chunk in iterate_chunks()) / num_valid

    def apply_gram(v: Tensor) -> Tensor:
        centered = ((chunk - mean).nan_to_num() for chunk in iterate_chunks())
        return sum((chunk.T @ (chunk @ v) for chunk in centered), torch.zeros_like(v)) / (variance or 1)

    vectors, singular_values = _compute_truncated_svd(apply_gram, num_nodes, num_features, max_dense_nodes)
    return vectors * singular_values


def _compute_truncated_svd(
    apply_gram: LinearOperator, num_nodes: int, rank: int, max_dense_nodes: int
) -> tuple[Tensor, Tensor]:
    """Compute the top `rank` right singular vectors and singular values of `M`, given `apply_gram(v) = MᵀM v`.

    The result is exact up to `max_dense_nodes`, and comes from randomized subspace iteration above that.
    """
    if num_nodes <= max_dense_nodes:
        basis = torch.from_numpy(np.eye(num_nodes))
    else:
        basis = torch.from_numpy(np.random.default_rng(0).standard_normal((num_nodes, rank + OVERSAMPLING)))
        for _ in range(SUBSPACE_ITERATIONS):
            basis = torch.linalg.qr(apply_gram(basis)).Q
    eigenvalues, eigenvectors = torch.linalg.eigh(basis.T @ apply_gram(basis))
    return basis @ eigenvectors.flip(1)[:, :rank], eigenvalues.flip(0)[:rank].clamp(min=0).sqrt()


def _iterate_distance_chunks(x: Tensor, y: Tensor, chunk_numel: int) -> Iterator[Tensor]:
    return (torch.cdist(chunk, y) for chunk in x.split(max(1, chunk_numel // len(y))))


def _iterate_kernel_chunks(x: Tensor, y: Tensor, exponent: int, variance: float, chunk_numel: int) -> Iterator[Tensor]:
    return (chunk.pow_(exponent).div_(-variance).exp_() for chunk in _iterate_distance_chunks(x, y, chunk_numel))


def _compute_distance_variance(points: Tensor, chunk_numel: int) -> float:
    """Compute the variance of all pairwise distances, or return 1 if it is 0."""
    chunks = _iterate_distance_chunks(points, points, chunk_numel)
    sums = [(float(chunk.sum()), float(chunk.square().sum())) for chunk in chunks]
    mean, mean_square = np.sum(sums, axis=0) / len(points) ** 2
    variance = mean_square - mean**2
    return variance if variance > 0 else 1


def _make_exact_operator(points: Tensor, exponent: int, chunk_numel: int) -> LinearOperator:
    """Return `v ↦ (κ − I) v`. Each call recomputes `κ` in chunks of rows."""
    variance = _compute_distance_variance(points, chunk_numel)

    def multiply(v: Tensor) -> Tensor:
        out = torch.empty_like(v)
        start = 0
        for chunk in _iterate_kernel_chunks(points, points, exponent, variance, chunk_numel):
            chunk.diagonal(start).zero_()
            out[start : start + len(chunk)] = chunk @ v
            start += len(chunk)
        return out

    return multiply


def _make_nystrom_operator(points: Tensor, exponent: int, num_landmarks: int, chunk_numel: int) -> LinearOperator:
    """Return `v ↦ (ΦΦᵀ − diag(ΦΦᵀ)) v`, where `Φ = κ[:, Λ] κ[Λ, Λ]^-½` for random landmarks `Λ`."""
    landmarks = points[torch.from_numpy(np.random.default_rng(0).permutation(len(points))[:num_landmarks])]
    variance = _compute_distance_variance(landmarks, chunk_numel)
    landmark_kernel = torch.cat(list(_iterate_kernel_chunks(landmarks, landmarks, exponent, variance, chunk_numel)))
    eigenvalues, eigenvectors = torch.linalg.eigh(landmark_kernel)
    mask = eigenvalues > 1e-10 * eigenvalues[-1]
    whitening = eigenvectors[:, mask] * eigenvalues[mask].rsqrt()
    chunks = _iterate_kernel_chunks(points, landmarks, exponent, variance, chunk_numel)
    phi = torch.cat([chunk @ whitening for chunk in chunks])
    diagonal = phi.norm(dim=1, keepdim=True).square()
    return lambda v: phi @ (phi.T @ v) - diagonal * v
