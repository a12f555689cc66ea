"""Validated graphs, and the sparse matrices derived from them."""

from pyg_st_ext.graph.batching import fold_copies
from pyg_st_ext.graph.cache import GraphLike, as_graph, clear_cache
from pyg_st_ext.graph.dynamic import Contacts, EdgeOrientedGraph, Events, GraphSequence, NodeOrientedGraph, Stream
from pyg_st_ext.graph.hops import k_hop_pattern
from pyg_st_ext.graph.localized import localized_graph
from pyg_st_ext.graph.low_rank import generate_graph
from pyg_st_ext.graph.normalization import random_walks, scaled_laplacian
from pyg_st_ext.graph.prepared import Graph

__all__ = [
    "Contacts",
    "EdgeOrientedGraph",
    "Events",
    "Graph",
    "GraphLike",
    "GraphSequence",
    "NodeOrientedGraph",
    "Stream",
    "as_graph",
    "clear_cache",
    "fold_copies",
    "generate_graph",
    "k_hop_pattern",
    "localized_graph",
    "random_walks",
    "scaled_laplacian",
]
