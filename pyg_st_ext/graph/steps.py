"""One graph for all steps of a window, or one for each."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from pyg_st_ext.graph.cache import GraphLike, as_graph
from pyg_st_ext.graph.dynamic import GraphSequence
from pyg_st_ext.graph.prepared import Graph

type Graphs = GraphLike | Sequence[GraphLike] | GraphSequence
type Weights = Tensor | Sequence[Tensor | None] | None


def is_dynamic(edge_index: object) -> TypeGuard[Sequence[GraphLike]]:
    return isinstance(edge_index, (list, tuple, GraphSequence))


def as_graphs(edge_index: Graphs, edge_weight: Any, steps: int, num_nodes: int) -> list[Graph]:
    """The prepared graph of each step, or the only one. Dynamic edges may also share one tensor of weights."""
    has_dynamic_weights = isinstance(edge_weight, (list, tuple))
    if not is_dynamic(edge_index):
        if has_dynamic_weights:
            raise ValueError(
                "Got a list of edge weights for one edge_index. Pass a list of both: [edge_index] * steps."
            )
        return [as_graph(edge_index, edge_weight, num_nodes)]
    weights = edge_weight if has_dynamic_weights else [edge_weight] * len(edge_index)
    if not len(edge_index) == len(weights) == steps:
        counts = f"{len(edge_index)} graphs" + (f" and {len(weights)} weights" if has_dynamic_weights else "")
        raise ValueError(f"Expected a graph for each of {steps} steps, got {counts}.")
    graphs = [as_graph(edges, weight, num_nodes) for edges, weight in zip(edge_index, weights, strict=True)]
    if any(graph is not graphs[0] for graph in graphs):
        for graph in graphs:
            graph.is_static = False
    return graphs


def apply_per_step(layer: Callable[[Tensor, Graph], Tensor], x: Tensor, graphs: Graph | list[Graph]) -> Tensor:
    """Apply a stateless layer to `[B, T, N, F]`: to all steps at once, if they share their graph."""
    if isinstance(graphs, Graph):
        return layer(x, graphs)
    return torch.stack([layer(features, graph) for features, graph in zip(x.unbind(1), graphs, strict=True)], dim=1)
