"""The evenly spaced steps that a file's times lie on."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from pyg_st_ext.data.reading.options import option

# So that a mistyped year is named, instead of being reached through millions of absent steps.
MAX_STEPS_PER_TIME, SPARE_STEPS = 20, 1000
# A rarer gap is a fault in the times, not their step.
LEAST_SHARE_OF_GAPS = 0.1


def on_grid(times: pd.Index, step: Any) -> tuple[np.ndarray, pd.Index]:
    """Each time's place among the steps from the first to the last, and those steps."""
    distinct = times.unique().sort_values()
    if not isinstance(distinct, pd.DatetimeIndex):
        size = int(_usual_gap(distinct)) if len(distinct) > 1 else 1
        _check_length(distinct, (distinct[-1] - distinct[0]) // size, size)
        steps = pd.RangeIndex(distinct[0], distinct[-1] + 1, size)
    elif len(distinct) == 1 and step is None:
        steps = distinct
    else:
        size = _step_of(distinct) if step is None else as_step(step)
        _check_length(distinct, (distinct[-1] - distinct[0]) // (distinct[0] + 2 * size - (distinct[0] + size)), size)
        steps = pd.date_range(distinct[0], distinct[-1], freq=size)
    places = steps.get_indexer(times)
    if (places < 0).any():
        raise ValueError(
            f"Expected times in steps of {getattr(size, 'freqstr', size)} from {distinct[0]}, got "
            f"{times[places < 0].min()}. Correct it, resample the data, or give a finer {option('step')}."
        )
    return places, steps


def as_step(step: Any) -> pd.DateOffset:
    try:
        offset = to_offset(step)
    except ValueError:
        offset = None
    if offset is None or offset.n <= 0:
        raise ValueError(f"Expected a step such as '5min', '1h', '1D' or 'MS', got {step!r}.")
    return offset


def _step_of(times: pd.DatetimeIndex) -> pd.DateOffset:
    clock = times.tz_localize(None)
    if clock.is_unique and (clock - clock.normalize()).nunique() == 1:
        # Days and months are counted on the local clock, where a day may have 23 hours.
        for name, fits in (("MS", clock.is_month_start), ("ME", clock.is_month_end)):
            if fits.all():
                return to_offset(f"{_usual_gap(12 * clock.year + clock.month)}{name}")
        days = clock.to_numpy("datetime64[D]")
        is_business = np.is_busday(days).all() and np.busday_count(days.min(), days.max()) + 1 == len(days) > 5
        return to_offset("B" if is_business else f"{_usual_gap(clock).days}D")
    return to_offset(_usual_gap(times))


def _usual_gap(times: pd.Index) -> Any:
    shares = (times[1:] - times[:-1]).value_counts(normalize=True)
    return shares.index[shares >= min(LEAST_SHARE_OF_GAPS, shares.max())].min()


def _check_length(times: pd.Index, length: int, size: Any) -> None:
    if length > MAX_STEPS_PER_TIME * len(times) + SPARE_STEPS:
        gap = (times[1:] - times[:-1]).argmax()
        raise ValueError(
            f"The {len(times):,} times would spread over {length + 1:,} steps of {getattr(size, 'freqstr', size)}, "
            f"more than {MAX_STEPS_PER_TIME} times as many. Is a time mistyped? The longest gap is from {times[gap]} "
            f"to {times[gap + 1]}."
        )
