"""Representations of a dynamic graph, and the conversions between them."""

from pyg_st_ext.graph.dynamic.representations import (
    Contacts,
    EdgeOrientedGraph,
    Events,
    GraphSequence,
    NodeOrientedGraph,
    Stream,
)

__all__ = ["Contacts", "EdgeOrientedGraph", "Events", "GraphSequence", "NodeOrientedGraph", "Stream"]
