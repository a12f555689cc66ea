"""Dense STGCN (Yu et al., IJCAI 2018) with the authors' sizes and a direct head: the baseline for speed and memory.

Activations are stored as [batch, step, node, channel], which suits both channels-last convolutions and the fused
layer norm. Only the narrow middle of a block is transposed, to make each graph product one plain matrix product.
Residual maps are added to the weights, so they cost no pass over the activations.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from benchmarks.dense_autocast import to_autocast_dtype


def scaled_laplacian(adjacency: Tensor, lambda_max: float) -> Tensor:
    """2 L / lambda - I for the symmetrically normalised Laplacian, with the target as the row."""
    matrix = adjacency.T.to(torch.float32, memory_format=torch.contiguous_format, copy=True).fill_diagonal_(0)
    degree = matrix.sum(dim=0)
    scale = torch.where(degree > 0, degree.rsqrt(), 0)
    return matrix.mul_(scale).mul_(-2 / lambda_max * scale[:, None]).fill_diagonal_(2 / lambda_max - 1)


def glorot(terms: int, in_channels: int, out_channels: int) -> nn.Parameter:
    stacked = nn.init.xavier_uniform_(torch.empty(terms * in_channels, out_channels))
    return nn.Parameter(stacked.view(terms, in_channels, out_channels))


class DenseTemporalConv(nn.Module):
    """A GLU or ReLU layer with its residual: [B, T, N, C_in] -> [B, T - kernel_size + 1, N, C_out]."""

    residual: Tensor

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, gated: bool) -> None:
        super().__init__()
        self.gated = gated
        columns = 2 * out_channels if gated else out_channels
        self.weight = glorot(kernel_size, in_channels, columns)
        self.bias = nn.Parameter(torch.zeros(columns))
        if in_channels > out_channels:
            self.residual = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, out_channels)))
        else:
            self.register_buffer("residual", torch.eye(in_channels, out_channels), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.clone()
        weight[-1, :, : self.residual.shape[1]] += self.residual
        weight = weight.permute(2, 1, 0).unsqueeze(-1).contiguous(memory_format=torch.channels_last)
        out = nn.functional.conv2d(x.permute(0, 3, 1, 2), weight, self.bias)
        if self.gated:
            return nn.functional.glu(out.permute(0, 2, 3, 1))
        return out.relu_().permute(0, 2, 3, 1)


class DenseBlock(nn.Module):
    """[B, T, N, C_in] -> [B, T - 2 (kernel_size - 1), N, C_out]."""

    identity: Tensor

    def __init__(self, nodes: int, in_channels: int, hidden: int, out_channels: int, kernel_size: int, K: int) -> None:
        super().__init__()
        self.first = DenseTemporalConv(in_channels, hidden, kernel_size, gated=True)
        self.theta = glorot(K, hidden, hidden)
        self.bias = nn.Parameter(torch.zeros(hidden))
        self.register_buffer("identity", torch.eye(hidden), persistent=False)
        self.second = DenseTemporalConv(hidden, out_channels, kernel_size, gated=False)
        self.norm = nn.LayerNorm([nodes, out_channels], eps=1e-6)

    def forward(self, x: Tensor, laplacian: Tensor) -> Tensor:
        x = self.first(x)
        batch, steps, nodes, channels = x.shape
        terms = [x.permute(2, 0, 1, 3).contiguous().view(nodes, -1)]
        out = torch.addmm(self.bias, terms[0].view(-1, channels), self.theta[0] + self.identity)
        for k in range(1, len(self.theta)):
            terms.append(laplacian @ terms[0] if k == 1 else terms[-2].addmm(laplacian, terms[-1], beta=-1, alpha=2))
            out.addmm_(terms[-1].view(-1, channels), to_autocast_dtype(self.theta[k]))
        x = out.relu_().view(nodes, batch, steps, channels).permute(1, 2, 0, 3).contiguous()
        return self.norm(self.second(x))


class DenseSTGCN(nn.Module):
    """[B, window, N, in_channels] -> [B, horizon, N, out_channels].

    `adjacency[s, t]` is the weight of the edge s -> t. `widths` holds each block's hidden and output width.
    """

    laplacian: Tensor

    def __init__(
        self,
        adjacency: Tensor,
        in_channels: int = 1,
        out_channels: int = 1,
        window: int = 12,
        horizon: int = 12,
        widths: Sequence[tuple[int, int]] = ((32, 64), (32, 128)),
        kernel_size: int = 3,
        K: int = 3,
        lambda_max: float = 2.0,
    ) -> None:
        super().__init__()
        consumed = 2 * (kernel_size - 1) * len(widths)
        if window <= consumed:
            raise ValueError(f"window must exceed {consumed}, got {window}")
        nodes = len(adjacency)
        self.horizon = horizon
        self.register_buffer("laplacian", scaled_laplacian(adjacency, lambda_max), persistent=False)

        channels = in_channels
        self.blocks = nn.ModuleList()
        for hidden, width in widths:
            self.blocks.append(DenseBlock(nodes, channels, hidden, width, kernel_size, K))
            channels = width

        self.temporal = DenseTemporalConv(channels, channels, window - consumed, gated=True)
        self.norm = nn.LayerNorm([nodes, channels], eps=1e-6)
        self.hidden = nn.Linear(channels, channels)
        self.output = nn.Linear(channels, horizon * out_channels, bias=False)
        self.output_bias = nn.Parameter(torch.zeros(nodes, horizon * out_channels))

    def forward(self, x: Tensor) -> Tensor:
        laplacian = to_autocast_dtype(self.laplacian)
        for block in self.blocks:
            x = block(x, laplacian)
        x = self.norm(self.temporal(x)).squeeze(1)
        out = self.output(self.hidden(x).sigmoid()) + self.output_bias
        return out.unflatten(-1, (self.horizon, -1)).transpose(1, 2)
