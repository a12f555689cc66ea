"""DCRNN with dense transition matrices: a baseline that needs no other library."""

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype
from benchmarks.seq2seq import Seq2Seq
from benchmarks.task import HOPS, WIDTH


class Cell(nn.Module):
    def __init__(self, in_channels: int, hidden: int) -> None:
        super().__init__()
        width = (2 * HOPS + 1) * (in_channels + hidden)
        self.gates, self.candidate = nn.Linear(width, 2 * hidden), nn.Linear(width, hidden)

    def forward(self, x: Tensor, h: Tensor, walks: Tensor) -> Tensor:
        """Features are `[N, B, C]`, so that one product serves the batch."""

        def diffused(state: Tensor) -> Tensor:
            terms = [torch.cat([x, state], dim=2)]
            for walk in walks:
                for hop in range(HOPS):
                    terms.append((walk @ terms[-1 if hop else 0].flatten(1)).view(terms[0].shape))
            return torch.cat(terms, dim=2)

        reset, update = self.gates(diffused(h)).sigmoid().chunk(2, dim=2)
        return torch.lerp(self.candidate(diffused(reset * h)).tanh(), h, update)


class DenseDCRNN(Seq2Seq):
    walks: Tensor

    def __init__(self, adjacency: Tensor, in_channels: int = 1, hidden: int = WIDTH) -> None:
        super().__init__(Cell, in_channels, hidden)
        self.register_buffer("walks", nn.functional.normalize(torch.stack([adjacency, adjacency.T]), p=1, dim=2))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(to_autocast_dtype(x).transpose(0, 2), to_autocast_dtype(self.walks)).transpose(0, 2)
