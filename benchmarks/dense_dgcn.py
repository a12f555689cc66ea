"""Dense DGCN (Guo et al., IEEE T-ITS 2022) with the authors' sizes: the baseline for speed and memory.

Activations are stored as [batch, node, step, channel]. The time convolutions read that as channels-last images
and the graph product as [batch, node, features], so nothing is copied between the two. Attention heads and
Chebyshev terms own contiguous channels, which only permutes the authors' weights.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

CHANNELS = 64
HEADS = 4
TERMS = 3
DROPOUT = 0.5
HORIZON = 12
SEGMENTS = (24, 12, 24)
GROUPS = (12, 12, 12, 24)
STEPS = sum(SEGMENTS)


class TimeConv(nn.Conv2d):
    """Kernel 3 along the steps of [B, N, T, C]."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, (1, 3), padding=(0, 1))
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class LaplacianEstimator(nn.Module):
    """Feature sampling, spatial attention and the row-wise LSTM: [B, N, T, C] -> [B, N, N]."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.old_qk = nn.Linear(HORIZON * CHANNELS, 2 * CHANNELS, bias=False)
        self.new_qk = nn.Linear(CHANNELS, 2 * CHANNELS, bias=False)
        self.dropout = nn.Dropout(DROPOUT)
        self.lstm = nn.LSTM(nodes, nodes)

    def forward(self, z: Tensor) -> Tensor:
        batch, nodes = z.shape[:2]
        old, new = z.split([STEPS - HORIZON, HORIZON], dim=2)
        old = old.unflatten(2, (HORIZON, -1)).permute(3, 0, 1, 2, 4).flatten(3)
        qk = torch.cat([self.old_qk(old), self.new_qk(new.permute(2, 0, 1, 3))])
        q, k = qk.unflatten(3, (2, HEADS, -1)).permute(3, 0, 1, 4, 2, 5)
        # Unlike a mean, a sum has no per-head temporary in its backward pass.
        attention = (q @ k.mT).sigmoid_().sum(dim=2).div_(HEADS)
        _, (h, _) = self.lstm(self.dropout(attention).flatten(1, 2))
        return h.view(batch, nodes, nodes)


class TemporalAttention(nn.Module):
    """Mixes the steps of [B, N, T, C] inside each group."""

    group_mask: Tensor

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self.u1 = nn.Parameter(torch.empty(CHANNELS).uniform_(-(CHANNELS**-0.5), CHANNELS**-0.5))
        self.u2 = nn.Parameter(torch.empty(nodes).uniform_(-(nodes**-0.5), nodes**-0.5))
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(nodes, CHANNELS)))
        self.bias = nn.Parameter(torch.zeros(STEPS, STEPS))
        self.mixing = nn.Parameter(nn.init.xavier_uniform_(torch.empty(STEPS, STEPS)))
        self.norm = nn.BatchNorm1d(STEPS)
        same_group = torch.block_diag(*(torch.ones(length, length) for length in GROUPS))
        self.register_buffer("group_mask", same_group.log(), persistent=False)

    def forward(self, g: Tensor) -> Tensor:
        f1 = g @ self.u1
        f2 = torch.bmm(self.u2.expand(len(g), 1, -1), g.flatten(2)).view(-1, STEPS, CHANNELS)
        scores = self.mixing @ torch.sigmoid(f1.mT @ self.weight @ f2.mT + self.bias)
        scores = self.norm(scores.flatten(0, 1)).view_as(scores)
        return torch.softmax(scores + self.group_mask, dim=2)[:, None] @ g


class DenseBlock(nn.Module):
    """[B, N, T, in_channels] -> [B, N, T, C]."""

    def __init__(self, in_channels: int, nodes: int) -> None:
        super().__init__()
        self.residual = nn.Linear(in_channels, CHANNELS)
        self.conv = TimeConv(in_channels, CHANNELS)
        self.estimator = LaplacianEstimator(nodes)
        self.graph_conv = TimeConv(TERMS * CHANNELS, 2 * CHANNELS)
        self.attention = TemporalAttention(nodes)
        self.dropout = nn.Dropout(DROPOUT)
        self.norm = nn.LayerNorm((nodes, STEPS, CHANNELS))

    def forward(self, x: Tensor, residual_laplacian: Tensor) -> Tensor:
        z = F.leaky_relu(self.conv(x))
        laplacian = self.estimator(z) * residual_laplacian
        # Recursing on the features avoids the N^3 polynomial matrices.
        terms = [self.dropout(z).flatten(2)]
        terms.append(laplacian @ terms[0])
        for _ in range(2, TERMS):
            terms.append(torch.baddbmm(terms[-2], laplacian, terms[-1], beta=-1, alpha=2))
        value, gate = self.graph_conv(torch.cat([term.view_as(z) for term in terms], dim=3)).chunk(2, dim=3)
        g = self.dropout(F.leaky_relu(value) * torch.sigmoid(gate))
        return self.norm(F.leaky_relu(self.attention(g)).add_(self.residual(x)))


class DenseDGCN(nn.Module):
    """[B, 60, N, in_channels] -> [B, 12, N, 1]; the steps are 24 weekly, 12 daily and 24 recent ones.

    `adjacency[s, t]` is the weight of the edge s -> t, along which t receives. `lambda_max`, the largest eigenvalue
    of the Laplacian, saves a dense eigendecomposition at construction.
    """

    laplacian: Tensor

    def __init__(self, adjacency: Tensor, in_channels: int = 1, lambda_max: float | None = None) -> None:
        super().__init__()
        nodes = len(adjacency)
        incoming = adjacency.T.float().contiguous()
        laplacian = torch.diag(incoming.sum(dim=1)) - incoming
        if lambda_max is None:
            lambda_max = torch.linalg.eigvals(laplacian.double()).real.max().item()
        laplacian *= 2 / (lambda_max or 1)
        laplacian.diagonal().sub_(1)
        self.register_buffer("laplacian", laplacian, persistent=False)
        self.learned_laplacian = nn.Parameter(torch.empty(nodes, nodes).uniform_(0, 1e-4))
        self.dropout = nn.Dropout(DROPOUT)
        self.input_norm = nn.BatchNorm1d(in_channels, affine=False)
        self.blocks = nn.ModuleList([DenseBlock(in_channels, nodes), DenseBlock(CHANNELS, nodes)])
        self.heads = nn.ModuleList(nn.Linear(length // HORIZON * CHANNELS, 1) for length in GROUPS)

    def forward(self, x: Tensor) -> Tensor:
        batch, _, nodes, _ = x.shape
        segments = x.transpose(1, 2).split(SEGMENTS, dim=2)
        x = torch.cat([self.input_norm(part.flatten(0, 2)).view(part.shape) for part in segments], dim=2)
        laplacian = self.laplacian + self.learned_laplacian
        laplacian = self.dropout(laplacian / (laplacian.sum(dim=1, keepdim=True) + 1e-4))
        for block in self.blocks:
            x = block(x, laplacian)
        parts = zip(self.heads, x.split(GROUPS, dim=2), strict=True)
        return sum(head(part.reshape(batch, nodes, HORIZON, -1)) for head, part in parts).transpose(1, 2)
