"""The partitions that a pipeline trains on."""

from math import ceil

import torch
from torch import Tensor

from pyg_st_ext.data.samples import Batch
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.partitioning import Partition, assign_partitions, build_partitions, induce_subgraph


class Partitioner:
    """Splits the training graph by `assignment`, and any other graph into partitions of the same size.

    The assignment is saved with the model, so that forecasts do not depend on the version of METIS.
    """

    def __init__(self, assignment: Tensor, checksum: int, halo_hops: int) -> None:
        self.assignment = assignment
        self.checksum = checksum
        self.halo_hops = halo_hops

    @classmethod
    def from_graph(cls, graph: Graph, num_partitions: int, halo_hops: int) -> "Partitioner":
        if num_partitions > graph.num_nodes:
            raise ValueError(
                f"Expected num_partitions to be at most the {graph.num_nodes} nodes, got {num_partitions}."
            )
        return cls(assign_partitions(graph, num_partitions), graph.checksum(), halo_hops)

    @property
    def num_partitions(self) -> int:
        return int(self.assignment.max()) + 1

    def get_partitions(self, graph: Graph) -> list[Partition]:
        return graph.to(torch.device("cpu")).derive(_build_partitions, self)


def _build_partitions(graph: Graph, partitioner: Partitioner) -> list[Partition]:
    assignment = partitioner.assignment
    if (graph.num_nodes, graph.checksum()) != (len(assignment), partitioner.checksum):
        assignment = assign_partitions(graph, ceil(partitioner.num_partitions * graph.num_nodes / len(assignment)))
    return build_partitions(graph, assignment, partitioner.halo_hops)


def select_partition(batch: Batch, partition: Partition) -> Batch:
    return restrict_graphs(batch, partition).replace(x=batch.x[:, :, partition.n_id])


def restrict_graphs(batch: Batch, partition: Partition) -> Batch:
    """Return the batch with the graphs and node indices of a partition. The caller selects its values."""
    n_id = partition.n_id
    # A dynamic graph is restricted for each batch.
    graphs = batch.graphs and [[induce_subgraph(graph, n_id) for graph in sample] for sample in batch.graphs]
    graph = (
        [induce_subgraph(graph, n_id) for graph in batch.graph] if isinstance(batch.graph, list) else partition.graph
    )
    return batch.replace(graphs=graphs, graph=graph, n_id=n_id if batch.n_id is None else batch.n_id[n_id])
