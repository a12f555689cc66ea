"""Dense pre-norm PDFormer (Jiang et al., AAAI 2023) with the paper's sizes: the baseline for speed and memory.

Activations stay [batch, step, node, channel]. Temporal attention treats every node's heads as further heads,
so it needs no transposed copy either. Projections are ordered (head, q/k/v, channel) to allow that.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WIDTH = 64
HEAD_WIDTH = 8
TEMPORAL_WIDTH = 2 * HEAD_WIDTH
GEOGRAPHIC_WIDTH = 4 * HEAD_WIDTH
SEMANTIC_WIDTH = 2 * HEAD_WIDTH
SKIP_WIDTH = 256
LAYERS = 6
DROP_PATH = 0.3
MINUTES = 1440


def split_heads(qkv: Tensor) -> tuple[Tensor, ...]:
    """[sequences, length, heads * 3 * d_h] -> views q, k, v [sequences, heads, length, d_h]."""
    return tuple(part.transpose(1, 2) for part in qkv.unflatten(2, (-1, 3, HEAD_WIDTH)).unbind(3))


def additive_mask(allowed: Tensor) -> Tensor:
    # Attention would convert a boolean mask again in every call.
    return torch.where(allowed.T, 0.0, -torch.inf).contiguous()


class DenseLayer(nn.Module):
    """[B, T, N, D] -> the same shape."""

    def __init__(self, drop_path: float) -> None:
        super().__init__()
        self.drop_path = drop_path
        self.norm1 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.temporal_qkv = nn.Linear(WIDTH, 3 * TEMPORAL_WIDTH)
        self.geographic_qkv = nn.Linear(WIDTH, 3 * GEOGRAPHIC_WIDTH)
        self.semantic_qkv = nn.Linear(WIDTH, 3 * SEMANTIC_WIDTH)
        self.delay_q = nn.Linear(WIDTH, GEOGRAPHIC_WIDTH)
        self.delay_kv = nn.Linear(WIDTH, 2 * GEOGRAPHIC_WIDTH)
        self.output = nn.Linear(WIDTH, WIDTH)
        self.norm2 = nn.LayerNorm(WIDTH, eps=1e-6)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))

    def add_branch(self, z: Tensor, branch: Tensor) -> Tensor:
        if not self.training or self.drop_path == 0:
            return z + branch
        return torch.addcmul(z, branch, F.dropout(z.new_ones(len(z), 1, 1, 1), self.drop_path))

    def forward(self, z: Tensor, recent: Tensor, patterns: Tensor, geographic: Tensor, semantic: Tensor) -> Tensor:
        batch, steps, nodes, _ = z.shape
        keys, values = self.delay_kv(patterns).chunk(2, dim=1)
        delay = torch.softmax(self.delay_q(recent) @ (keys.T * HEAD_WIDTH**-0.5), dim=3) @ values
        delay = delay.view(batch * steps, nodes, -1, HEAD_WIDTH).transpose(1, 2)

        normed = self.norm1(z)
        q, k, v = split_heads(self.geographic_qkv(normed).flatten(0, 1))
        attended = [
            F.scaled_dot_product_attention(*split_heads(self.temporal_qkv(normed).flatten(2))),
            F.scaled_dot_product_attention(q, k + delay, v, geographic),
            F.scaled_dot_product_attention(*split_heads(self.semantic_qkv(normed).flatten(0, 1)), semantic),
        ]
        joined = torch.cat([part.transpose(1, 2).reshape(batch, steps, nodes, -1) for part in attended], dim=3)
        z = self.add_branch(z, self.output(joined))
        return self.add_branch(z, self.mlp(self.norm2(z)))


class DensePDFormer(nn.Module):
    """x [B, window, N, in_channels] and calendar [B, window, 2] -> [B, horizon, N, 1].

    `geographic[s, t]` and `semantic[s, t]` are true where t attends to s. `features` [N, k] are the Laplacian
    eigenvectors and `patterns` [P, S, 1] the k-Shape centroids.
    """

    geographic: Tensor
    semantic: Tensor
    features: Tensor
    patterns: Tensor
    position: Tensor

    def __init__(
        self,
        geographic: Tensor,
        semantic: Tensor,
        features: Tensor,
        patterns: Tensor,
        in_channels: int = 1,
        window: int = 12,
        horizon: int = 12,
    ) -> None:
        super().__init__()
        angle = torch.arange(window)[:, None] / 10000 ** (torch.arange(0, WIDTH, 2) / WIDTH)
        self.register_buffer("position", torch.stack([angle.sin(), angle.cos()], dim=2).flatten(1), persistent=False)
        self.register_buffer("geographic", additive_mask(geographic), persistent=False)
        self.register_buffer("semantic", additive_mask(semantic), persistent=False)
        self.register_buffer("features", features.float(), persistent=False)
        self.register_buffer("patterns", patterns.squeeze(2).float(), persistent=False)

        self.input = nn.Linear(in_channels, WIDTH)
        self.minute = nn.Embedding(MINUTES, WIDTH)
        self.weekday = nn.Embedding(7, WIDTH)
        self.feature_embedding = nn.Linear(features.shape[1], WIDTH)
        self.pattern_embedding = nn.Linear(patterns.shape[1], WIDTH)
        self.layers = nn.ModuleList(DenseLayer(DROP_PATH * index / (LAYERS - 1)) for index in range(LAYERS))
        # One map of the joined layers equals the sum of a map per layer, without the wide temporaries.
        self.skip = nn.Linear(LAYERS * WIDTH, SKIP_WIDTH)
        self.time = nn.Linear(window, horizon)
        self.head = nn.Linear(SKIP_WIDTH, 1)

    def forward(self, x: Tensor, calendar: Tensor) -> Tensor:
        batch, steps, nodes, _ = x.shape
        features = self.features
        if self.training:
            features = features * (2 * torch.randint(2, features.shape[1:], device=x.device) - 1)
        minute = (MINUTES * calendar[..., 0]).round().long() % MINUTES
        when = self.position + self.minute(minute) + self.weekday(calendar[..., 1].long())
        z = (self.input(x) + when[:, :, None]).add_(self.feature_embedding(features))

        length = self.patterns.shape[1]
        recent = self.pattern_embedding(F.pad(x[..., 0], (0, 0, length - 1, 0)).unfold(1, length, 1).contiguous())
        patterns = self.pattern_embedding(self.patterns)
        outputs = []
        for layer in self.layers:
            z = layer(z, recent, patterns, self.geographic, self.semantic)
            outputs.append(z)

        skip = self.skip(torch.cat(outputs, dim=3).flatten(0, 2)).relu_().view(batch, steps, -1)
        future = torch.baddbmm(self.time.bias[:, None], self.time.weight.expand(batch, -1, -1), skip).relu_()
        return self.head(future.view(batch, -1, nodes, SKIP_WIDTH))
