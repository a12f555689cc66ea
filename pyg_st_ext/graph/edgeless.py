"""The graph that a model runs on when it reads none."""

import torch

from pyg_st_ext.graph.prepared import Graph
from pyg_st_ext.ops.cache import Cached

_CACHE = Cached()


def get_edgeless_graph(num_nodes: int) -> Graph:
    return _CACHE.get_or_compute(_build_edgeless_graph, num_nodes)


def _build_edgeless_graph(_: Cached, num_nodes: int) -> Graph:
    with torch.device("cpu"):
        return Graph(torch.empty(2, 0, dtype=torch.long), None, num_nodes)
