"""AGCRN whose dense adjacency and node weights are computed once per pass: a baseline that needs no other library."""

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype
from benchmarks.dense_ccrnn import uniform
from benchmarks.task import STEPS, WIDTH

EMBEDDING_CHANNELS = 10


class DenseLayer(nn.Module):
    """A GRU over steps `[N, B, C]`, so that one product serves the batch."""

    def __init__(self, in_channels: int, hidden: int) -> None:
        super().__init__()
        self.hidden = hidden
        width = 2 * (in_channels + hidden)
        outputs = 2 * hidden, hidden
        self.weights = nn.ParameterList(uniform(EMBEDDING_CHANNELS, width * size, fan_in=width) for size in outputs)
        self.biases = nn.ParameterList(torch.zeros(EMBEDDING_CHANNELS, size) for size in outputs)

    def forward(self, steps: list[Tensor], embedding: Tensor, adjacency: Tensor) -> list[Tensor]:
        gates, candidate = (
            ((embedding @ weight).unflatten(1, (-1, bias.size(1))), (embedding @ bias)[:, None])
            for weight, bias in zip(self.weights, self.biases, strict=True)
        )

        def convolve(x: Tensor, h: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            z = torch.cat([x, h], dim=2)
            return torch.baddbmm(bias, torch.cat([z, (adjacency @ z.flatten(1)).view_as(z)], dim=2), weight)

        h = steps[0].new_zeros(*steps[0].shape[:2], self.hidden)
        states = []
        for x in steps:
            reset, update = convolve(x, h, *gates).sigmoid().chunk(2, dim=2)
            h = torch.lerp(convolve(x, reset * h, *candidate).tanh(), h, update)
            states.append(h)
        return states


class DenseAGCRN(nn.Module):
    """`[B, T, N, in_channels]` to `[B, 12, N, 1]`, with two layers."""

    def __init__(self, nodes: int, in_channels: int = 1, hidden: int = WIDTH) -> None:
        super().__init__()
        self.embedding = uniform(nodes, EMBEDDING_CHANNELS, fan_in=EMBEDDING_CHANNELS)
        self.layers = nn.ModuleList([DenseLayer(in_channels, hidden), DenseLayer(hidden, hidden)])
        self.head = nn.Linear(hidden, STEPS)

    def forward(self, x: Tensor) -> Tensor:
        adjacency = to_autocast_dtype((self.embedding @ self.embedding.T).relu().softmax(dim=1))
        steps = list(to_autocast_dtype(x).permute(1, 2, 0, 3))
        for layer in self.layers:
            steps = layer(steps, self.embedding, adjacency)
        return self.head(steps[-1]).permute(1, 2, 0)[..., None]
