"""Laplacian eigenvector positional encodings."""

import numpy as np
import scipy.sparse
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigsh

from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.graph.validation import check_not_negative

MAX_DENSE_NODES = 1024
TOLERANCE = 1e-5
MIN_LANCZOS_VECTORS = 48


def compute_laplacian_eigenvectors(
    graph: Graph, num_vectors: int, max_dense_nodes: int = MAX_DENSE_NODES
) -> np.ndarray:
    """Return the eigenvectors `[N, num_vectors]` of `I − D^-½ W D^-½` with the smallest positive eigenvalues.

    `W` is symmetrized as `max(W, Wᵀ)`. If there are fewer such eigenvectors, the remaining columns are 0.
    Graphs with more than `max_dense_nodes` nodes use the Lanczos method instead of a dense eigendecomposition.
    """
    check_not_negative(graph.edge_weight)
    num_nodes = graph.num_nodes
    features = np.zeros((num_nodes, num_vectors))
    weight = graph.edge_weight.numpy(force=True).astype(float)
    edge_index = graph.edge_index.numpy(force=True)
    adjacency = scipy.sparse.csr_array((weight, tuple(edge_index)), shape=(num_nodes, num_nodes))
    adjacency = adjacency.maximum(adjacency.T)
    adjacency.eliminate_zeros()
    if adjacency.nnz == 0:
        return features
    degree = adjacency.sum(axis=1)
    scale = scipy.sparse.diags_array(_compute_inverse_sqrt(degree))
    # Each component has a Laplacian eigenvalue 0, which is 1 in `D^-½ W D^-½`. Deflation shifts these to −2.
    component = connected_components(adjacency, directed=False)[1]
    null_values = np.sqrt(degree) * _compute_inverse_sqrt(np.bincount(component, degree))[component]
    null_space = aslinearoperator(scipy.sparse.csr_array((null_values, (np.arange(num_nodes), component))))
    deflated = aslinearoperator(scale @ adjacency @ scale) - 3 * null_space @ null_space.T
    if num_nodes <= max_dense_nodes:
        eigenvalues, eigenvectors = np.linalg.eigh(deflated @ np.eye(num_nodes))
    else:
        eigenvalues, eigenvectors = _compute_top_eigenpairs(deflated, num_vectors)
    top_vectors = eigenvectors[:, eigenvalues > -1.5][:, ::-1][:, :num_vectors]
    features[:, : top_vectors.shape[1]] = top_vectors
    return features


def _compute_top_eigenpairs(operator: LinearOperator, num_vectors: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the largest eigenpairs in ascending order.

    Lanczos can miss copies of a repeated eigenvalue, so it restarts on the deflated operator until none is larger.
    """
    rng = np.random.default_rng(0)
    num_nodes = operator.shape[0]
    num_lanczos_vectors = max(MIN_LANCZOS_VECTORS, 2 * num_vectors + 1)
    eigenvalues = np.full(num_vectors, -np.inf)
    eigenvectors = np.zeros((num_nodes, num_vectors))
    while True:
        basis = aslinearoperator(eigenvectors)
        deflated = operator - 3 * basis @ basis.T
        new_values, new_vectors = eigsh(
            deflated, num_vectors, which="LA", v0=rng.standard_normal(num_nodes), ncv=num_lanczos_vectors, tol=TOLERANCE
        )
        if new_values.max() <= eigenvalues[0] + TOLERANCE:
            return eigenvalues, eigenvectors
        eigenvalues = np.concatenate([eigenvalues, new_values])
        eigenvectors = np.concatenate([eigenvectors, new_vectors], axis=1)
        top_indices = eigenvalues.argsort()[-num_vectors:]
        eigenvalues = eigenvalues[top_indices]
        eigenvectors = eigenvectors[:, top_indices]


def _compute_inverse_sqrt(x: np.ndarray) -> np.ndarray:
    return np.where(x > 0, x, np.inf) ** -0.5
