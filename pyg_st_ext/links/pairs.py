"""The pairs to score: a graph's edges, and a sample of the rest."""

import torch
from torch import Tensor

from pyg_st_ext._validation import check_counts, check_tensor
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.validation import check_edge_index


def sample_non_edges(graph: Graph, count: int, generator: torch.Generator | None = None) -> Tensor:
    """`[2, count]` pairs of present nodes that are no edge, self-loops included, drawn uniformly with replacement.

    A complete graph gives none. Time is linear in nodes, edges and `count`, however dense the graph is.
    """
    check_graph(graph)
    check_counts(0, count=count)
    pattern, device = graph.pattern, graph.edge_index.device
    present = torch.ones(graph.num_nodes, dtype=torch.bool, device=device) if graph.present is None else graph.present
    nodes, rank = present.nonzero()[:, 0], present.cumsum(0) - 1
    free = len(nodes) ** 2 - pattern.num_entries
    if free == 0:
        return graph.edge_index.new_empty(2, 0)
    # The r-th free key lies beyond r by the number of edges before it, so no draw is rejected.
    free_before = (
        rank[pattern.target] * len(nodes) + rank[pattern.source] - torch.arange(pattern.num_entries, device=device)
    )
    drawn = torch.randint(free, (count,), generator=generator, device=generator.device if generator else device).to(
        device
    )
    keys = drawn + torch.searchsorted(free_before, drawn, right=True)
    return nodes[torch.stack([keys % len(nodes), keys // len(nodes)])]


def labelled_pairs(graph: Graph, negatives: int = 5, generator: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
    """Each edge once and `negatives` sampled non-edges for each, `[2, P]`, and whether each pair is an edge."""
    check_graph(graph)
    check_counts(negatives=negatives)
    edges = torch.stack([graph.pattern.source, graph.pattern.target]).long()
    pairs = torch.cat([edges, sample_non_edges(graph, negatives * edges.size(1), generator)], dim=1)
    return pairs, torch.arange(pairs.size(1), device=pairs.device) < edges.size(1)


def is_edge(graph: Graph, pairs: Tensor) -> Tensor:
    """Whether the graph lists each of the pairs `[2, P]`. On the latest graph this is the baseline to beat."""
    check_graph(graph)
    return graph.pattern.locate(*checked_pairs(pairs, graph.num_nodes, graph.edge_index.device))[1]


def checked_pairs(pairs: Tensor, num_nodes: int, device: torch.device) -> Tensor:
    check_tensor("pairs", pairs)
    check_edge_index(pairs, num_nodes)
    return pairs.to(device, torch.long)


def check_graph(graph: object) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"Expected a Graph, such as sequence[k], got {type(graph).__name__}.")
