"""DGCN's Laplacian LSTM, confined to the pairs of a support."""

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops import Pattern
from pyg_st_ext.ops.edge_lstm import run_edge_lstm


class EdgeLSTM(TransductiveModule):
    """DGCN's LSTM over each target's row of an N × N matrix, with a scalar state per pair.

    Each gate's dense weights are `diag(w) + P Γᵀ` for the input and `diag(u) + R Λᵀ` for the state. With all pairs
    in the support and `rank = N`, this is the paper's LSTM. Time and memory are linear in the pairs.

    Args:
        num_nodes: `N`.
        rank: The width of `P`, `Γ`, `R` and `Λ`; it may be 0.

    Shapes:
        `[B, frames, pairs]` to the last output, `[B, pairs]`.
    """

    def __init__(self, num_nodes: int, rank: int) -> None:
        super().__init__()
        check_counts(0, rank=rank)
        self.node_axes = {"w": 1, "u": 1, "b": 1, "P": 1, "R": 1, "Gamma": 0, "Lambda": 0}
        self.w, self.u, self.b = (nn.Parameter(torch.empty(4, num_nodes)) for _ in range(3))
        self.P, self.R = (nn.Parameter(torch.empty(4, num_nodes, rank)) for _ in range(2))
        self.Gamma, self.Lambda = (nn.Parameter(torch.empty(num_nodes, rank)) for _ in range(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for diagonal in (self.w, self.u, self.b):
            nn.init.uniform_(diagonal, -1, 1)
        for factor in (self.P, self.R, self.Gamma, self.Lambda):
            nn.init.normal_(factor, std=max(1, factor.size(-1)) ** -0.5)

    def forward(self, frames: Tensor, support: Pattern) -> Tensor:
        factors = torch.cat([self.P, self.R], dim=2).permute(2, 0, 1).flatten(0, 1)
        return run_edge_lstm(support, frames, torch.cat([self.w, self.u, self.b, factors, self.Gamma.T, self.Lambda.T]))
