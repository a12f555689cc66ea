"""The sparse matrices that operators multiply by. A row is a target, a column a source."""

from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from pyg_st_ext._validation import check_choice
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.graph.spectrum import compute_largest_eigenvalues
from pyg_st_ext.graph.validation import check_not_negative
from pyg_st_ext.ops import Pattern, SparseMatrix
from pyg_st_ext.ops.modes import is_compiling

type Normalization = Literal["sym", "rw"] | None
type LambdaMax = float | Tensor | Literal["exact"] | None


def random_walks(graph: Graph) -> tuple[SparseMatrix, SparseMatrix]:
    """The transition matrices `D_out⁻¹ W` (against the edges) and `D_in⁻¹ Wᵀ` (along them).

    An undirected graph with constant weights gives the same object twice.
    """
    pattern = graph.pattern
    weight, message_weight = _get_weights(graph)
    forward = build_mean_adjacency(graph, by_weight=True)
    if graph.is_constant and pattern.is_equal(pattern.transposed) and torch.equal(weight, weight[pattern.by_source]):
        return forward, forward
    backward = SparseMatrix(
        pattern, _divide(message_weight, _compute_degree(weight, pattern.source, graph)[pattern.source])
    )
    return backward.transposed, forward


def scaled_laplacian(graph: Graph, normalization: Normalization, lambda_max: LambdaMax) -> SparseMatrix:
    """`2 Lᵀ / λ − I` on the edges and the diagonal. Self-loops are ignored and degrees are out-degrees.

    Args:
        graph: The graph.
        normalization: `"sym"`, `"rw"`, or None for `L = D − W`.
        lambda_max: λ itself; `"exact"` for the largest real part of `L`'s eigenvalues; or None for twice
            `L`'s largest entry, as in PyG's `ChebConv`. Where λ comes out as 0 the result is `−I`. Each graph of
            a batch gets its own, which a tensor may also give.
    """
    check_laplacian_options(normalization, lambda_max)
    pattern, entry_index = graph.derive_from_structure(add_diagonal)
    source, target = graph.pattern.source, graph.pattern.target
    weight, message_weight = (values * (source != target) for values in _get_weights(graph))
    degree = _compute_degree(weight, source, graph)
    if normalization == "sym":
        root = _compute_sqrt(degree)
        divisor, diagonal = root[source] * root[target], torch.ones_like(degree)
    elif normalization == "rw":
        divisor, diagonal = degree[source], torch.ones_like(degree)
    else:
        divisor, diagonal = torch.ones_like(weight), degree

    def build_laplacian(edge_values: Tensor) -> Tensor:
        values = torch.cat([-_divide(edge_values, divisor), diagonal])
        return values.new_zeros(pattern.num_entries).index_add(0, entry_index, values)

    batch = graph.batch if graph.batch is not None else graph.edge_index.new_zeros(graph.num_nodes)
    if isinstance(lambda_max, Tensor):
        scale = _expand_to_nodes(lambda_max.to(weight), batch)[pattern.target]
    elif lambda_max is None:
        scale = 2 * torch.zeros_like(diagonal).scatter_reduce(0, batch, diagonal, "amax")[batch[pattern.target]]
    elif lambda_max == "exact":
        scale = compute_largest_eigenvalues(SparseMatrix(pattern, build_laplacian(weight)), batch)[
            batch[pattern.target]
        ]
    else:
        scale = weight.new_tensor(lambda_max)
    identity = (pattern.source == pattern.target).to(weight.dtype)
    return SparseMatrix(pattern, _divide(2 * build_laplacian(message_weight), scale) - identity)


def build_gcn_matrix(graph: Graph, loop_weight: float = 1) -> SparseMatrix:
    """`D^-½ Ãᵀ D^-½`, where `Ã` has a loop of `loop_weight` on each node that has none, and `D` its in-degrees."""
    pattern, entry_index = graph.derive_from_structure(add_diagonal)
    edges, loops = (
        entry_index[: graph.pattern.num_entries],
        graph.edge_weight.new_full((pattern.num_entries,), loop_weight),
    )
    weight, message_weight = (loops.index_copy(0, edges, values) for values in _get_weights(graph))
    root = _compute_sqrt(_compute_degree(weight, pattern.target, graph))
    return SparseMatrix(pattern, _divide(message_weight, root[pattern.source] * root[pattern.target]))


def build_adjacency(graph: Graph) -> SparseMatrix:
    """`Wᵀ`."""
    return SparseMatrix(graph.pattern, graph.masked(graph.edge_weight))


def build_mean_adjacency(graph: Graph, by_weight: bool) -> SparseMatrix:
    """`Wᵀ` with each row divided by the sum of its weights, or else by its number of edges, repeated ones included."""
    target = graph.pattern.target
    degree_weight = _get_weights(graph)[0] if by_weight else graph.merged(torch.ones_like(graph.edge_weight))
    return SparseMatrix(
        graph.pattern, _divide(build_adjacency(graph).weight, _compute_degree(degree_weight, target, graph)[target])
    )


def add_diagonal(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """Return the pattern with a full diagonal, and the new index of its entries followed by those of the diagonal."""
    nodes = torch.arange(pattern.num_targets, device=pattern.source.device)
    source, target = torch.cat([pattern.source, nodes]), torch.cat([pattern.target, nodes])
    return Pattern.from_pairs(source, target, len(nodes), len(nodes))


def check_laplacian_options(normalization: Normalization, lambda_max: LambdaMax) -> None:
    check_choice("normalization", normalization, ("sym", "rw", None))
    if isinstance(lambda_max, Tensor) and is_compiling():
        return
    for value in lambda_max.flatten().tolist() if isinstance(lambda_max, Tensor) else [lambda_max]:
        if not (0 < float(value) < torch.inf if isinstance(value, Real) else value in ("exact", None)):
            raise ValueError(f"Expected lambda_max to be a positive number, 'exact' or None, got {value!r}.")


def _expand_to_nodes(lambda_max: Tensor, batch: Tensor) -> Tensor:
    if lambda_max.numel() == 1:
        return lambda_max.flatten().expand(len(batch))
    if lambda_max.numel() != batch.max() + 1:
        raise ValueError(f"Expected lambda_max for {batch.max() + 1} graphs, got {lambda_max.numel()} values.")
    return lambda_max.flatten()[batch]


def _get_weights(graph: Graph) -> tuple[Tensor, Tensor]:
    """Return the weights for the degrees, and those for the messages. They differ under an explainer's mask."""
    edge_weight = graph.edge_weight
    check_not_negative(edge_weight)
    return graph.merged(edge_weight), graph.masked(edge_weight)


def _compute_degree(weight: Tensor, node: Tensor, graph: Graph) -> Tensor:
    return weight.new_zeros(graph.num_nodes).index_add(0, node, weight)


def _compute_sqrt(degree: Tensor) -> Tensor:
    """The square root, with a finite gradient at 0."""
    return degree.where(degree > 0, 1).sqrt() * (degree > 0)


def _divide(numerator: Tensor, divisor: Tensor) -> Tensor:
    """Division with x / 0 = 0, and finite gradients there."""
    return numerator / divisor.where(divisor > 0, torch.inf)
