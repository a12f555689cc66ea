"""DGCN. Features are `[B, T, N, C]`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu

from pyg_st_ext._validation import check_counts, check_heads
from pyg_st_ext.graph import Graph, scaled_laplacian
from pyg_st_ext.graph.normalization import LambdaMax, check_laplacian_options
from pyg_st_ext.models.base import Extras
from pyg_st_ext.models.periodic import compute_periodic_offsets
from pyg_st_ext.models.support import SupportModel
from pyg_st_ext.nn import EdgeLSTM, GraphTemporalConv, block
from pyg_st_ext.nn.layers import BatchNorm, Dropout, LayerNorm, Linear, TimeConv, pad_window
from pyg_st_ext.nn.transductive import TransductiveModule
from pyg_st_ext.ops import Pattern, SparseMatrix, edge_dot

ROW_SUM_SHIFT = 1e-4
MIN_ROW_SUM = 1e-3
# Part of the model's definition: it determines the shapes of saved parameters.
MAX_NODE_NORM_NODES = 1024


class FrameAttention(nn.Module):
    """For each frame and pair, the mean over heads of `σ(q_target · k_source)`: `[B, frames, pairs]`.

    Each of the last `horizon` steps is a frame. The earlier steps make `S = T / horizon − 1` frames, of which
    frame `s` concatenates the steps `s, s + S, s + 2S, ...`.
    """

    def __init__(self, channels: int, heads: int, steps: int, horizon: int) -> None:
        super().__init__()
        check_heads(channels, heads)
        self.heads, self.horizon = heads, horizon
        self.new = Linear(channels, 2 * channels, bias=False)
        self.old = Linear(horizon * channels, 2 * channels, bias=False) if steps > horizon else None

    @block(0)
    def forward(self, z: Tensor, *, support: Pattern) -> Tensor:
        old, new = z.split([z.size(1) - self.horizon, self.horizon], dim=1)
        frames = self.new(new)
        if self.old is not None:
            concatenated = old.unflatten(1, (self.horizon, -1)).permute(0, 2, 3, 1, 4).flatten(3)
            frames = torch.cat([self.old(concatenated), frames], dim=1)
        query, key = frames.unflatten(3, (2, self.heads, -1)).permute(3, 0, 1, 4, 2, 5).flatten(1, 3).contiguous()
        return edge_dot(support, key, query).sigmoid().view(*frames.shape[:2], self.heads, -1).mean(dim=2)


class GroupAttention(TransductiveModule):
    """The attention among the steps of each group, `[B, T, T]`: `softmax(batch_norm(Ve σ((G u1) W (u2 G) + be)))`."""

    is_other_group: Tensor

    def __init__(self, channels: int, groups: list[int], num_nodes: int) -> None:
        super().__init__()
        steps = sum(groups)
        self.node_axes = {"u2": 0, "W": 0}
        self.u1, self.u2 = (nn.Parameter(torch.empty(n).uniform_(-(n**-0.5), n**-0.5)) for n in (channels, num_nodes))
        self.W = nn.Parameter(nn.init.xavier_uniform_(torch.empty(num_nodes, channels)))
        self.be = nn.Parameter(torch.zeros(steps, steps))
        self.Ve = nn.Parameter(nn.init.xavier_uniform_(torch.empty(steps, steps)))
        self.norm = BatchNorm(steps)
        group = torch.tensor([index for index, length in enumerate(groups) for _ in range(length)])
        self.register_buffer("is_other_group", group[:, None] != group, persistent=False)

    def forward(self, g: Tensor) -> Tensor:
        scores = self.norm(self.Ve @ (self.compute_scores(g) + self.be).sigmoid())
        return scores.masked_fill(self.is_other_group, -torch.inf).softmax(dim=2)

    @block(0)
    def compute_scores(self, g: Tensor) -> Tensor:
        pooled = (self.u2.expand(*g.shape[:2], 1, -1) @ g).squeeze(2)
        return (g @ self.u1) @ self.W @ pooled.mT


class Block(nn.Module):
    """Estimates each sample's Laplacian, convolves over it and over time, and attends over time."""

    def __init__(
        self,
        in_channels: int,
        spatial: FrameAttention,
        lstm: EdgeLSTM,
        graph_conv: GraphTemporalConv,
        temporal: GroupAttention,
        norm: LayerNorm,
        dropout: float,
    ) -> None:
        super().__init__()
        self.residual = Linear(in_channels, graph_conv.in_channels)
        self.time_conv = TimeConv(in_channels, graph_conv.in_channels, 3, padding=1)
        self.spatial = spatial
        self.lstm = lstm
        self.graph_conv = graph_conv
        self.temporal = temporal
        self.norm = norm
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, laplacian: SparseMatrix) -> Tensor:
        support = laplacian.pattern
        z = self.convolve_time(x)
        weight = self.estimate_laplacian(self.spatial(z, support=support), support=support) * laplacian.weight
        gated = self.convolve_graph(z, weight, support=support)
        return self.mix_steps(gated, x, self.temporal(gated))

    @block(0, 2)
    def convolve_time(self, x: Tensor) -> Tensor:
        return leaky_relu(self.time_conv(x))

    @block(0)
    def estimate_laplacian(self, frames: Tensor, *, support: Pattern) -> Tensor:
        return self.lstm(self.dropout(frames), support)

    @block(0, expansion=3)
    def convolve_graph(self, z: Tensor, weight: Tensor, *, support: Pattern) -> Tensor:
        return self.apply_gate(self.graph_conv(self.dropout(z), SparseMatrix(support, weight)))

    @block(2)
    def apply_gate(self, x: Tensor) -> Tensor:
        value, gate = x.chunk(2, dim=3)
        return self.dropout(leaky_relu(value) * gate.sigmoid())

    @block(0)
    def mix_steps(self, gated: Tensor, x: Tensor, attention: Tensor) -> Tensor:
        return self.norm(leaky_relu(attention @ gated.flatten(2)).view(gated.shape) + self.residual(x))


