"""What ASTGCN and MSTGCN share. Features are `[B, N, T, C]`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.models.periodic import Offsets
from pyg_st_ext.nn import block
from pyg_st_ext.nn.attention.astgcn_attention import initialize_as_astgcn
from pyg_st_ext.nn.conv.base import SpMMConv
from pyg_st_ext.nn.layers import Linear, TimeConv
from pyg_st_ext.ops import Pattern


class Block(nn.Module):
    """`norm(ReLU(time_conv(ReLU(graph_conv(X))) + X R))`."""

    def __init__(self, conv: SpMMConv, channels: int, stride: int) -> None:
        super().__init__()
        self.graph_conv: Any = conv
        self.time_conv = TimeConv(conv.out_channels, channels, 3, stride, padding=1, axis=2)
        self.residual = Linear(conv.in_channels, channels)
        self.norm = nn.LayerNorm(channels)
        initialize_as_astgcn(*self.time_conv.parameters(), *self.residual.parameters(), *self.norm.parameters())

    def compute_attention(self, x: Tensor, support: Pattern) -> dict[str, Any]:
        """Return further arguments of the graph convolution."""
        return {}

    def forward(self, x: Tensor, graphs: list[Graph], support: Pattern) -> Tensor:
        attention = self.compute_attention(x, support)
        if graphs[1:]:
            steps = zip(x.split(1, dim=2), graphs, strict=True)
            h = torch.cat([self.convolve_graph(step, graph=graph, **attention) for step, graph in steps], dim=2)
        else:
            h = self.convolve_graph(x, graph=graphs[0], **attention)
        return self.convolve_time(x, h)

    @block(2)
    def convolve_graph(self, x: Tensor, *, graph: Graph, **attention: Any) -> Tensor:
        return self.graph_conv(x.transpose(1, 2), graph, **attention).transpose(1, 2)

    @block(1, expansion=0.5)
    def convolve_time(self, x: Tensor, h: Tensor) -> Tensor:
        stride = self.time_conv.stride[0]
        residual = self.residual(x if stride == 1 else x[:, :, ::stride])
        return self.norm((self.time_conv(h.relu()) + residual).relu_())


# From a block's input width, its steps and its stride.
type BlockFactory = Callable[[int, int, int], Block]


class Branch(nn.Module):
    """Blocks with the input `widths`, of which the first is strided, and a linear head over their output."""

    def __init__(self, build_block: BlockFactory, widths: list[int], steps: int, stride: int, outputs: int) -> None:
        super().__init__()
        blocks = [build_block(widths[0], steps, stride)]
        blocks += [build_block(width, steps // stride, 1) for width in widths[1:]]
        self.blocks, self.stride = nn.ModuleList(blocks), stride
        self.head = Linear(steps // stride * blocks[-1].residual.out_features, outputs)
        initialize_as_astgcn(*self.head.parameters())

    def forward(self, x: Tensor, graphs: list[Graph], get_support: Callable[[list[Graph]], Pattern]) -> Tensor:
        """`graphs` holds one for all steps of `[B, T, N, F]`, or one for each. `get_support` returns their pairs."""
        x = x.transpose(1, 2).contiguous()
        for index, layer in enumerate(self.blocks):
            strided = graphs[:: self.stride] if index else graphs
            x = layer(x, strided, get_support(strided))
        return self.head(x.flatten(2))


class BranchModel(ForecastModel):
    """A branch for the weekly, the daily and the recent steps, fused by weights per node."""

    independent_samples = True
    compiles_whole = True
    learning_rate = 1e-2

    def build(self, build_block: BlockFactory, width: int, depth: int, periodic: Offsets, stride: int | None) -> None:
        window, horizon, outputs = self.window, self.horizon, self.horizon * self.out_channels
        if stride is None:
            stride = 2 if window == 2 * horizon else 1
        check_counts(hidden_channels=width, num_blocks=depth, stride=stride)
        if window % stride:
            raise ValueError(f"Expected a stride that divides the window of {window}, got {stride}.")
        self.input_offsets = [offset for segment in periodic for offset in segment] + self.input_offsets
        self.segment_lengths = [*map(len, periodic), window]
        widths = [self.in_channels] + [width] * (depth - 1)
        sizes = [*((len(segment), len(segment) // horizon) for segment in periodic), (window, stride)]
        self.branches = nn.ModuleList(Branch(build_block, widths, *size, outputs) for size in sizes)
        self.fusion: Tensor | None = None
        if periodic:
            self.inductive, self.node_axes = False, {"fusion": 1}
            shape = len(sizes), self.own_graph().num_nodes, outputs
            self.fusion = nn.Parameter(torch.full(shape, 1 / len(sizes)))

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        support, segments = self.pair_pattern(graph), x.split(self.segment_lengths, dim=1)
        forecasts = [
            branch(segment, [graph], lambda _: support) for branch, segment in zip(self.branches, segments, strict=True)
        ]
        return self.by_step(forecasts[0] if self.fusion is None else (torch.stack(forecasts, 1) * self.fusion).sum(1))
