"""Node and time embeddings, as further input channels for any model."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from pyg_st_ext.data import GraphSeries
from pyg_st_ext.data.sequences import Source
from pyg_st_ext.models import ForecastModel
from pyg_st_ext.nn.calendar import check_calendar
from pyg_st_ext.ops.linear import linear

SATURDAY = 5
# With a value and its flag, few enough for the narrow products.
CHANNELS = 12
RANK = 32
# To prevent overfitting, the Fourier order grows with the number of training days.
MAX_HARMONICS = 24
HARMONICS_PER_DAY = 2
MIN_DAYS_FOR_WEEKDAYS = 14
# For the same reason, a short series gets a scaled-down context, and a very short one none.
STEPS_AT_FULL_SCALE = 1000
MIN_STEPS = 50


def plan_context(
    cls: type[ForecastModel], sequences: Sequence[Source], free_channels: int, incomplete_channels: list[int]
) -> dict[str, Any] | None:
    """Return the arguments of the :class:`Context` with the inputs that a model lacks, if it lacks any."""
    if free_channels <= 0:
        return None
    step_count = sum(map(len, sequences))
    steps_per_day = None if cls.uses_calendar else sequences[0].steps_per_day
    day_count = step_count / (steps_per_day or 1)
    embeds = not cls.embeds_nodes and all(isinstance(each, GraphSeries) or each.has_fixed_nodes for each in sequences)
    flagged = incomplete_channels[:free_channels]
    is_useful = (embeds or steps_per_day) and step_count >= MIN_STEPS
    channels = min(CHANNELS, free_channels - len(flagged)) if is_useful else 0
    harmonics = steps_per_day and min(MAX_HARMONICS, steps_per_day // 2, round(HARMONICS_PER_DAY * day_count))
    config = {
        "channels": channels,
        "num_nodes": sequences[0].num_nodes if embeds and channels else 0,
        "rank": RANK,
        "harmonics": harmonics if channels else None,
        "weekdays": day_count >= MIN_DAYS_FOR_WEEKDAYS,
        "flagged": flagged,
        "scale": min(1, step_count / STEPS_AT_FULL_SCALE),
    }
    return config if channels or flagged else None


class Context(nn.Module):
    """Appends a flag for each missing value, and learned channels that identify the node and the time:

        c(n, t) = [1, E_n] Σ_f φ_f(t) M_f

    `E` embeds the nodes. `φ` is 1 and the harmonics of the day, the same again on weekends only, and the weekday. So
    each node learns its own daily profile. All of `M` that belongs to certain days starts at 0, so that a day which
    training never saw adds no noise.

    Args:
        channels: The width of `c`; it may be 0.
        num_nodes: Without any, there is no `E`.
        rank: The width of `E`.
        harmonics: Without a number, `φ` is 1 alone and no calendar is read.
        weekdays: Whether `φ` distinguishes the seven days, and not only the weekend.
        flagged: The input channels that get a flag.
        scale: A factor of `c`. A smaller one makes it learn more slowly.

    Shapes:
        `[B, T, N, F]` to `[B, T, N, F + len(flagged) + channels]`.
    """

    def __init__(
        self,
        channels: int,
        num_nodes: int,
        rank: int,
        harmonics: int | None,
        weekdays: bool,
        flagged: Sequence[int],
        scale: float = 1,
    ) -> None:
        super().__init__()
        self.config: dict[str, Any] = {
            "channels": channels,
            "num_nodes": num_nodes,
            "rank": rank,
            "harmonics": harmonics,
        }
        self.config |= {"weekdays": weekdays, "flagged": list(flagged), "scale": scale}
        self.harmonics = harmonics
        self.weekdays = weekdays
        self.flagged = list(flagged)
        self.scale = scale
        rank = rank if num_nodes else 0
        self.embedding = nn.Parameter(0.1 * torch.randn(num_nodes, rank)) if num_nodes else None
        wave_count = 2 * (harmonics or 0)
        mixing = torch.zeros(1 + rank, 1 if harmonics is None else 2 * (1 + wave_count) + 7 * weekdays, channels)
        mixing[1:, 0].normal_(std=max(1, rank) ** -0.5)
        mixing[0, 1 : 1 + wave_count].normal_(std=0.4 * max(1, wave_count) ** -0.5)
        self.mixing = nn.Parameter(mixing) if channels else None

    def forward(self, x: Tensor, calendar: Tensor | None = None, nodes: Tensor | None = None) -> Tensor:
        """`nodes` holds each node's row of `E`, or −1 for an unseen node, whose row is 0. By default, all in order."""
        # Slices, because indexing by a list copies it from the host.
        features = [x, *(x[..., channel, None].isnan() for channel in self.flagged)]
        if self.mixing is not None:
            by_time = self.scale * self._encode_times(calendar, x.device).to(self.mixing) @ self.mixing
            learned = linear(self._embed_nodes(nodes, x.device).to(self.mixing), by_time.flatten(1).T, None)
            times = (1, 1) if self.harmonics is None else x.shape[:2]
            features.append(learned.view(len(learned), *times, -1).movedim(0, 2).expand(*x.shape[:3], -1))
        dtype = x.dtype if self.mixing is None else self.mixing.dtype
        return torch.cat([feature.to(dtype) for feature in features], dim=3)

    def _embed_nodes(self, nodes: Tensor | None, device: torch.device) -> Tensor:
        if self.embedding is None:
            return torch.ones(1, 1, device=device)
        rows: Tensor = self.embedding
        if nodes is not None:
            nodes = nodes.to(device)
            rows = rows.index_select(0, nodes.clamp(min=0)) * (nodes >= 0)[:, None]
        return pad(rows, (1, 0), value=1)

    def _encode_times(self, calendar: Tensor | None, device: torch.device) -> Tensor:
        if self.harmonics is None:
            return torch.ones(1, 1, device=device)
        if calendar is None:
            raise ValueError(
                "The model was trained on data with times, and reads them, but this data has none. "
                "Give it times, or train with `context=False`."
            )
        check_calendar(calendar.float())
        fraction, weekday = calendar.float().flatten(0, 1).split(1, dim=1)
        angle = 2 * math.pi * fraction * torch.arange(1, self.harmonics + 1, device=calendar.device)
        day = torch.cat([torch.ones_like(fraction), angle.sin(), angle.cos()], dim=1)
        days = weekday == torch.arange(7 * self.weekdays, device=calendar.device)
        return torch.cat([day, day * (weekday >= SATURDAY), days], dim=1)
