"""The training series, for models with data-dependent initialization."""

from dataclasses import dataclass

import numpy as np
import torch

from pyg_st_ext.nn.calendar import compute_day_slots


@dataclass(frozen=True)
class History:
    """A training series and its normalization statistics.

    Args:
        values: `[T, N, F]`, with NaN for missing values. The array is not copied.
        day_fraction: `[T]`, the time of day of each step, if it is known.
        mean: The mean per channel. The model's inputs are `(values − mean) / deviation`.
        deviation: The standard deviation per channel.
    """

    values: np.ndarray
    day_fraction: np.ndarray | None = None
    mean: np.ndarray | float = 0.0
    deviation: np.ndarray | float = 1.0

    def scaled(self, readings: np.ndarray) -> np.ndarray:
        """Return `(readings − mean) / deviation` in float64."""
        return (np.asarray(readings, dtype=np.float64) - self.mean) / self.deviation

    def daily_profile(self, slots: int) -> np.ndarray:
        """Return the normalized mean `[slots, N, F]` of each node in each of `slots` intervals of the day.

        An interval without valid values falls back to the node's mean, and then to the channel's mean.
        """
        if slots > 1 and self.day_fraction is None:
            raise ValueError("A mean per time of day needs timestamps: give the data times, or omit steps_per_day.")
        fractions = np.zeros(len(self.values)) if self.day_fraction is None else self.day_fraction
        sums, counts = np.zeros((2, slots, *self.values.shape[1:]))
        slot_by_step = compute_day_slots(torch.from_numpy(fractions), slots).tolist()
        for slot, step_values in zip(slot_by_step, self.values, strict=True):
            is_valid = ~np.isnan(step_values)
            sums[slot] += np.where(is_valid, step_values, 0)
            counts[slot] += is_valid
        mean = np.zeros(sums.shape[2])
        for axes in ((0, 1), (0,), ()):
            count = counts.sum(axes)
            mean = np.where(count > 0, sums.sum(axes) / np.maximum(count, 1), mean)
        return self.scaled(mean)
