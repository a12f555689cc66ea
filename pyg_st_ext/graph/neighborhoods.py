"""The sets of nodes that graph attention reads."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_st_ext.graph.cache import as_graph
from pyg_st_ext.graph.hops import k_hop_pattern
from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops import Pattern, SparseMatrix


class Neighborhoods(NamedTuple):
    """`bias` has an entry for each pair. With groups, `means` averages each, as further sources after the nodes."""

    bias: SparseMatrix
    means: SparseMatrix | None


def build_list_graph(lists: Tensor) -> Graph:
    """Return the graph in which each node receives from the nodes in its row of `[N, k]`."""
    target = torch.arange(len(lists), device=lists.device).repeat_interleave(lists.size(1))
    return as_graph(torch.stack([lists.flatten(), target]), None, len(lists))


def build_group_graph(groups: Tensor) -> Graph:
    """Return the graph with an edge from each node to the rank of its group's index."""
    nodes = torch.arange(len(groups), device=groups.device)
    return as_graph(torch.stack([nodes, groups.unique(return_inverse=True)[1]]), None, len(groups))


def to_undirected(graph: Graph) -> Graph:
    """Return the edges of positive weight, in both directions."""
    edge_index = graph.edge_index[:, graph.edge_weight > 0]
    return Graph(torch.cat([edge_index, edge_index.flip(0)], dim=1), num_nodes=graph.num_nodes)


def build_neighborhoods(edges: Pattern, hops: int, max_size: int | None, membership: Graph | None) -> Neighborhoods:
    """Return each node's sources within `hops`, and one mean per group, counted once for each member out of reach.

    `membership` has one edge from each node, in order, to the index of its group.
    """
    reachable = k_hop_pattern(edges, hops, max_size)
    if membership is None:
        zeros = torch.zeros(reachable.num_entries, device=reachable.source.device)
        return Neighborhoods(SparseMatrix(reachable, zeros), None)
    node_count = edges.num_targets
    nodes, group = membership.edge_index
    group_sizes = group.bincount()
    group_count = len(group_sizes)
    source, target = reachable.edge_index.as_tensor().long()
    reachable_counts = (target * group_count + group[source]).bincount(minlength=node_count * group_count)
    remaining_counts = group_sizes - reachable_counts.view(node_count, group_count)
    mean_target, mean_index = remaining_counts.nonzero().T
    pairs = torch.cat([source, node_count + mean_index]), torch.cat([target, mean_target])
    pattern, entry_index = Pattern.from_pairs(*pairs, node_count + group_count, node_count)
    counts = torch.cat([torch.ones_like(source), remaining_counts[mean_target, mean_index]])
    members = Pattern.from_pairs(nodes, group, node_count, group_count)[0]
    means = SparseMatrix(members, 1 / group_sizes[members.target].to(membership.dtype))
    return Neighborhoods(SparseMatrix(pattern, counts[entry_index.argsort()].to(membership.dtype).log()), means)
