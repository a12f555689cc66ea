"""EvolveGCN's layer: a graph convolution whose weight is the state of a GRU."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch_geometric.typing import OptTensor
from torch_geometric.utils import to_dense_batch

from pyg_st_ext._validation import check_choice, check_counts, check_features
from pyg_st_ext.graph import Graph, GraphLike
from pyg_st_ext.graph.bases import build_gcn_basis
from pyg_st_ext.nn.conv.base import SpMMConv, from_node_major, to_node_major
from pyg_st_ext.nn.memory import run_block
from pyg_st_ext.ops.activation import RRELU_MAX_SLOPE, RRELU_MIN_SLOPE, rrelu
from pyg_st_ext.ops.linear import linear

type Variant = Literal["O", "H"]


class EvolvingConv(SpMMConv):
    """The layer of Pareja et al., "EvolveGCN: Evolving Graph Convolutional Networks for Dynamic Graphs" (AAAI 2020),
    in the form of the authors' code, with the operator `Â` of :class:`GCNConv`.

        [Z, R] = σ(A I + U Q + B)    Q' = (1 − Z) ⊙ Q + Z ⊙ tanh(A_h I + U_h (R ⊙ Q) + B_h)    Y = Â X Q'

    Time and memory are linear in nodes and edges.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        variant: For `"O"`, `I` is `Q`. For `"H"` its columns are the `out_channels` present nodes with the highest
            score `y = X p / ‖p‖`, times `tanh(y)`; each sample, and each graph of a batch, then has its own `Q`.

    Shapes:
        `[..., N, in_channels]` to `[..., N, out_channels]` and `Q'`, the `state` of the next call.
    """

    def __init__(self, in_channels: int, out_channels: int, variant: Variant = "O") -> None:
        super().__init__(in_channels, out_channels)
        check_choice("variant", variant, ("O", "H"))
        self.initial = nn.Parameter(torch.empty(in_channels, out_channels))
        self.A, self.U = (nn.Parameter(torch.empty(3, in_channels, in_channels)) for _ in range(2))
        self.B = nn.Parameter(torch.empty(3, in_channels, out_channels))
        self.p = nn.Parameter(torch.empty(in_channels)) if variant == "H" else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter in (self.initial, self.A, self.U, self.p):
            if parameter is not None:
                nn.init.uniform_(parameter, -(parameter.size(-1) ** -0.5), parameter.size(-1) ** -0.5)
        nn.init.zeros_(self.B)

    def forward(
        self, x: Tensor, edge_index: GraphLike, edge_weight: OptTensor = None, state: OptTensor = None
    ) -> tuple[Tensor, Tensor]:
        check_features(x, self.in_channels)
        graph = self.prepare_graph(x, edge_index, edge_weight)
        weight = self.initial if state is None else state
        (messages,) = graph.derive(build_gcn_basis).expand(to_node_major(x), self.propagate_sparse)
        if self.p is None:
            weight = self._evolve(weight, weight)
            return from_node_major(linear(messages, weight.T, None)), weight
        if graph.batch is None:
            weight = self._evolve(self._summarize(x, self.p, graph.present), weight)
            return from_node_major(messages) @ weight, weight
        members, is_valid, position = graph.derive(_group_by_graph)
        weight = self._evolve(self._summarize(x[..., members, :], self.p, is_valid), weight)
        return (from_node_major(messages)[..., members, :] @ weight).flatten(-3, -2)[..., position, :], weight

    def _evolve(self, summary: Tensor, weight: Tensor) -> Tensor:
        update_input, reset_input, candidate_input = (self.A @ summary.unsqueeze(-3) + self.B).unbind(-3)
        U_update, U_reset, U_candidate = self.U.unbind()
        update_gate = (update_input + U_update @ weight).sigmoid()
        reset_gate = (reset_input + U_reset @ weight).sigmoid()
        return weight + update_gate * ((candidate_input + U_candidate @ (reset_gate * weight)).tanh() - weight)

    def _summarize(self, x: Tensor, p: Tensor, is_valid: OptTensor) -> Tensor:
        """Return the top nodes as `[..., F, out_channels]`. If too few nodes are valid, the last is repeated."""
        p = p / p.norm()
        scores = x.detach() @ p.detach()
        ranks = torch.arange(self.out_channels, device=x.device)
        count = ranks.new_full((1,), x.size(-2)) if is_valid is None else is_valid.sum(-1, keepdim=True)
        scores = scores if is_valid is None else scores.masked_fill(~is_valid, -torch.inf)
        ranked = scores.topk(min(self.out_channels, x.size(-2))).indices
        selected = ranked.gather(-1, ranks.minimum((count - 1).clamp(min=0)).expand(*ranked.shape[:-1], -1))
        rows = x.take_along_dim(selected[..., None], dim=-2)
        return (rows * ((rows @ p).tanh() * (count > 0))[..., None]).mT

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, {'O' if self.p is None else 'H'})"


class EvolvingGCN(nn.Module):
    """A stack of :class:`EvolvingConv`, each followed by RReLU. Every pass starts from the learned initial weights."""

    def __init__(self, in_channels: int, hidden_channels: int, num_layers: int, variant: Variant) -> None:
        super().__init__()
        check_counts(num_layers=num_layers, hidden_channels=hidden_channels)
        widths = [in_channels] + [hidden_channels] * (num_layers - 1)
        self.layers = nn.ModuleList(EvolvingConv(width, hidden_channels, variant) for width in widths)

    def forward(self, steps: Sequence[Tensor], graphs: Sequence[Graph]) -> list[Tensor]:
        """The top layer's embedding at each step, from that step's features `[..., N, F]` and graph."""
        states: Sequence[Tensor | None] = [None] * len(self.layers)
        embeddings = []
        for x, graph in zip(steps, graphs, strict=True):
            x, *states = run_block(self._step, x, graph, *states, owner=self)
            embeddings.append(x)
        return embeddings

    def _step(self, x: Tensor, graph: Graph, *states: Tensor | None) -> tuple[Tensor, ...]:
        next_states = []
        for layer, state in zip(self.layers, states, strict=True):
            x, weight = layer(x, graph, state=state)
            x = rrelu(x) if self.training else nn.functional.leaky_relu(x, (RRELU_MIN_SLOPE + RRELU_MAX_SLOPE) / 2)
            next_states.append(weight)
        return x, *next_states


def _group_by_graph(graph: Graph) -> tuple[Tensor, Tensor, Tensor]:
    """Return the nodes of each graph in a batch, padded to a matrix; its mask; and each node's flat index in it."""
    assert graph.batch is not None
    batch, nodes = graph.batch.sort(stable=True)
    members, is_member = to_dense_batch(nodes, batch)
    position = is_member.flatten().nonzero()[nodes.argsort(), 0]
    return members, is_member if graph.present is None else is_member & graph.present[members], position
