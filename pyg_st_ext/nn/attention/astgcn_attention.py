"""ASTGCN's attention over steps and over pairs of nodes. Features are `[B, N, T, C]`."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from pyg_st_ext.nn.memory import block
from pyg_st_ext.nn.mixing import project_to_pairs, sum_over_sources
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops import Pattern, edge_dot, edge_softmax

NODES_AT_FULL_SCALE = 300


class TemporalAttention(TransductiveModule):
    """ASTGCN's attention over the steps. Each column sums to 1.

        E = softmax(Ve σ((U1 X) U2 (X U3) + be))

    Above 300 nodes, `U1` is scaled by `300 / N`, or the sum over nodes would saturate the sigmoid.

    Args:
        channels: Input width.
        steps: `T`.
        num_nodes: `N`.

    Shapes:
        `[B, N, T, channels]` to `[B, T, T]`.
    """

    node_axes: Mapping[str, int] = {"U1": 0, "U2": 1}

    def __init__(self, channels: int, steps: int, num_nodes: int) -> None:
        super().__init__()
        self.scale = min(1, NODES_AT_FULL_SCALE / num_nodes)
        self.U1 = nn.Parameter(torch.empty(num_nodes))
        self.U2 = nn.Parameter(torch.empty(channels, num_nodes))
        self.U3 = nn.Parameter(torch.empty(channels))
        self.be = nn.Parameter(torch.empty(steps, steps))
        self.Ve = nn.Parameter(torch.empty(steps, steps))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_as_astgcn(self.U1, self.U2, self.U3, self.be, self.Ve)

    def forward(self, x: Tensor) -> Tensor:
        pooled = ((self.scale * self.U1).expand(len(x), 1, -1) @ x.flatten(2)).view(len(x), *x.shape[2:])
        # U2 contracts the nodes first, so that nothing larger than [T, C] remains.
        scores = pooled @ (self.U2 @ (x @ self.U3))
        return (self.Ve @ (scores + self.be).sigmoid()).softmax(dim=1)


class SpatialAttention(TransductiveModule):
    """ASTGCN's attention of each target `j` to its sources `i` in a support.

        g_ij = σ(p_i · q_j + b_ij)    s_ij = v_i g_ij + U_i · Σ_m g_mj W_m    α_ij = softmax over i of s_ij

    `p` and `q` are projections of the features after temporal attention. The paper's dense `Vs` is
    `diag(v) + U Wᵀ` here; with all pairs in the support and `rank = N`, this is the paper's attention.

    Args:
        channels: Input width.
        steps: `T`.
        num_nodes: `N`.
        num_pairs: Of the support. With None there is no `b`, and any support serves.
        rank: The width of `U` and `W`.

    Shapes:
        `[B, N, T, channels]` and the temporal attention `[B, T, T]` to `[B, pairs]`.
    """

    node_axes: Mapping[str, int] = {"v": 0, "U": 0, "W": 0}
    pair_axes: Mapping[str, int] = {"b": 0}

    def __init__(self, channels: int, steps: int, num_nodes: int, num_pairs: int | None, rank: int) -> None:
        super().__init__()
        self.W1 = nn.Parameter(torch.empty(steps))
        self.W2 = nn.Parameter(torch.empty(channels, steps))
        self.W3 = nn.Parameter(torch.empty(channels))
        self.b = None if num_pairs is None else nn.Parameter(torch.empty(num_pairs))
        self.v = nn.Parameter(torch.empty(num_nodes))
        self.U = nn.Parameter(torch.empty(num_nodes, rank))
        self.W = nn.Parameter(torch.empty(num_nodes, rank))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        initialize_as_astgcn(self.W1, self.W2, self.W3)
        if self.b is not None:
            nn.init.zeros_(self.b)
        nn.init.ones_(self.v)
        for factor in (self.U, self.W):
            nn.init.normal_(factor, std=max(1, factor.size(1)) ** -0.5)

    def forward(self, x: Tensor, temporal: Tensor, support: Pattern) -> Tensor:
        p, q = self._project(x, temporal=temporal).chunk(2, dim=2)
        scores = edge_dot(support, p.contiguous(), q.contiguous())
        gate = (scores if self.b is None else scores + self.b).sigmoid()
        mixed = project_to_pairs(support, self.U, sum_over_sources(support, gate, self.W))
        return edge_softmax(support, torch.addcmul(mixed, self.v.index_select(0, support.source), gate))

    @block(1)
    def _project(self, x: Tensor, *, temporal: Tensor) -> Tensor:
        """Return `[p, q]`. The temporal attention is applied to the projections, which are smaller than `x`."""
        p = ((temporal @ self.W1)[:, None, None] @ x).squeeze(2) @ self.W2
        return torch.cat([p, x @ self.W3 @ temporal], dim=2)


def initialize_as_astgcn(*parameters: Tensor) -> None:
    """As the authors do: Xavier-uniform for matrices, and uniform on [0, 1) for vectors."""
    for parameter in parameters:
        if parameter.dim() > 1:
            nn.init.xavier_uniform_(parameter)
        else:
            nn.init.uniform_(parameter)
