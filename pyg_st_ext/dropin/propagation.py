"""The product `Â X` of the GCN layers."""

from typing import Any

from torch import Tensor

from pyg_st_ext.graph import GraphLike
from pyg_st_ext.nn.conv.polynomial_conv import PolynomialTerms
from pyg_st_ext.nn.modules import has_hooks
from pyg_st_ext.ops.cell_selection import get_dense_matrix


def propagate_gcn(
    operator: PolynomialTerms,
    is_composite: bool,
    X: Tensor,
    edges: GraphLike,
    edge_weight: Tensor | None,
    *options: Any,
) -> Tensor:
    """Return `operator(X, edges, edge_weight, *options)`, by a dense product on a small graph if `is_composite`."""
    if is_composite and not has_hooks(operator) and operator.can_skip_propagate():
        edges, edge_weight = operator.prepare_graph(X, edges, edge_weight), None
        if edges.is_constant:
            matrix = get_dense_matrix(edges.get_or_compute(operator.build_basis, *options).matrices[0], X)
            if matrix is not None:
                return matrix.matmul(X)
    return operator(X, edges, edge_weight, *options)
