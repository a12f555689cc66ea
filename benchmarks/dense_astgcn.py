"""ASTGCN's recent branch with its dense attention."""

import torch
from torch import Tensor, nn

from benchmarks.task import HOPS, STEPS


def parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) / shape[-1])


class Block(nn.Module):
    """Features are `[B, N, T, C]`."""

    def __init__(self, channels: int, nodes: int, steps: int, width: int) -> None:
        super().__init__()
        self.U1, self.U2, self.U3 = parameter(nodes), parameter(channels, nodes), parameter(channels)
        self.W1, self.W2, self.W3 = parameter(steps), parameter(channels, steps), parameter(channels)
        self.be, self.Ve, self.bs, self.Vs = (parameter(size, size) for size in (steps, steps, nodes, nodes))
        self.theta, self.residual = nn.Linear((HOPS + 1) * channels, width, bias=False), nn.Linear(channels, width)
        self.time_conv, self.norm = nn.Conv2d(width, width, (1, 3), padding=(0, 1)), nn.LayerNorm(width)

    def forward(self, x: Tensor, polynomials: Tensor) -> Tensor:
        scores = torch.einsum("n,bntc->btc", self.U1, x) @ (self.U2 @ (x @ self.U3))
        temporal = (self.Ve @ (scores + self.be).sigmoid()).softmax(dim=1)
        p, q = torch.einsum("bt,bntc->bnc", temporal @ self.W1, x) @ self.W2, x @ self.W3 @ temporal
        attention = (self.Vs @ (p @ q.mT + self.bs).sigmoid()).softmax(dim=1)
        terms = [x * attention.diagonal(dim1=1, dim2=2)[..., None, None]]
        terms += [((polynomial * attention).mT @ x.flatten(2)).view(x.shape) for polynomial in polynomials]
        out = self.time_conv(self.theta(torch.cat(terms, dim=3)).relu().permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return self.norm((out + self.residual(x)).relu())


class DenseASTGCN(nn.Module):
    polynomials: Tensor

    def __init__(self, adjacency: Tensor, channels: int, steps: int, width: int) -> None:
        super().__init__()
        identity, degree = torch.eye(len(adjacency)), adjacency.sum(dim=1)
        scaled = (degree.diag() - adjacency) / degree.max() - identity
        self.register_buffer("polynomials", torch.stack([scaled, 2 * scaled @ scaled - identity]))
        self.blocks = nn.ModuleList(Block(given, len(adjacency), steps, width) for given in (channels, width))
        self.head = nn.Linear(steps * width, STEPS)

    def forward(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).contiguous()
        for block in self.blocks:
            x = block(x, self.polynomials)
        return self.head(x.flatten(2)).mT[..., None]
