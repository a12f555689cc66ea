"""DyGrAE, which embeds a window of graphs by learning to reconstruct it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.dynamic import GraphSequence
from pyg_st_ext.links.base import Window, WindowModel, link_loss, pair_products
from pyg_st_ext.links.pairs import checked_pairs, labelled_pairs
from pyg_st_ext.models.dygrae import get_conv_width
from pyg_st_ext.nn import GatedGraphConv, GraphLSTM, LocalGates
from pyg_st_ext.nn.conv.gated_conv import Aggregation
from pyg_st_ext.nn.layers import Linear
from pyg_st_ext.nn.recurrent.base import State, make_stack_step


class DyGrAutoencoder(WindowModel):
    """The encoder of :class:`pyg_st_ext.models.DyGrAE`, with a decoder of our own design. It runs on any nodes.

    A second LSTM starts from the encoder's state and reads its last output at every step. Its outputs `D` give the
    graphs from the last to the first, where `s → t` scores `(D[s] W_s) · (D[t] W_t) + b`.

    Args:
        in_channels: The width of the node features, if there are any.
        hidden_channels: The width of both LSTMs.
        conv_channels: With `num_convs` and `aggr`, as for the forecaster.
    """

    def __init__(
        self,
        in_channels: int = 0,
        *,
        hidden_channels: int = 32,
        conv_channels: int | None = None,
        num_convs: int = 2,
        aggr: Aggregation = "weighted_mean",
    ) -> None:
        super().__init__(in_channels)
        self.conv = GatedGraphConv(get_conv_width(conv_channels, self.input_width), num_convs, aggr)
        self.encoder = GraphLSTM(self.conv.out_channels, hidden_channels, LocalGates, peepholes=False)
        self.decoder = GraphLSTM(hidden_channels, hidden_channels, LocalGates, peepholes=False)
        self.ends = Linear(hidden_channels, 2 * hidden_channels, bias=False)
        self.bias = nn.Parameter(torch.zeros(()))

    def embed(self, graphs: Window, x: Tensor | None = None) -> Tensor:
        """Each node's embedding of the window, `[N, hidden_channels]`. Their mean embeds the whole graph."""
        return self._encode(*self.read(graphs, x))[0][0]

    def forward(self, graphs: Window, pairs: Sequence[Tensor], x: Tensor | None = None) -> list[Tensor]:
        """For each graph of the window, the logits `[P_t]` that its `pairs[t]`, `[2, P_t]`, are edges."""
        window, inputs = self.read(graphs, x)
        if len(pairs) != len(window) or isinstance(pairs, Tensor):
            raise ValueError(f"Expected a list of pairs for each of the {len(window)} graphs, got {len(pairs)}.")
        states = self._encode(window, inputs)
        code = states[0][0]
        step = make_stack_step(self.decoder.cells, window[-1].with_present(None), 1)
        logits = []
        for scored in reversed(pairs):
            states = step(code, states)
            sources, targets = self.ends(states[0][0]).chunk(2, dim=1)
            logits.append(pair_products(sources, targets, checked_pairs(scored, len(code), code.device)) + self.bias)
        return logits[::-1]

    def loss(self, graphs: Window, x: Tensor | None = None, negatives: int = 5) -> Tensor:
        """The cross-entropy on the window's edges, and on `negatives` freshly sampled non-edges for each."""
        graphs = graphs if isinstance(graphs, GraphSequence) else list(graphs)
        labelled = [labelled_pairs(graph, negatives) for graph in graphs]
        logits = self(graphs, [pairs for pairs, _ in labelled], x)
        return link_loss(torch.cat(logits), torch.cat([labels for _, labels in labelled]))

    def _encode(self, window: list[Graph], inputs: Tensor) -> list[State]:
        states: list[State] = [()]
        for graph, features in zip(window, inputs, strict=True):
            states = make_stack_step(self.encoder.cells, graph, 1)(self.conv(features, graph), states)
        return states
