"""The GRU whose gates are graph convolutions."""

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor

from pyg_st_ext.graph import GraphLike
from pyg_st_ext.nn.conv.adaptive_conv import AdaptivePolynomial
from pyg_st_ext.nn.conv.base import LearnedGraph
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial
from pyg_st_ext.nn.recurrent.base import AnyGraph, ConvFactory, GraphCell, GraphRNN, State, Step
from pyg_st_ext.nn.recurrent.gates import Gates, apply_gates, bind_gates, bind_step
from pyg_st_ext.ops.graph_gru import graph_gru, gru_gates, gru_update


def step_gru(gates: Gates, candidate: Gates, hidden_channels: int, x: Tensor, state: State) -> State:
    """Return the next state, by the cell operator if both convolutions are polynomials of one basis."""
    if isinstance(gates, Polynomial) and isinstance(candidate, Polynomial) and gates.basis is candidate.basis:
        if state:
            return (graph_gru(gates.basis, x, state[0], gates.weight, gates.bias, candidate.weight, candidate.bias),)
        if gates.bias is not None and candidate.bias is not None:
            # From a zero state, the reset gate and the state's weights have no effect.
            weight = torch.cat([gates.weight, candidate.weight], dim=2)[:, : x.size(-1), hidden_channels:]
            bias = torch.cat([gates.bias, candidate.bias])[hidden_channels:]
            update_gate, update = Polynomial(gates.basis, weight, bias)(x).chunk(2, dim=-1)
            return (update_gate.neg().sigmoid() * update.contiguous().tanh(),)
    h = state[0] if state else x.new_zeros(*x.shape[:-1], hidden_channels)
    if isinstance(gates, AdaptivePolynomial) and isinstance(candidate, AdaptivePolynomial) and gates.K == candidate.K:
        # Products with a dense graph are costly, so both convolutions share those of the input, and zeros skip them.
        terms = gates.expand(x)
        reset_h, update_gate = gru_gates(gates.project(terms, gates.expand(h) if state else [h] * gates.K), h)
        state_terms = gates.expand(reset_h) if state else [h] * gates.K
        return (gru_update(candidate.project(terms, state_terms), h, update_gate),)
    reset_h, update_gate = gru_gates(apply_gates(gates, x, h), h)
    return (gru_update(apply_gates(candidate, x, reset_h), h, update_gate),)


class GraphGRUCell(GraphCell):
    """One step of a graph GRU. With :class:`DiffusionConv` it is DCRNN's cell.

        [r, u] = σ(conv([X, H]))    c = tanh(conv([X, r ⊙ H]))    H' = u ⊙ H + (1 − u) ⊙ c

    Args:
        in_channels: Input width.
        hidden_channels: State width.
        conv: Builds a convolution from its input and output widths: one of ours, such as `partial(DiffusionConv, K=3)`,
            or any of PyG's kind, such as `SAGEConv`.

    Shapes:
        `x` is `[..., N, in_channels]`; `h`, zero by default, and the result are `[..., N, hidden_channels]`.
    """

    def __init__(self, in_channels: int, hidden_channels: int, conv: ConvFactory) -> None:
        super().__init__(in_channels, hidden_channels, conv, num_gates=2)
        self.candidate = conv(in_channels + hidden_channels, hidden_channels)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if isinstance(getattr(self.gates, "bias", None), Tensor):
            nn.init.ones_(self.gates.bias)

    def make_step(self, graph: AnyGraph, batch_size: int) -> Step:
        channels = self.hidden_channels
        gates = bind_gates(self.gates, graph, batch_size, 2 * channels)
        candidate = bind_gates(self.candidate, graph, batch_size, channels)
        return bind_step(step_gru, [gates, candidate], channels)

    def call_module(self, graph: AnyGraph, x: Tensor, state: State) -> State:
        return (self(x, graph, None, *state),)

    def forward(
        self, x: Tensor, edge_index: GraphLike | LearnedGraph, edge_weight: OptTensor = None, h: OptTensor = None
    ) -> Tensor:
        return self.run_step(x, edge_index, edge_weight, () if h is None else (h,))[0]


class GraphGRU(GraphRNN):
    """A stack of :class:`GraphGRUCell`, run over a sequence.

    Args:
        in_channels: Input width.
        hidden_channels: State width.
        conv: As for the cell.
        num_layers: The number of cells; each reads the new output of the one below.
        **cell_options: Further arguments of the cell.

    Shapes:
        `[B, T, N, in_channels]` to a list of each layer's last output, `[B, N, hidden_channels]`. For a dynamic graph,
        `edge_index` and `edge_weight` are lists with an entry per step.
    """

    cell = GraphGRUCell
