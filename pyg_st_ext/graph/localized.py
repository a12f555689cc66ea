"""STSGCN's localized graph: three copies of a graph, with each node joined to itself in the next copy."""

import torch
from torch import Tensor

from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops import Pattern, SparseMatrix

SLICES = 3
NEIGHBOR_FRACTION = 0.1


def localized_graph(graph: Graph, weighted: bool = False) -> SparseMatrix:
    """The `3N × 3N` matrix with the graph in its diagonal blocks and identities beside them.

    Node `i` of slice `s` has the index `s N + i`. Every self-loop has weight 1, and so has every edge
    unless `weighted` is set.
    """
    pattern, entry_index = graph.derive_from_structure(build_localized_pattern)
    ones = torch.ones_like(graph.edge_weight)
    weight = graph.masked(graph.edge_weight) if weighted else graph.masked(ones) / graph.merged(ones)
    spatial = weight[graph.pattern.source != graph.pattern.target].repeat(SLICES)
    return SparseMatrix(
        pattern, spatial.new_ones(pattern.num_entries).index_copy(0, entry_index[: len(spatial)], spatial)
    )


def build_localized_pattern(pattern: Pattern) -> tuple[Pattern, Tensor]:
    """Return the localized pattern, and the entry index of each slice's edges followed by those of the other links."""
    size, device = pattern.num_targets, pattern.source.device
    edges = torch.stack([pattern.source, pattern.target])[:, pattern.source != pattern.target].long()
    nodes = torch.arange(SLICES * size, device=device)
    forward = torch.stack([nodes[:-size], nodes[size:]])
    spatial = [edges + position * size for position in range(SLICES)]
    source, target = torch.cat([*spatial, nodes.expand(2, -1), forward, forward.flip(0)], dim=1)
    return Pattern.from_pairs(source, target, len(nodes), len(nodes))


def select_middle_rows(pattern: Pattern) -> tuple[Pattern, slice]:
    """The `N × 3N` part of the localized pattern whose targets are the middle slice, and its entries in the whole."""
    size, (localized, _) = pattern.num_targets, build_localized_pattern(pattern)
    entries = slice(int(localized.rowptr[size]), int(localized.rowptr[2 * size]))
    return Pattern(localized.source[entries], localized.target[entries] - size, SLICES * size, size), entries


def compute_averaging_mask(localized: SparseMatrix) -> tuple[Tensor, Tensor]:
    """Two factors of a mask under which a node's neighbors weigh a tenth together and its own steps share the rest.

    The first is that fraction, and the second divides it among the neighbors.
    """
    pattern = localized.pattern
    size = pattern.num_targets // SLICES
    is_neighbor = pattern.source % size != pattern.target % size
    total = sum_incoming_weights(SparseMatrix(pattern, localized.weight * is_neighbor))[pattern.target]
    fraction = torch.where(is_neighbor, NEIGHBOR_FRACTION, (1 - NEIGHBOR_FRACTION) / SLICES)
    return fraction, 1 / total.where(is_neighbor & (total > 0), 1)


def sum_incoming_weights(matrix: SparseMatrix) -> Tensor:
    """The absolute weight that each target receives."""
    weight = matrix.weight.detach().abs()
    return weight.new_zeros(matrix.pattern.num_targets).index_add(0, matrix.pattern.target, weight)
