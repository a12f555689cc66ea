"""The largest eigenvalue of a graph Laplacian, at a cost linear in the edges."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import ArpackNoConvergence, eigs
from torch import Tensor

from pyg_st_ext.ops import SparseMatrix
from pyg_st_ext.ops.modes import is_differentiable, suspend_modes, unwrap_transforms

MAX_DENSE_NODES = 128
MAX_RESTARTS = 100
TOLERANCES = (1e-10, 1e-3)


def compute_largest_eigenvalues(laplacian: SparseMatrix, batch: Tensor) -> Tensor:
    """Return, for each graph of `batch`, the largest real part of its eigenvalues, with its gradient.

    Where they lie too close together for the solver, as on a long ring, an upper bound is returned.
    """
    pattern = laplacian.pattern
    weight = laplacian.weight
    if unwrap_transforms(weight).dim() > 1:
        raise ValueError("lambda_max='exact' does not support vmap over edge weights. Pass a number as lambda_max.")
    with suspend_modes():
        source, target = pattern.edge_index.as_tensor().numpy(force=True)
        values = unwrap_transforms(weight).numpy(force=True).astype(np.float64)
        graph_by_node = unwrap_transforms(batch).numpy(force=True)
    matrix = scipy.sparse.csr_array((values, (target, source)), shape=(pattern.num_targets,) * 2)
    matrix.eliminate_zeros()

    # One-way edges between strong components change no eigenvalue, but make the whole matrix defective.
    count, component = connected_components(matrix, connection="strong")
    is_internal = component[source] == component[target]
    bound = np.zeros(count)
    np.maximum.at(bound, component, np.bincount(source, np.abs(values) * is_internal, len(component)))

    graph_by_component = np.zeros(count, dtype=np.int64)
    graph_by_component[component] = graph_by_node
    largest, gradient = np.zeros(graph_by_node.max() + 1), np.zeros_like(values)
    for label in np.argsort(-bound):
        graph = graph_by_component[label]
        if bound[label] <= largest[graph]:
            continue
        nodes = np.flatnonzero(component == label)
        block = matrix[nodes][:, nodes]
        value, right = _compute_leading_eigenpair(block)
        if right is None:
            largest[graph], gradient[graph_by_node[target] == graph] = bound[label], 0
        elif value.real > largest[graph]:
            largest[graph] = value.real
            if is_differentiable(weight):
                sensitivity = _compute_sensitivity(block, value, right, nodes, source, target, len(component))
                gradient = np.where(graph_by_node[target] == graph, sensitivity, gradient)
    change = _Linearization.apply(weight, weight.new_tensor(gradient))
    return weight.new_tensor(largest).index_add(0, batch[pattern.target], change)


class _Linearization(torch.autograd.Function):
    """Zeros whose derivative by `weight` is `gradient`. Differentiating that again raises instead of giving 0."""

    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, gradient: Tensor) -> Tensor:
        return torch.zeros_like(weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output * _NonDifferentiable.apply(*ctx.saved_tensors), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: Tensor | None) -> Tensor:
        return tangent * _NonDifferentiable.apply(*ctx.saved_tensors)


class _NonDifferentiable(_Linearization):
    @staticmethod
    def forward(weight: Tensor, gradient: Tensor) -> Tensor:
        return gradient.clone()

    @staticmethod
    def backward(*_: Any) -> Any:
        raise RuntimeError("lambda_max='exact' has no second derivative in the edge weights. Pass a number instead.")

    jvp = backward  # type: ignore[assignment]


def _compute_leading_eigenpair(block: scipy.sparse.sparray) -> tuple[complex, np.ndarray | None]:
    size = block.shape[0]
    if size <= MAX_DENSE_NODES:
        values, vectors = scipy.linalg.eig(block.toarray())
        return values[values.real.argmax()], vectors[:, values.real.argmax()]
    start = np.random.default_rng(0).standard_normal(size)
    for tolerance in TOLERANCES:
        try:
            values, vectors = eigs(block, k=1, which="LR", v0=start, tol=tolerance, maxiter=MAX_RESTARTS)
        except ArpackNoConvergence:
            continue
        return values[0], vectors[:, 0]
    return np.nan, None


def _compute_sensitivity(
    block: scipy.sparse.sparray,
    value: complex,
    right: np.ndarray,
    nodes: np.ndarray,
    source: np.ndarray,
    target: np.ndarray,
    num_nodes: int,
) -> np.ndarray:
    """Return the eigenvalue's derivative by each entry: `u[i] v[j] / u·v` for its left and right eigenvectors."""
    left_value, left = _compute_leading_eigenpair(block.T)
    if left is None:
        return np.zeros(len(source))
    u, v = np.zeros((2, num_nodes), dtype=complex)
    u[nodes], v[nodes] = left.conj() if left_value.imag * value.imag < 0 else left, right
    return (u[target] * v[source] / (u @ v)).real
