"""Dense STSGCN (Song et al., AAAI 2020) with the paper's sizes: the baseline for speed and memory.

Activations are stored as [step, channel, batch, node]. With nodes last, aggregating all samples and applying the
weights are both plain matrix products, and nothing is transposed or copied between the two. Weights are therefore
[out, in]. Windows run one by one, which keeps the tensors small enough to spare page faults.
"""

import math
from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype

HEAD_CHANNELS = 128
LAYERS = 4
CONVOLUTIONS = 3


def small_uniform(*shape: int, fans: tuple[int, int]) -> nn.Parameter:
    # The authors' range, a hundredth of Xavier's, because the adjacency matrix is not normalised.
    bound = math.sqrt(0.0003 / (sum(fans) / 2))
    return nn.Parameter(torch.empty(shape).uniform_(-bound, bound))


class DenseLayer(nn.Module):
    """Embeddings, then one GLU module per window: [T, C, B, N] -> [T - 2, C, B, N]."""

    def __init__(self, steps: int, nodes: int, channels: int) -> None:
        super().__init__()
        self.temporal_embedding = small_uniform(steps, channels, 1, 1, fans=(steps, channels))
        self.spatial_embedding = small_uniform(channels, 1, nodes, fans=(nodes, channels))
        self.weights = nn.ParameterList(
            small_uniform(steps - 2, 2 * channels, channels, fans=(channels, 2 * channels)) for _ in range(CONVOLUTIONS)
        )
        self.biases = nn.ParameterList(torch.zeros(steps - 2, 2 * channels, 1) for _ in range(CONVOLUTIONS))

    def forward(self, x: Tensor, localized: list[Tensor]) -> Tensor:
        steps = (x + to_autocast_dtype(self.temporal_embedding + self.spatial_embedding)).unbind()
        by_window = zip(zip(*self.weights, strict=True), zip(*self.biases, strict=True), strict=True)
        outputs = []
        for first, (weights, biases) in enumerate(by_window):
            outputs.append(module(torch.cat(steps[first : first + 3], dim=-1), localized, weights, biases))
        return torch.stack(outputs)


def module(h: Tensor, localized: list[Tensor], weights: Sequence[Tensor], biases: Sequence[Tensor]) -> Tensor:
    """One window, [C, B, 3N] -> [C, B, N]. `localized` has each convolution's rows of the localized graph."""
    channels, batch, sources = h.shape
    middles = []
    for rows, weight, bias in zip(localized, weights, biases, strict=True):
        aggregated = (h.view(-1, sources) @ rows.T).view(channels, -1)
        h = nn.functional.glu(torch.addmm(bias, weight, aggregated), dim=0).view(channels, batch, -1)
        middles.append(h.chunk(3, dim=-1)[1] if len(rows) == sources else h)
    return reduce(torch.maximum, middles)


class DenseSTSGCN(nn.Module):
    """[B, window, N, in_channels] -> [B, horizon, N, 1].

    `adjacency[s, t]` is non-zero for an edge s -> t; its value is ignored, as in the paper.
    """

    localized: Tensor

    def __init__(
        self,
        adjacency: Tensor,
        in_channels: int = 1,
        window: int = 12,
        horizon: int = 12,
        mask: bool = True,
        channels: int = 64,
    ) -> None:
        super().__init__()
        if window <= 2 * LAYERS:
            raise ValueError(f"window must exceed {2 * LAYERS}, got {window}")
        nodes = len(adjacency)
        spatial = (adjacency.T != 0).float().fill_diagonal_(1)
        localized = torch.block_diag(spatial, spatial, spatial)
        localized.diagonal(nodes).fill_(1)
        localized.diagonal(-nodes).fill_(1)
        self.register_buffer("localized", localized, persistent=False)
        self.mask = nn.Parameter(localized.clone()) if mask else None

        self.input_weight = small_uniform(channels, in_channels, fans=(in_channels, channels))
        self.input_bias = nn.Parameter(torch.zeros(channels, 1))
        self.layers = nn.ModuleList(DenseLayer(window - 2 * index, nodes, channels) for index in range(LAYERS))

        features = (window - 2 * LAYERS) * channels
        self.hidden_weight = small_uniform(horizon * HEAD_CHANNELS, features, fans=(features, HEAD_CHANNELS))
        self.hidden_bias = nn.Parameter(torch.zeros(horizon * HEAD_CHANNELS, 1))
        self.output_weight = small_uniform(horizon, 1, HEAD_CHANNELS, fans=(HEAD_CHANNELS, 1))
        self.output_bias = nn.Parameter(torch.zeros(horizon, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        batch, steps, nodes, _ = x.shape
        localized = to_autocast_dtype(self.localized if self.mask is None else self.mask * self.localized)

        x = x.permute(1, 3, 0, 2).flatten(2)
        x = torch.baddbmm(self.input_bias, self.input_weight.expand(steps, -1, -1), x).relu_()
        x = x.view(steps, -1, batch, nodes)
        # The outer slices of the last convolution would be cropped unread.
        matrices = [localized] * (CONVOLUTIONS - 1) + [localized[nodes : 2 * nodes]]
        for layer in self.layers:
            x = layer(x, matrices)

        hidden = torch.addmm(self.hidden_bias, self.hidden_weight, x.reshape(-1, batch * nodes)).relu_()
        hidden = hidden.view(-1, HEAD_CHANNELS, batch * nodes)
        out = torch.baddbmm(self.output_bias, self.output_weight, hidden)
        return out.view(-1, batch, nodes, 1).transpose(0, 1)
