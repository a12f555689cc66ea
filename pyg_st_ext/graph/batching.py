"""Disjoint unions of graphs, as in a PyG batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pyg_st_ext.graph.cache import as_graph
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops import Pattern


def batch_graphs(graphs: Sequence[Graph]) -> Graph:
    """Return the disjoint union of `graphs`, with a `batch` vector so that each is normalized separately."""
    if len(graphs) == 1:
        return graphs[0]
    edge_indices = []
    batches = []
    node_offset = 0
    graph_offset = 0
    for graph in graphs:
        edge_indices.append(graph.edge_index + node_offset)
        batch = graph.edge_index.new_zeros(graph.num_nodes) if graph.batch is None else graph.batch
        batches.append(batch + graph_offset)
        node_offset += len(batch)
        graph_offset += 1 if graph.batch is None else int(batch.max()) + 1
    union = Graph(torch.cat(edge_indices, dim=1), torch.cat([graph.edge_weight for graph in graphs]), node_offset)
    if any(graph.present is not None for graph in graphs):
        masks = [
            batch >= 0 if graph.present is None else graph.present for graph, batch in zip(graphs, batches, strict=True)
        ]
        union = union.with_present(torch.cat(masks))
    return union.with_batch(torch.cat(batches))


def make_uniform_batch(num_nodes: int, num_graphs: int, device: torch.device) -> Tensor:
    """Return the `batch` vector of `num_graphs` graphs of equal size, with `num_nodes` nodes in total."""
    return torch.arange(num_graphs, device=device).repeat_interleave(num_nodes // num_graphs)


def is_block_diagonal(pattern: Pattern, num_graphs: int) -> bool:
    """Return whether `pattern` is block diagonal with `num_graphs` blocks of equal size."""
    nodes_per_graph = pattern.num_targets // num_graphs
    return torch.equal(pattern.source // nodes_per_graph, pattern.target // nodes_per_graph)


def assign_uniform_batch(graph: Graph, num_graphs: int) -> Graph:
    return graph.with_batch(make_uniform_batch(graph.num_nodes, num_graphs, graph.edge_index.device))


def fold_copies(graph: Graph, copies: int, batch: Tensor | None = None) -> Graph | None:
    """If `graph` is the disjoint union of `copies` identical graphs, return one of them; otherwise return None."""
    if copies < 1 or graph.num_nodes % copies:
        return None
    if batch is not None and not torch.equal(batch, make_uniform_batch(graph.num_nodes, copies, batch.device)):
        return None
    return graph if copies == 1 else graph.derive(_extract_first_copy, copies)


def _extract_first_copy(graph: Graph, copies: int) -> Graph | None:
    nodes_per_graph = graph.num_nodes // copies
    pattern = graph.pattern
    if pattern.num_entries % copies or not graph.is_constant or graph.present is not None:
        return None
    pairs = torch.stack([pattern.source, pattern.target]).long().view(2, copies, pattern.num_entries // copies)
    local_pairs = pairs - nodes_per_graph * torch.arange(copies, device=pairs.device).unsqueeze(1)
    weight = graph.merged(graph.edge_weight).view(pairs.shape[1:])
    if not (
        (local_pairs == local_pairs[:, :1]).all()
        and (local_pairs < nodes_per_graph).all()
        and (weight == weight[:1]).all()
    ):
        return None
    edge_mask = graph.edge_index[1] < nodes_per_graph
    return as_graph(graph.edge_index[:, edge_mask], graph.edge_weight[edge_mask], nodes_per_graph)
