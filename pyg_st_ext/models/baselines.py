"""Forecasts that a graph model should beat."""

from typing import Any

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.models.base import Extras, ForecastModel
from pyg_st_ext.models.history import History
from pyg_st_ext.nn import block
from pyg_st_ext.nn.calendar import CalendarEmbedding, compute_day_slots
from pyg_st_ext.nn.layers import Linear


class Baseline(ForecastModel):
    """A model without parameters."""

    uses_graph = False
    uses_weights = False

    @classmethod
    def most_inputs(cls, options: dict[str, Any]) -> int:
        return 0


class LastValue(Baseline):
    """Repeats each node's latest reading in the window, or gives 0 where the window has none."""

    inductive = True

    def __init__(
        self, in_channels: int, out_channels: int, window: int = 12, horizon: int = 12, graph: Graph | None = None
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        self.require_target_history()

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        return x[:, -1:, :, : self.out_channels].repeat(1, self.horizon, 1, 1)


class DailyAverage(Baseline):
    """Each node's training mean for the time of day, or without timestamps its overall mean. See :meth:`learn_from`.

    Args:
        steps_per_day: By default, from the data's times.
        num_nodes: By default, from the data or the graph.
    """

    uses_calendar = True
    uses_history = True
    means: Tensor

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        steps_per_day: int | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph, num_nodes)
        self.uses_calendar, self.node_axes = steps_per_day is not None, {"means": 1}
        slots = 1 if steps_per_day is None else steps_per_day
        check_counts(steps_per_day=slots)
        self.register_buffer("means", torch.zeros(slots, self.own_graph().num_nodes, out_channels))

    def learn_from(self, history: History) -> None:
        self.means.copy_(torch.from_numpy(history.daily_profile(len(self.means))))

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        latest = x.new_zeros(len(x)) if extras.calendar is None else extras.calendar[:, -1, 0]
        ahead = torch.arange(self.horizon, device=x.device) - self.input_offsets[-1]
        return self.means[(compute_day_slots(latest, len(self.means))[:, None] + ahead) % len(self.means)]


class STID(ForecastModel):
    """Shao et al., "Spatial-Temporal Identity: A Simple yet Effective Baseline for Multivariate Time Series
    Forecasting" (CIKM 2022).

    Residual networks over a linear map of a node's window, joined with embeddings of the node and, where there are
    timestamps, of the time of day and the weekday. It reads no graph.

    Args:
        hidden_channels: Width of the linear map and of each embedding.
        num_layers: Residual two-layer networks.
        steps_per_day: By default, from the data's times.
        num_nodes: By default, from the data or the graph.
    """

    uses_graph = False
    uses_weights = False
    uses_calendar = True
    embeds_nodes = True
    compiles_whole = True
    learning_rate = 2e-3

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 32,
        num_layers: int = 3,
        steps_per_day: int | None = None,
        num_nodes: int | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph, num_nodes)
        check_counts(hidden_channels=hidden_channels, num_layers=num_layers)
        self.uses_calendar, self.node_axes = steps_per_day is not None, {"node_embedding": 0}
        width = hidden_channels * (4 if self.uses_calendar else 2)
        self.input_layer = Linear(window * in_channels, hidden_channels)
        embedding = torch.empty(self.own_graph().num_nodes, hidden_channels)
        self.node_embedding = nn.Parameter(nn.init.xavier_uniform_(embedding))
        self.calendar = None if steps_per_day is None else CalendarEmbedding(steps_per_day, hidden_channels)
        self.layers = nn.ModuleList(
            nn.Sequential(Linear(width, width), nn.ReLU(), Linear(width, width)) for _ in range(num_layers)
        )
        self.head = Linear(width, horizon * out_channels)

    def forecast(self, x: Tensor, graph: Graph, extras: Extras) -> Tensor:
        features = [self.input_layer(x.transpose(1, 2).flatten(2)), self.node_embedding]
        if self.calendar is not None and extras.calendar is not None:
            features += self.calendar(extras.calendar[:, -1:])
        return self.by_step(self._apply_layers(*(feature.expand_as(features[0]) for feature in features)))

    @block(0, 1)
    def _apply_layers(self, *features: Tensor) -> Tensor:
        h = torch.cat(features, dim=2)
        for layer in self.layers:
            h = h + layer(h)
        return self.head(h)