class DGCN(SupportModel):
    """Guo et al., "Dynamic Graph Convolution Network for Traffic Forecasting Based on Latent Network of Laplace Matrix
    Estimation" (IEEE T-ITS 2022), in the form of the authors' code.

        L_global = rows of (L̃ + L_par) scaled to sum 1    L = L_global ⊙ LSTM(frames of σ(q · k))
        block(X) = norm(LeakyReLU(temporal_attention(gate(conv(L, time_conv(X))))) + X R)

    The learned Laplacian and its LSTM (see :class:`EdgeLSTM`) live on the edges in both directions and the diagonal.
    That is a different model from the dense one, unless `support` holds all pairs and `rank` is `N`.
    A window that is no multiple of the horizon is padded with its oldest step.

    Args:
        hidden_channels: Width of the blocks.
        num_blocks: The number of blocks.
        K: Chebyshev terms.
        heads: Of the spatial attention.
        rank: Rank of the LSTM's mixing across sources.
        support: Further pairs `[2, P]` for the learned Laplacian.
        dropout: On the Laplacian, the attention, and the graph convolution's input and output.
        node_norm: Give the blocks' norm a gain and a bias per step, node and channel, instead of per channel.
            By default it has them up to 1,024 nodes.
        lambda_max: The Laplacian's largest eigenvalue, if it is known.
        daily: How many past days it reads.
        weekly: How many past weeks it reads.
        steps_per_day: By default, from the data's times.
    """

    needs_shortcut = True
    compiles_whole = True
    learning_rate = 1e-2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_blocks: int = 2,
        K: int = 3,
        heads: int = 4,
        rank: int = 4,
        support: Tensor | None = None,
        dropout: float = 0.5,
        node_norm: bool | None = None,
        lambda_max: LambdaMax = "exact",
        daily: int = 0,
        weekly: int = 0,
        steps_per_day: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_counts(hidden_channels=hidden_channels, num_blocks=num_blocks)
        check_laplacian_options(None, lambda_max)
        self.set_support(support, hops=1, symmetric=True)
        periodic = compute_periodic_offsets(horizon, daily, weekly, steps_per_day)
        self.input_offsets = [offset for segment in periodic for offset in segment] + self.input_offsets
        self.segment_lengths, self.padding = [*map(len, periodic), window], -window % horizon
        self.groups = [horizon] * (daily + weekly) + [window + self.padding]
        nodes, steps, width = self.own_graph().num_nodes, sum(self.groups), hidden_channels
        per_node = nodes <= MAX_NODE_NORM_NODES if node_norm is None else node_norm

        self.lambda_max = lambda_max
        self.pair_axes = {"residual_laplacian": 0}
        pairs = self.pair_pattern(self.own_graph()).num_entries
        self.residual_laplacian = nn.Parameter(torch.empty(pairs).uniform_(0, 1e-4))
        self.input_norm, self.dropout = BatchNorm(in_channels, affine=False), Dropout(dropout)
        self.blocks = nn.ModuleList(
            Block(
                in_width,
                FrameAttention(width, heads, steps, horizon),
                EdgeLSTM(nodes, rank),
                GraphTemporalConv(width, 2 * width, K),
                GroupAttention(width, self.groups, nodes),
                LayerNorm((steps, nodes, width) if per_node else (width,), num_axes=3),
                dropout,
            )
            for in_width in [in_channels] + [width] * (num_blocks - 1)
        )
        self.heads = nn.ModuleList(TimeConv(width, out_channels, n // horizon, n // horizon) for n in self.groups)

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        *periodic, recent = map(self.input_norm, x.split(self.segment_lengths, dim=1))
        x = torch.cat([*periodic, pad_window(recent, self.padding)], dim=1)
        laplacian = self._compute_global_laplacian(x, graph)
        for layer in self.blocks:
            x = layer(x, laplacian)
        return self._apply_heads(x)

    @block(0, 2)
    def _apply_heads(self, x: Tensor) -> Tensor:
        groups = x.split(self.groups, dim=1)
        return torch.stack([head(group) for head, group in zip(self.heads, groups, strict=True)]).sum(dim=0)

    def _compute_global_laplacian(self, x: Tensor, graph: Graph) -> SparseMatrix:
        """`L̃ + L_par`, divided by its row sums. As in the authors' code, row `i` reads the edges that leave `i`."""
        conv = next(module for module in self.modules() if isinstance(module, GraphTemporalConv))
        support = self.pair_pattern(graph)
        base = conv.prepare_graph(x, graph).derive(_gather_laplacian, support, self.lambda_max)
        values = self.residual_laplacian + base.to(x.dtype)
        sums = values.new_full((graph.num_nodes,), ROW_SUM_SHIFT).index_add(0, support.target, values)
        sums = torch.where(sums < 0, sums.clamp(max=-MIN_ROW_SUM), sums.clamp(min=MIN_ROW_SUM))
        return SparseMatrix(support, self.dropout(values / sums.index_select(0, support.target)))


def _gather_laplacian(graph: Graph, support: Pattern, lambda_max: LambdaMax) -> Tensor:
    transposed = scaled_laplacian(graph, None, lambda_max)
    entry_index = support.find(transposed.pattern.target, transposed.pattern.source)
    return transposed.weight.new_zeros(support.num_entries).index_copy(0, entry_index, transposed.weight)
