"""Dense STAEformer (Liu et al., CIKM 2023) with the paper's sizes: the baseline for speed and memory.

Activations are node-major in the temporal layers and step-major in the spatial ones, so they are transposed
once between the two stacks and once before the head.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

EMBEDDING = 24
ADAPTIVE_EMBEDDING = 80
WIDTH = 3 * EMBEDDING + ADAPTIVE_EMBEDDING
HIDDEN = 256
HEADS = 4
HEAD_WIDTH = WIDTH // HEADS
LAYERS = 3
DROPOUT = 0.1


class DenseLayer(nn.Module):
    """A post-norm transformer layer on [sequences, length, D]."""

    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.expand = nn.Linear(WIDTH, HIDDEN)
        self.contract = nn.Linear(HIDDEN, WIDTH)
        self.norm1 = nn.LayerNorm(WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.dropout = nn.Dropout(DROPOUT)

    def attend(self, z: Tensor) -> Tensor:
        qkv = self.qkv(z).unflatten(2, (3, HEADS, HEAD_WIDTH))
        if qkv.is_cuda:
            # The fused float32 kernel needs an aligned head width; the fallback stores all scores.
            qkv = F.pad(qkv, (0, -HEAD_WIDTH % 8))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        attended = F.scaled_dot_product_attention(q, k, v, scale=HEAD_WIDTH**-0.5)
        return attended.transpose(1, 2)[..., :HEAD_WIDTH].flatten(2)

    def forward(self, z: Tensor) -> Tensor:
        z = self.norm1(z + self.dropout(self.output(self.attend(z))))
        # On rows, the in-place ReLU does not act on a view, which would cost a copy in the backward pass.
        hidden = self.expand(z.flatten(0, 1)).relu_()
        return self.norm2(z + self.dropout(self.contract(hidden)).view_as(z))


class DenseSTAEformer(nn.Module):
    """x [B, window, N, in_channels] and calendar [B, window, 2] -> [B, horizon, N, 1]."""

    def __init__(
        self, nodes: int, in_channels: int = 1, window: int = 12, horizon: int = 12, steps_per_day: int = 288
    ) -> None:
        super().__init__()
        self.steps_per_day = steps_per_day
        self.input = nn.Linear(in_channels + 2, EMBEDDING)
        self.time_of_day = nn.Embedding(steps_per_day, EMBEDDING)
        self.weekday = nn.Embedding(7, EMBEDDING)
        self.adaptive = nn.Parameter(nn.init.xavier_uniform_(torch.empty(window, nodes, ADAPTIVE_EMBEDDING)))
        self.temporal = nn.Sequential(*(DenseLayer() for _ in range(LAYERS)))
        self.spatial = nn.Sequential(*(DenseLayer() for _ in range(LAYERS)))
        self.head = nn.Linear(window * WIDTH, horizon)

    def forward(self, x: Tensor, calendar: Tensor) -> Tensor:
        batch, steps, nodes, _ = x.shape
        shape = (batch, nodes, steps, -1)
        calendar = calendar[:, None]
        slot = (self.steps_per_day * calendar[..., 0] + 1e-3).long() % self.steps_per_day
        parts = [
            self.input(torch.cat([x.transpose(1, 2), calendar.expand(shape)], dim=3)),
            self.time_of_day(slot),
            self.weekday(calendar[..., 1].long()),
            self.adaptive.transpose(0, 1),
        ]
        z = torch.cat([part.expand(shape) for part in parts], dim=3)
        z = self.temporal(z.flatten(0, 1)).view(shape)
        z = self.spatial(z.transpose(1, 2).flatten(0, 1).contiguous()).view(batch, steps, nodes, WIDTH)
        return self.head(z.transpose(1, 2).flatten(2)).transpose(1, 2).unsqueeze(3)
