"""An order of the nodes in which neighbors are close, computed on the graph's device in a few milliseconds."""

import torch
from torch import Tensor

# Each level about quadruples the size of the clusters.
LEVELS = 5
POINTER_JUMPS = 3
NOISE_MODULUS = 1021


def order_by_locality(source: Tensor, target: Tensor, node_count: int) -> Tensor:
    """Return a permutation of the nodes in which every cluster of a hierarchy is contiguous.

    At each level, every cluster joins the neighbor to which it has the most edges per pair of nodes.
    """
    source, target = torch.cat([source, target]).long(), torch.cat([target, source]).long()
    nodes = cluster = order = torch.arange(node_count, device=source.device)
    for _ in range(LEVELS):
        keys, edge_counts = torch.unique(cluster[source] * node_count + cluster[target], return_counts=True)
        own, other = keys // node_count, keys % node_count
        sizes = torch.zeros_like(nodes).index_add_(0, cluster, torch.ones_like(nodes))
        density = edge_counts * 2**20 // (sizes[own] * sizes[other])
        # Symmetric noise breaks ties, so that the choices form trees around mutual pairs.
        noise = ((own + other) * 2654435761 + own * other * 40503) % NOISE_MODULUS
        score = ((density * NOISE_MODULUS + noise) * node_count + other).masked_fill(own == other, -1)
        best = torch.full_like(nodes, -1).scatter_reduce_(0, own, score, "amax")
        parent = (best % node_count).where(best >= 0, nodes)
        parent = parent.minimum(nodes).where(parent[parent] == nodes, parent)
        for _ in range(POINTER_JUMPS):
            parent = parent[parent]
        cluster = parent[cluster]
        order = order[cluster[order].argsort(stable=True)]
    return order
