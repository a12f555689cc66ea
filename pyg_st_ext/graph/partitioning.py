"""Balanced graph partitions with a halo, for graphs that exceed one device's memory."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor
from torch_geometric.utils import subgraph

from pyg_st_ext.graph.dynamic import GraphSequence
from pyg_st_ext.graph.prepared import Graph


class Partition(NamedTuple):
    """`n_id` lists the core and halo nodes in ascending order, and `graph` is their induced subgraph."""

    n_id: Tensor
    is_core: Tensor
    graph: Graph


def induce_subgraph(graph: Graph, n_id: Tensor) -> Graph:
    """Return the subgraph of the nodes `n_id`, relabeled in that order."""
    n_id = n_id.to(graph.edge_index.device)
    edge_index, edge_weight = subgraph(n_id, graph.edge_index, graph.edge_weight, True, graph.num_nodes)
    result = Graph(edge_index, edge_weight, len(n_id))
    if graph.present is not None:
        result = result.with_present(graph.present[n_id])
    return result if graph.batch is None else result.with_batch(graph.batch[n_id].unique(return_inverse=True)[1])


def induce_sequence(graphs: GraphSequence, n_id: Tensor) -> GraphSequence:
    """As :func:`induce_subgraph`, for each step of a dynamic graph."""
    edge_index, step, weight = graphs.edges()
    edge_index, _, edge_mask = subgraph(n_id, edge_index, None, True, graphs.num_nodes, return_edge_mask=True)
    present = graphs.present
    present = None if present is None else present[:, n_id]
    edges = edge_index, step[edge_mask], weight[edge_mask]
    return GraphSequence.from_edges(*edges, len(n_id), num_steps=len(graphs), present=present)


def unite_graphs(graphs: Sequence[Graph]) -> Graph:
    """Return the unweighted union of graphs on the same nodes."""
    edge_index = torch.cat([graph.edge_index for graph in graphs], dim=1)
    return Graph(edge_index.unique(dim=1), num_nodes=graphs[0].num_nodes)


def assign_partitions(graph: Graph, num_partitions: int) -> Tensor:
    """Return each node's partition: by METIS, which minimizes the cut edges, or contiguous ranges without edges."""
    import pymetis

    adjacency = _build_symmetric_adjacency(graph)
    if adjacency.nnz == 0:
        return torch.arange(graph.num_nodes) * num_partitions // graph.num_nodes
    arrays = (array.astype(pymetis.zero_copy_dtype()) for array in (adjacency.indptr, adjacency.indices))
    # The k-way algorithm leaves partitions of a few nodes empty.
    result = pymetis.part_graph(num_partitions, pymetis.CSRAdjacency(*arrays), recursive=True)
    return torch.from_numpy(np.array(result.vertex_part, dtype=np.int64))


def build_partitions(graph: Graph, assignment: Tensor, halo_hops: int) -> list[Partition]:
    """Extend each non-empty core by the nodes within `halo_hops` in either direction, to at most twice its size."""
    adjacency = _build_symmetric_adjacency(graph)
    partitions = []
    for core in assignment.argsort(stable=True).split(assignment.bincount().tolist()):
        if len(core):
            n_id = torch.from_numpy(_add_halo(adjacency, core.numpy(), halo_hops))
            partitions.append(Partition(n_id, torch.isin(n_id, core), induce_subgraph(graph, n_id)))
    return partitions


def _add_halo(adjacency: csr_array, core: np.ndarray, halo_hops: int) -> np.ndarray:
    nodes = frontier = core
    for _ in range(halo_hops):
        neighbors, edge_counts = np.unique(adjacency[frontier].indices, return_counts=True)
        is_new = ~np.isin(neighbors, nodes)
        # The limit bounds the memory around hubs. The most strongly connected neighbors are kept.
        frontier = neighbors[is_new][np.argsort(-edge_counts[is_new], kind="stable")[: 2 * len(core) - len(nodes)]]
        nodes = np.concatenate([nodes, frontier])
    return np.sort(nodes)


def _build_symmetric_adjacency(graph: Graph) -> csr_array:
    source, target = graph.edge_index.numpy(force=True)
    adjacency = csr_array((source != target, (source, target)), shape=(graph.num_nodes, graph.num_nodes))
    adjacency = adjacency + adjacency.T
    adjacency.eliminate_zeros()
    return adjacency
