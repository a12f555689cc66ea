"""STAEformer. Features are `[N, B, T, C]`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts, check_heads
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.neighborhoods import build_group_graph
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.models.mode import Mode, ModeName
from pyg_st_ext.nn import GraphAttention, block
from pyg_st_ext.nn.attention.self_attention import (
    attend_over_graph,
    attend_over_nodes,
    attend_over_steps,
    compute_projections,
)
from pyg_st_ext.nn.calendar import CalendarEmbedding
from pyg_st_ext.nn.layers import Dropout, Linear
from pyg_st_ext.ops.tiling import partition_nodes

type Attention = Callable[[list[Tensor]], Tensor]


class Layer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, channels: int, feed_forward_channels: int, dropout: float) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (Linear(channels, channels) for _ in range(4))
        self.widen, self.narrow = Linear(channels, feed_forward_channels), Linear(feed_forward_channels, channels)
        self.first_norm, self.second_norm = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.dropout = Dropout(dropout)

    def forward(self, z: Tensor, attention: Attention) -> Tensor:
        attended = attention(compute_projections(z, self.query, self.key, self.value))
        z = self.first_norm(z + self.dropout(self.output(attended)))
        return self.second_norm(z + self.dropout(self.narrow(self.widen(z).relu())))


class STAEformer(ForecastModel):
    """Liu et al., "Spatio-Temporal Adaptive Embedding Makes Vanilla Transformer SOTA for Traffic Forecasting"
    (CIKM 2023). Without timestamps it has no calendar embeddings.

        Z = [X W, E_time, E_weekday, E_adaptive]    Ŷ = spatial_layers(temporal_layers(Z)) W_o
        layer(Z) = norm(U + feed_forward(U)), for U = norm(Z + attention(Z))

    Args:
        embedding_channels: Width of the embeddings of the input, the time of day and the weekday.
        adaptive_channels: Width of the embedding per step and node.
        feed_forward_channels: Hidden width of each layer's two-layer network.
        num_layers: Temporal layers, and as many spatial ones.
        heads: Of every attention.
        dropout: On each layer's two branches.
        mode: `"exact"` reads no graph, and takes time quadratic in the nodes. In `"sparse"` a node attends to its
            in-neighbors, itself and the summaries of groups (see :class:`GraphAttention`), which is a different
            model. Without a graph, `"auto"` is exact at any size.
        num_groups: In sparse mode, the number of compact groups of nodes; 0 for no summaries.
        steps_per_day: By default, from the data's times.
        num_nodes: By default, from the data or the graph.
    """

    uses_graph = False
    uses_weights = False
    uses_calendar = True
    embeds_nodes = True
    needs_shortcut = True
    independent_samples = True
    compiles_whole = True
    groups: Tensor | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        embedding_channels: int = 24,
        adaptive_channels: int = 80,
        feed_forward_channels: int = 256,
        num_layers: int = 3,
        heads: int = 4,
        dropout: float = 0.1,
        mode: ModeName = "auto",
        num_groups: int = 32,
        steps_per_day: int | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph, num_nodes)
        check_counts(embedding_channels=embedding_channels, adaptive_channels=adaptive_channels)
        check_counts(feed_forward_channels=feed_forward_channels, num_layers=num_layers)
        check_counts(0, num_groups=num_groups)
        if graph is None and mode == "sparse":
            raise ValueError("STAEformer needs a graph in the sparse mode. Supply edge_index, or use mode='exact'.")
        self.mode = Mode("exact" if graph is None and mode == "auto" else mode, self.own_graph().num_nodes)
        self.uses_graph, self.uses_calendar = self.mode.is_sparse, steps_per_day is not None
        graph = self.own_graph()
        width = adaptive_channels + embedding_channels * (3 if self.uses_calendar else 1)
        check_heads(width, heads)

        self.node_axes = {"adaptive_embedding": 1, "groups": 0}
        self.input_layer = Linear(in_channels + (2 if self.uses_calendar else 0), embedding_channels)
        self.calendar = None if steps_per_day is None else CalendarEmbedding(steps_per_day, embedding_channels)
        adaptive = torch.empty(window, graph.num_nodes, adaptive_channels)
        self.adaptive_embedding = nn.Parameter(nn.init.xavier_uniform_(adaptive))
        self.temporal = nn.ModuleList(Layer(width, feed_forward_channels, dropout) for _ in range(num_layers))
        self.spatial = nn.ModuleList(Layer(width, feed_forward_channels, dropout) for _ in range(num_layers))
        self.head = Linear(window * width, horizon * out_channels)
        self.heads = heads
        self.attention = GraphAttention(width, heads) if self.uses_graph else None
        grouped = self.uses_graph and num_groups > 0
        self.register_buffer("groups", torch.empty(graph.num_nodes, dtype=torch.long) if grouped else None)
        if self.groups is not None:
            self.groups.copy_(partition_nodes(graph.pattern, num_groups))

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        z = self._embed(x.permute(2, 0, 1, 3), extras.calendar)
        spatial = partial(attend_over_nodes, heads=self.heads)
        if self.attention is not None:
            groups = None if self.groups is None else self.get_buffer_graph("groups", build_group_graph)
            spatial = partial(attend_over_graph, attention=self.attention, graph=graph, groups=groups)
        z = self._apply_spatial_layers(self._apply_temporal_layers(z), attention=spatial)
        return self.by_step(self.head(z.flatten(2)).transpose(0, 1))

    def _embed(self, x: Tensor, calendar: Tensor | None) -> Tensor:
        adaptive = self.adaptive_embedding.transpose(0, 1)[:, None]
        if self.calendar is None or calendar is None:
            embeddings = [self.input_layer(x), adaptive]
        else:
            values = self.input_layer(torch.cat([x, calendar.to(x.dtype).expand(len(x), -1, -1, -1)], dim=3))
            embeddings = [values, *self.calendar(calendar), adaptive]
        return torch.cat([embedding.expand(*x.shape[:3], -1) for embedding in embeddings], dim=3)

    @block(0, expansion=2)
    def _apply_temporal_layers(self, z: Tensor) -> Tensor:
        for layer in self.temporal:
            z = layer(z, partial(attend_over_steps, heads=self.heads))
        return z

    @block(2, expansion=2)
    def _apply_spatial_layers(self, z: Tensor, *, attention: Attention) -> Tensor:
        z = z.contiguous()
        for layer in self.spatial:
            z = layer(z, attention)
        return z
