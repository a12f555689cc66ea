"""The LSTM whose gates are graph convolutions."""

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor

from pyg_st_ext.graph import GraphLike
from pyg_st_ext.nn.conv.base import LearnedGraph
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
from pyg_st_ext.nn.recurrent.base import AnyGraph, ConvFactory, GraphCell, GraphRNN, State, Step
from pyg_st_ext.nn.recurrent.gates import Gates, bind_gates, bind_step
from pyg_st_ext.ops.graph_lstm import graph_lstm, lstm_update


def step_lstm(gates: Gates, peepholes: Tensor | None, hidden_channels: int, x: Tensor, state: State) -> State:
    """Return the next output and cell state, by the cell operator if the convolution is a polynomial."""
    if isinstance(gates, Polynomial) and state:
        return graph_lstm(gates.basis, x, *state, gates.weight, gates.bias, peepholes)
    h, cell_state = state or [x.new_zeros(*x.shape[:-1], hidden_channels)] * 2
    if isinstance(gates, Polynomial):
        # From a zero state, the state's weights have no effect.
        return lstm_update(Polynomial(gates.basis, gates.weight[:, : x.size(-1)], gates.bias)(x), cell_state, peepholes)
    return lstm_update(gates(torch.cat([x, h], dim=-1)), cell_state, peepholes)


class GraphLSTMCell(GraphCell):
    """One step of a graph LSTM with a peephole weight per channel. With :class:`ChebConv` it is GCRN's cell.

        [a_i, a_f, a_c, a_o] = conv([X, H])
        S' = σ(a_f + w_f ⊙ S) ⊙ S + σ(a_i + w_i ⊙ S) ⊙ tanh(a_c)    H' = σ(a_o + w_o ⊙ S') ⊙ tanh(S')

    It takes the arguments of :class:`GraphGRUCell`, and `peepholes`: whether to learn the `w`, which are otherwise 0.

    Shapes:
        `x` is `[..., N, in_channels]`. `state`, zero by default, and the result are the pair `(H, S)`, each
        `[..., N, hidden_channels]`.
    """

    def __init__(self, in_channels: int, hidden_channels: int, conv: ConvFactory, peepholes: bool = True) -> None:
        super().__init__(in_channels, hidden_channels, conv, num_gates=4)
        self.peepholes = nn.Parameter(torch.empty(3, hidden_channels)) if peepholes else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.peepholes is not None:
            nn.init.xavier_uniform_(self.peepholes)

    def make_step(self, graph: AnyGraph, batch_size: int) -> Step:
        channels = self.hidden_channels
        gates = bind_gates(self.gates, graph, batch_size, 4 * channels)
        return bind_step(step_lstm, [gates], self.peepholes, channels)

    def call_module(self, graph: AnyGraph, x: Tensor, state: State) -> State:
        return self(x, graph, None, state or None)

    def forward(
        self, x: Tensor, edge_index: GraphLike | LearnedGraph, edge_weight: OptTensor = None, state: State | None = None
    ) -> State:
        return self.run_step(x, edge_index, edge_weight, state or ())


class GraphLSTM(GraphRNN):
    """A stack of :class:`GraphLSTMCell`, with the arguments and shapes of :class:`GraphGRU`."""

    cell = GraphLSTMCell
