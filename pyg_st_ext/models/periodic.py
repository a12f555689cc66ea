"""Input offsets for models with daily and weekly segments."""

from pyg_st_ext._validation import check_counts

type Offsets = list[list[int]]


def compute_periodic_offsets(horizon: int, daily: int, weekly: int, steps_per_day: int | None) -> Offsets:
    """Return the offsets of the weekly segment, then of the daily one. A segment with 0 periods is omitted.

    Each segment contains the `horizon` target steps, shifted back by each whole number of periods, oldest first.
    """
    check_counts(0, daily=daily, weekly=weekly)
    if not daily and not weekly:
        return []
    if steps_per_day is None:
        raise ValueError("daily and weekly need the length of a day: give the data times, or pass steps_per_day.")
    check_counts(steps_per_day=steps_per_day)
    segments = []
    for name, num_periods, period in (("weekly", weekly, 7 * steps_per_day), ("daily", daily, steps_per_day)):
        if num_periods and horizon > period:
            raise ValueError(f"With {name}, expected a horizon of at most one period, {period} steps; got {horizon}.")
        if num_periods:
            segments.append([step - lag * period for lag in range(num_periods, 0, -1) for step in range(horizon)])
    return segments
