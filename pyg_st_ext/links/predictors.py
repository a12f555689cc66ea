"""Models that score the pairs of the next graph."""

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.links.base import Window, WindowModel, link_loss, pair_products
from pyg_st_ext.links.pairs import check_graph, checked_pairs, labelled_pairs
from pyg_st_ext.nn import StateChebGates
from pyg_st_ext.nn.conv.evolving_conv import EvolvingGCN, Variant
from pyg_st_ext.nn.layers import Linear
from pyg_st_ext.nn.memory import apply_to_wide_rows
from pyg_st_ext.nn.recurrent.base import State, mask_state
from pyg_st_ext.ops import Pattern, SparseMatrix, weighted_sum
from pyg_st_ext.ops.graph_lstm import lstm_update


class LinkModel(WindowModel):
    """From a window of graphs, the logit that each given pair is an edge of the next one."""

    def embed(self, graphs: Window, x: Tensor | None = None) -> Tensor:
        """Each node's embedding after the window, `[N, hidden_channels]`."""
        raise NotImplementedError

    def decode(self, embedding: Tensor, pairs: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, graphs: Window, pairs: Tensor, x: Tensor | None = None) -> Tensor:
        """The logits `[P]` of the sources and targets `pairs`, `[2, P]`."""
        embedding = self.embed(graphs, x)
        return self.decode(embedding, checked_pairs(pairs, len(embedding), embedding.device))

    def loss(self, graphs: Window, following: Graph, x: Tensor | None = None, negatives: int = 5) -> Tensor:
        """The cross-entropy on the edges of `following`, and on `negatives` freshly sampled non-edges for each."""
        check_graph(following)
        pairs, labels = labelled_pairs(following, negatives)
        return link_loss(self(graphs, pairs, x), labels)


class GCLSTMLinks(LinkModel):
    """Chen et al., "GC-LSTM: Graph Convolution Embedded LSTM for Dynamic Network Link Prediction" (Applied
    Intelligence 2022), with the gates of :class:`StateChebGates`.

    A node's input includes its row of the 0/1 adjacency matrix, and `s → t` scores `H[s] · w_t + b_t`. So it has
    parameters per node.

    Args:
        num_nodes: The number of nodes.
        in_channels: The width of the node features, if there are any.
        hidden_channels: State width.
        K: Chebyshev terms.
    """

    def __init__(self, num_nodes: int, in_channels: int = 0, *, hidden_channels: int = 32, K: int = 3) -> None:
        super().__init__(in_channels)
        check_counts(num_nodes=num_nodes, hidden_channels=hidden_channels)
        self.gates = StateChebGates(self.input_width + hidden_channels, 4 * hidden_channels, hidden_channels, K)
        self.adjacency_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_nodes, 4 * hidden_channels)))
        self.decoder = nn.Linear(hidden_channels, num_nodes)

    def embed(self, graphs: Window, x: Tensor | None = None) -> Tensor:
        window, inputs = self.read(graphs, x)
        if inputs.size(1) != len(self.adjacency_weight):
            raise ValueError(
                f"GCLSTMLinks has parameters for {len(self.adjacency_weight)} nodes, and got {inputs.size(1)}."
            )
        state: State = (inputs.new_zeros(inputs.size(1), self.decoder.in_features),) * 2
        for graph, features in zip(window, inputs, strict=True):
            out = self.gates(torch.cat([features, state[0]], dim=1), graph)
            out = out + weighted_sum(graph.derive_from_structure(_adjacency_rows), self.adjacency_weight)
            state = mask_state(lstm_update(out, state[1], None), state, graph.present)
        return state[0]

    def decode(self, embedding: Tensor, pairs: Tensor) -> Tensor:
        return pair_products(embedding, self.decoder.weight, pairs) + self.decoder.bias[pairs[1]]


class EvolveGCNLinks(LinkModel):
    """Pareja et al., "EvolveGCN: Evolving Graph Convolutional Networks for Dynamic Graphs" (AAAI 2020): a two-layer
    network on the last embeddings of both ends. It runs on any nodes.

    Args:
        in_channels: The width of the node features, if there are any.
        hidden_channels: Width of the embeddings and of the head.
        num_layers: Stacked :class:`EvolvingConv` layers.
        variant: `"O"` or `"H"`.
    """

    def __init__(
        self, in_channels: int = 0, *, hidden_channels: int = 32, num_layers: int = 2, variant: Variant = "O"
    ) -> None:
        super().__init__(in_channels)
        self.encoder = EvolvingGCN(self.input_width, hidden_channels, num_layers, variant)
        self.of_source = Linear(hidden_channels, hidden_channels)
        self.of_target = Linear(hidden_channels, hidden_channels, bias=False)
        self.output = Linear(hidden_channels, 1)

    def embed(self, graphs: Window, x: Tensor | None = None) -> Tensor:
        window, inputs = self.read(graphs, x)
        return self.encoder(inputs.unbind(), window)[-1]

    def decode(self, embedding: Tensor, pairs: Tensor) -> Tensor:
        # The first layer is linear in each end, so it runs once per node.
        sources, targets = self.of_source(embedding), self.of_target(embedding)

        def score(block: Tensor) -> Tensor:
            return self.output((sources.index_select(0, block[:, 0]) + targets.index_select(0, block[:, 1])).relu_())

        return apply_to_wide_rows(score, pairs.T, embedding.size(1), owner=self.output)[:, 0]


def _adjacency_rows(pattern: Pattern) -> SparseMatrix:
    """Each node receives from the targets of its edges."""
    return SparseMatrix(pattern.transposed, torch.ones(pattern.num_entries, device=pattern.source.device))
