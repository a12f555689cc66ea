"""DCRNN's encoder and decoder, around the recurrent cell of a peer."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from benchmarks.task import STEPS


class Seq2Seq(nn.Module):
    """`[B, T, N, in_channels]` to `[B, 12, N, 1]`, with two layers. The decoder reads its own forecasts.

    `cell(in_channels, hidden)` builds a module that maps an input, a state and the graph to the next state.
    """

    def __init__(self, cell: Callable[[int, int], nn.Module], in_channels: int, hidden: int) -> None:
        super().__init__()
        self.encoder = nn.ModuleList([cell(in_channels, hidden), cell(hidden, hidden)])
        self.decoder = nn.ModuleList([cell(1, hidden), cell(hidden, hidden)])
        self.projection = nn.Linear(hidden, 1, bias=False)

    def forward(self, x: Tensor, *graph: object, **options: object) -> Tensor:
        zeros = x.new_zeros(len(x), x.size(2), self.projection.in_features)
        states, forecasts = [zeros, zeros], [zeros[..., :1]]

        def advance(cells: nn.ModuleList, features: Tensor) -> Tensor:
            for layer, cell in enumerate(cells):
                features = states[layer] = cell(features, states[layer], *graph, **options)
            return features

        for features in x.unbind(1):
            advance(self.encoder, features)
        for _ in range(STEPS):
            forecasts.append(self.projection(advance(self.decoder, forecasts[-1])))
        return torch.stack(forecasts[1:], dim=1)
