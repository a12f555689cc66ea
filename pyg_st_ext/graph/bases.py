"""The polynomial bases of a graph that convolutions use. Pass these functions to `Graph.derive`."""

from torch import Tensor

from pyg_st_ext.graph.normalization import (
    LambdaMax,
    Normalization,
    build_adjacency,
    build_gcn_matrix,
    random_walks,
    scaled_laplacian,
)
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops.basis import IDENTITY, Basis


def build_chebyshev_basis(graph: Graph, K: int, normalization: Normalization, lambda_max: LambdaMax) -> Basis:
    # One term reads no edges, so it accepts any weights.
    if K == 1:
        return IDENTITY
    is_static = graph.is_static and graph.is_constant and not isinstance(lambda_max, Tensor)
    return Basis([scaled_laplacian(graph, normalization, lambda_max)], K, is_chebyshev=True, is_static=is_static)


def build_diffusion_basis(graph: Graph, K: int) -> Basis:
    """The powers of both random walks, or of one if the graph is undirected."""
    if K == 1:
        return IDENTITY
    backward, forward = random_walks(graph)
    return Basis(
        [forward] if backward is forward else [backward, forward], K, is_static=graph.is_static and graph.is_constant
    )


def build_gcn_basis(graph: Graph, loop_weight: float = 1, normalize: bool = True) -> Basis:
    return Basis([build_gcn_matrix(graph, loop_weight) if normalize else build_adjacency(graph)], 2, has_identity=False)
