"""STGCN. Features are `[B, T, N, C]`."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import glu, pad

from pyg_st_ext._validation import check_choice, check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.normalization import LambdaMax
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.nn import ChebConv, block
from pyg_st_ext.nn.layers import Dropout, LayerNorm, Linear, pad_window
from pyg_st_ext.ops.linear import temporal_conv

NORM_EPS = 1e-6


class TemporalLayer(nn.Module):
    """`(P + res) ⊙ σ(Q)` if gated, or else `ReLU(P + res)`, where `[P, Q]` is a convolution without padding.

    `res` is the latest step read: unchanged, padded with zeros, or narrowed by a learned map.
    """

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, gated: bool) -> None:
        super().__init__()
        self.out_channels, self.gated = out_channels, gated
        width = out_channels * (2 if gated else 1)
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(width, in_channels, kernel_size)))
        self.bias = nn.Parameter(torch.zeros(width))
        narrowing = nn.Parameter(nn.init.xavier_uniform_(torch.empty(out_channels, in_channels)))
        self.residual = narrowing if in_channels > out_channels else None

    @block(2)
    def forward(self, x: Tensor) -> Tensor:
        width, in_channels, kernel_size = self.weight.shape
        identity = torch.eye(self.out_channels, in_channels, dtype=self.weight.dtype, device=x.device)
        residual = identity if self.residual is None else self.residual
        # The residual is one more term of the last tap.
        weight = self.weight + pad(residual[..., None], (kernel_size - 1, 0, 0, 0, 0, width - self.out_channels))
        out = temporal_conv(x, weight, self.bias, 1, 1, 0)
        return glu(out) if self.gated else out.relu()


class Block(nn.Module):
    def __init__(
        self, first: TemporalLayer, conv: ChebConv, second: TemporalLayer, norm: LayerNorm, dropout: float
    ) -> None:
        super().__init__()
        self.first = first
        self.conv = conv
        self.second = second
        self.norm = norm
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, graph: Graph) -> Tensor:
        return self.normalize(self.second(self.convolve_graph(self.first(x), graph=graph)))

    @block(1)
    def convolve_graph(self, x: Tensor, *, graph: Graph) -> Tensor:
        return (x + self.conv(x, graph)).relu_()

    @block()
    def normalize(self, x: Tensor) -> Tensor:
        return self.dropout(self.norm(x))


class STGCN(ForecastModel):
    """Yu et al., "Spatio-Temporal Graph Convolutional Networks: A Deep Learning Framework for Traffic Forecasting"
    (IJCAI 2018), in the form of the authors' code. The sparse form is exact.

        gate(X) = (P + X) ⊙ σ(Q), for [P, Q] = time_conv(X)    S = ReLU(Σ_k T_k(L) gate(X) Θ_k + gate(X))
        block(X) = norm(ReLU(time_conv(S) + S))

    Args:
        hidden_channels: Width of each block's graph convolution.
        block_channels: Each block's output width. By default 2 and then 4 times `hidden_channels`, for as many of
            those two blocks as fit in the window.
        kernel_size: Of the temporal layers; by default 3, or 2 for a window under 5. A window of under 3 steps is
            padded with its oldest one.
        K: Chebyshev terms.
        lambda_max: See :class:`ChebConv`.
        second_gate: Gate each block's second temporal layer too, as the paper does.
        rollout: Forecast one step and feed it back, as the paper does, with covariates held at their last value.
            By default the head gives all steps at once.
        norm: `"nodes"` normalizes over nodes and channels, with parameters per node. `"channels"` has none, so the
            model runs on any graph.
        dropout: After each block.
    """

    independent_samples = True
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
        hidden_channels: int = 32,
        block_channels: Sequence[int] | None = None,
        kernel_size: int | None = None,
        K: int = 3,
        lambda_max: LambdaMax = "exact",
        second_gate: bool = False,
        rollout: bool = False,
        norm: Literal["nodes", "channels"] = "nodes",
        dropout: float = 0.0,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_choice("norm", norm, ("nodes", "channels"))
        check_counts(hidden_channels=hidden_channels)
        if rollout:
            self.require_target_history()
        self.inductive, self.rollout, self.padding = norm == "channels", rollout, max(0, 3 - window)
        self.compiles_whole = not rollout
        steps = window + self.padding
        kernel, widths = _fit_depth(steps, kernel_size, block_channels, hidden_channels)
        nodes = () if self.inductive else (self.own_graph().num_nodes,)
        self.blocks: Any = nn.ModuleList(
            Block(
                TemporalLayer(in_width, hidden_channels, kernel, gated=True),
                ChebConv(hidden_channels, hidden_channels, K, lambda_max=lambda_max),
                TemporalLayer(hidden_channels, width, kernel, second_gate),
                LayerNorm((*nodes, width), len(nodes) + 1, NORM_EPS),
                dropout,
            )
            for in_width, width in zip([in_channels, *widths], widths, strict=False)
        )
        width, outputs = widths[-1], out_channels * (1 if rollout else horizon)
        self.head = nn.Sequential(
            TemporalLayer(width, width, steps - 2 * (kernel - 1) * len(widths), gated=True),
            LayerNorm((*nodes, width), len(nodes) + 1, NORM_EPS),
            Linear(width, width),
            nn.Sigmoid(),
            Linear(width, outputs, bias=False),
        )
        self.output_bias = nn.Parameter(torch.zeros(*nodes, outputs))
        self.node_axes = {} if self.inductive else {"output_bias": 0}

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        x = pad_window(x, self.padding)
        if not self.rollout:
            return self.by_step(self._predict(x, graph)[:, 0])
        forecasts = []
        for _ in range(self.horizon):
            forecasts.append(self._predict(x, graph))
            x = torch.cat([x[:, 1:], torch.cat([forecasts[-1], x[:, -1:, :, self.out_channels :]], dim=3)], dim=1)
        return torch.cat(forecasts, dim=1)

    def _predict(self, x: Tensor, graph: Graph) -> Tensor:
        for layer in self.blocks:
            x = layer(x, graph)
        return self.head(x) + self.output_bias


def _fit_depth(steps: int, kernel: int | None, widths: Sequence[int] | None, hidden: int) -> tuple[int, list[int]]:
    if kernel is None:
        kernel = 3 if steps >= 5 else 2
    check_counts(2, kernel_size=kernel)
    deepest = (steps - 1) // (2 * (kernel - 1))
    if widths is None:
        widths = [2 * hidden, 4 * hidden][: max(1, deepest)]
    if not isinstance(widths, Sequence) or not widths:
        raise ValueError(f"Expected block_channels to list a width for each block, got {widths!r}.")
    for width in widths:
        check_counts(block_channels=width)
    if len(widths) > deepest:
        raise ValueError(
            f"{len(widths)} blocks with kernel_size={kernel} need a window of {2 * (kernel - 1) * len(widths) + 1} "
            f"steps or more, got {steps}. Use fewer block_channels, a smaller kernel_size or a longer window."
        )
    return kernel, list(widths)
