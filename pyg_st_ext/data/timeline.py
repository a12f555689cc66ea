"""What a series' timestamps say: its step, its calendar and the times that follow it."""

from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

type Time = str | date | np.datetime64


def regular_times(times: Any, num_steps: int) -> pd.DatetimeIndex:
    """The timestamps with their frequency set. They must be increasing and evenly spaced."""
    if pd.api.types.is_numeric_dtype(pd.Index(times)):
        raise ValueError("Expected times as dates, got numbers. Convert them with pandas.to_datetime(unit=...).")
    index = pd.DatetimeIndex(times)
    if len(index) != num_steps:
        raise ValueError(f"Expected one time for each of {num_steps} steps, got {len(index)}.")
    if index.hasnans:
        raise ValueError(f"Expected a time at every step, got none at step {index.isna().argmax()}.")
    if num_steps < 2:
        return index
    gaps = index[1:] - index[:-1]
    if (gaps <= pd.Timedelta(0)).any():
        step = (gaps <= pd.Timedelta(0)).argmax()
        raise ValueError(f"Expected increasing times, got {index[step + 1]} after {index[step]}.")
    frequency = index.freq or pd.DatetimeIndex(index, freq="infer").freq
    if frequency is None and (gaps != gaps.min()).any():
        step = (gaps != gaps.min()).argmax()
        raise ValueError(
            f"Expected evenly spaced times, {gaps.min()} apart, got {index[step + 1]} after {index[step]}. "
            "Give absent steps as rows of NaN, or leave the times out."
        )
    return pd.DatetimeIndex(index, freq=frequency or gaps[0])


def steps_per_day(times: pd.DatetimeIndex) -> int | None:
    """How many steps make a day, if a whole number of them do."""
    if times.freq is None:
        return None
    if times.freq == pd.offsets.Day():
        return 1
    if not isinstance(times.freq, pd.offsets.Tick):
        return None
    count, rest = divmod(pd.Timedelta(days=1), pd.Timedelta(times.freq.nanos))
    return None if rest else count


def calendar(times: pd.DatetimeIndex) -> np.ndarray:
    """`[T, 2]`: the fraction of the day on the local clock, and the weekday from Monday 0 to Sunday 6."""
    clock = times.tz_localize(None)
    return np.stack([(clock - clock.normalize()) / pd.Timedelta(days=1), clock.day_of_week], axis=1).astype(np.float32)


def with_step(times: pd.DatetimeIndex, step: pd.DateOffset) -> pd.DatetimeIndex:
    """The times with the frequency of the training data. They may have it under another name, as 24h for a day."""
    try:
        return pd.DatetimeIndex(times, freq=step)
    except ValueError as error:
        raise ValueError(f"Expected steps of {step.freqstr}, as in training; got {times.freqstr}.") from error


def zone_name(times: pd.DatetimeIndex | None) -> str | None:
    """None also for a zone that no name gives back."""
    if times is None or times.tz is None:
        return None
    with suppress(LookupError, ValueError):
        return str(times[:1].tz_convert(str(times.tz)).tz)
    return None


def is_other_clock(times: pd.DatetimeIndex | None, zone: str) -> bool:
    """A zone such as UTC+01:00 has seen one season alone, so an hour's difference from it is summer time."""
    if times is None or times.tz is None or str(times.tz) == zone:
        return False
    difference = abs(times[-1].utcoffset() - times[-1].tz_convert(zone).utcoffset())
    return not (zone.startswith(("UTC+", "UTC-")) and str(times.tz) != "UTC" and difference <= pd.Timedelta(hours=1))


def find_step(times: pd.DatetimeIndex, time: object) -> int:
    """Return the index of the first step at or after `time`, which without a time zone is on the series' clock."""
    if not isinstance(time, str | date | np.datetime64) or pd.isna(timestamp := pd.Timestamp(time)):
        raise TypeError(f"Expected an index or a timestamp, got {time!r}.")
    if timestamp.tz is not None and times.tz is None:
        raise ValueError(f"Expected a timestamp without a time zone, as in the series; got {timestamp}.")
    # Unlike localizing the timestamp, this is defined for the hours that daylight saving time skips or repeats.
    is_reached = (times.tz_localize(None) if timestamp.tz is None else times) >= timestamp
    return int(is_reached.argmax()) if is_reached.any() else len(times)


def times_after(times: pd.DatetimeIndex, count: int) -> pd.DatetimeIndex | None:
    return None if times.freq is None else pd.date_range(times[-1], periods=count + 1, freq=times.freq)[1:]
