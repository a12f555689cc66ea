"""What the link models share: reading a window of graphs, and the loss."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.dynamic import GraphSequence
from pyg_st_ext.links.pairs import check_graph
from pyg_st_ext.ops import Pattern, edge_dot

type Window = GraphSequence | Iterable[Graph]

DEGREE_FEATURES = 3


class WindowModel(nn.Module):
    """Reads `T` graphs, and node features `[T, N, in_channels]` if it was built with `in_channels`.

    Each node's input also holds 1 and the logarithms of one more than its numbers of incoming and outgoing edges.
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        check_counts(0, in_channels=in_channels)
        self.in_channels, self.input_width = in_channels, in_channels + DEGREE_FEATURES

    def read(self, graphs: Window, x: Tensor | None) -> tuple[list[Graph], Tensor]:
        """The graphs on the model's device, and its inputs `[T, N, input_width]`."""
        if isinstance(graphs, Graph | Tensor):
            raise TypeError("Expected a window of graphs, such as sequence[a:b]; got a single one.")
        if x is None and self.in_channels:
            x = graphs.x if isinstance(graphs, GraphSequence) else None
            if x is None:
                raise ValueError(f"This model was built for {self.in_channels} node features, and got none.")
        parameter, window = next(self.parameters()), list(graphs)
        for graph in window:
            check_graph(graph)
        if len(sizes := {graph.num_nodes for graph in window}) != 1:
            raise ValueError(f"Expected one or more graphs on the same nodes, got node counts {sorted(sizes)}.")
        window = [graph.to(parameter.device, parameter.dtype) for graph in window]
        degrees = torch.stack([graph.derive_from_structure(_degree_features) for graph in window]).to(parameter)
        if x is None:
            return window, degrees
        check_features(x, self.in_channels, f"{len(window)}, {window[0].num_nodes}")
        if x.shape[:2] != degrees.shape[:2]:
            raise ValueError(f"Expected x of shape {[*degrees.shape[:2], self.in_channels]}, got {list(x.shape)}.")
        # An absent node may have no features, and a missing one counts as 0.
        return window, torch.cat([x.to(parameter).nan_to_num(0, torch.inf, -torch.inf), degrees], dim=2)


def pair_products(at_source: Tensor, at_target: Tensor, pairs: Tensor) -> Tensor:
    """The dot product for each pair, without a vector per pair."""
    pattern, entry = Pattern.from_pairs(pairs[0], pairs[1], len(at_source), len(at_target))
    return edge_dot(pattern, at_source, at_target)[entry]


def link_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy. A graph without edges has no pairs, and gives 0."""
    return binary_cross_entropy_with_logits(logits, labels.to(logits), reduction="sum") / max(1, len(logits))


def _degree_features(pattern: Pattern) -> Tensor:
    degrees = torch.stack([pattern.rowptr.diff(), pattern.transposed.rowptr.diff()], dim=1).double()
    return torch.cat([torch.ones_like(degrees[:, :1]), degrees.log1p()], dim=1)
