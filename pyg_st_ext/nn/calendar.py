"""Learned embeddings of the time of day and the weekday."""

import torch
from torch import Tensor, nn

from pyg_st_ext._validation import check_counts
from pyg_st_ext.ops.modes import check_condition

# Keeps a fraction that float32 rounded down in its own slot.
ROUNDING = 0.01


def compute_day_slots(fraction: Tensor, steps_per_day: int) -> Tensor:
    return (fraction.double() * steps_per_day + ROUNDING).long() % steps_per_day


class CalendarEmbedding(nn.Module):
    """A calendar `[..., 2]` to two embeddings `[..., channels]`.

    They start at 0, so that a weekday or time that training never saw adds no noise.
    """

    def __init__(self, steps_per_day: int, channels: int) -> None:
        super().__init__()
        check_counts(steps_per_day=steps_per_day)
        self.time_of_day = nn.Parameter(torch.zeros(steps_per_day, channels))
        self.weekday = nn.Parameter(torch.zeros(7, channels))

    def forward(self, calendar: Tensor) -> tuple[Tensor, Tensor]:
        slot = compute_day_slots(calendar[..., 0], len(self.time_of_day))
        return self.time_of_day[slot], self.weekday[calendar[..., 1].long()]


def check_calendar(calendar: Tensor) -> None:
    if calendar.dtype in (torch.bfloat16, torch.float16):
        raise ValueError(f"{calendar.dtype} is too coarse for a time of day. Use float32, or a mixed precision.")
    fraction, weekday = calendar.unbind(-1)
    is_valid = (fraction >= 0) & (fraction <= 1) & (weekday >= 0) & (weekday <= 6) & (weekday == weekday.floor())
    expected = "Expected a calendar of a fraction of the day and a weekday 0-6"
    if not check_condition(is_valid, expected):
        raise ValueError(f"{expected}, got {calendar[~is_valid][0].tolist()}.")
