"""T-GCN, and A3T-GCN, which adds attention over its states."""

from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_choice
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_gcn_basis
from pyg_st_ext.models.base import Extras
from pyg_st_ext.models.recurrent import RecurrentModel
from pyg_st_ext.nn import FactorisedGates, GCNConv, GraphGRU
from pyg_st_ext.nn.conv.polynomial_conv import PolynomialTerms
from pyg_st_ext.nn.modules import get_parameters
from pyg_st_ext.nn.recurrent.base import GraphRNN, iterate_states, prepare_graphs
from pyg_st_ext.ops.linear import linear


class TGCN(RecurrentModel):
    """Zhao et al., "T-GCN: A Temporal Graph Convolutional Network for Traffic Prediction" (IEEE T-ITS 2019).

        [r, u] = σ(gates(X, H))    H' = u ⊙ H + (1 − u) ⊙ tanh(gates(X, r ⊙ H))    Ŷ = H_T W + b

    Args:
        hidden_channels: State width.
        cell: `"factorised"` has the gates `[Â X W + c, H] Θ + b`, as in PyG-T, so states never cross edges.
            `"coupled"` has `Â [X, H] Θ + b`, as in the authors' code, without that code's mixing up of the
            gates of different nodes.
    """

    needs_shortcut = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        cell: Literal["factorised", "coupled"] = "factorised",
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_choice("cell", cell, ("factorised", "coupled"))
        self.input_terms = PolynomialTerms(in_channels, build_gcn_basis) if cell == "factorised" else None
        conv = GCNConv if cell == "coupled" else partial(FactorisedGates, hidden_channels=hidden_channels)
        self.build(GraphGRU(in_channels, hidden_channels, conv))


class A3TGCN(TGCN):
    """Bai et al., "A3T-GCN: Attention Temporal Graph Convolutional Network for Traffic Forecasting" (ISPRS IJGI 2021).

        α = softmax over t of (H_t W_1) w_2    Ŷ = (Σ_t α_t H_t) W_o + b_o

    Unlike PyG-T's layer, it carries the state from step to step, and each node scores its own states. The scores'
    biases cancel in the softmax, and are left out. The options are those of :class:`TGCN`.
    """

    def build(self, encoder: GraphRNN) -> None:
        super().build(encoder)
        width = encoder.hidden_channels
        self.score_hidden, self.score = nn.Linear(width, width, bias=False), nn.Linear(width, 1, bias=False)

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        x, graphs = self.encoder_inputs(x, extras.graphs or graph, extras.recompute)
        W_1, w_2, W_o = (get_parameters(layer, "weight")[0] for layer in (self.score_hidden, self.score, self.head))
        # The head is linear, so each state is reduced to its score and its forecast at once.
        weight = torch.cat([w_2 @ W_1, W_o])
        states = iterate_states(self.encoder.cells, x, prepare_graphs(x, graphs))
        steps = torch.stack([linear(layers[-1][0], weight, None) for layers in states])
        scores, forecasts = steps.split([1, steps.size(3) - 1], dim=3)
        return self.by_step(((scores.softmax(dim=0) * forecasts).sum(dim=0) + self.head.bias).transpose(0, 1))
