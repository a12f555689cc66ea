"""Times as people write them."""

import zoneinfo
from contextlib import suppress
from datetime import UTC, timezone, tzinfo

import numpy as np
import pandas as pd

from pyg_st_ext.data.reading.columns import simplified
from pyg_st_ext.data.reading.numbers import as_numbers, kind_of
from pyg_st_ext.data.reading.options import Options, option

WITH_OFFSET = r"^(.*\d:\d\d.*?)\s*(?:(Z|UTC|GMT)|(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?)$"
DAY_AND_MONTH = r"^(\d{1,2})([-/.])(\d{1,2})\2(\d{4}|\d\d)(?!\d),?(.*)$"
COMPACT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
SPREADSHEET_DAYS = (20_000, 80_000)


def as_times(cells: pd.Index, name: str, options: Options) -> pd.Index:
    """Distinct cells as timestamps, or as whole numbers where they count steps."""
    if isinstance(cells, pd.PeriodIndex):
        return cells.to_timestamp()
    if isinstance(cells, pd.DatetimeIndex):
        return cells
    if pd.api.types.is_numeric_dtype(cells):
        return _from_numbers(cells.to_numpy(), name)
    texts = pd.Series(cells.astype(str).str.strip())
    if kind_of(texts[0]) == "number":
        with suppress(ValueError):
            whole = texts.str.fullmatch(r"\d{1,19}").all()
            return _from_numbers(texts.to_numpy(np.int64) if whole else as_numbers(texts.to_frame(name))[:, 0], name)
    with suppress(ValueError):
        return _checked(pd.DatetimeIndex(pd.to_datetime(texts, format="ISO8601")), texts, name)
    parts = texts.str.extract(WITH_OFFSET)
    clock = _checked(_clock_times(parts[0].fillna(texts), options), texts, name)
    if parts[0].isna().all():
        return clock
    if parts[0].isna().any():
        raise ValueError(
            f"Expected all times with an offset from UTC or none, got {texts[parts[0].isna()].iloc[0]!r} without."
        )
    minutes = parts[[3, 4]].astype(float).fillna(0) @ [60, 1] * np.where(parts[2] == "-", -1, 1)
    instants = (clock - pd.to_timedelta(minutes.to_numpy(), "min")).tz_localize(UTC)
    return instants if options.timezone else instants.tz_convert(_zone_of(instants, clock))


def on_local_clock(times: pd.DatetimeIndex, zone: str, is_first: np.ndarray) -> pd.DatetimeIndex:
    """Of a time that the end of summer time repeats, the one that `is_first` is the earlier."""
    if zone not in zoneinfo.available_timezones():
        raise ValueError(f"Expected a time zone such as 'Europe/Berlin' or 'UTC', got {zone!r}.")
    if times.tz is not None:
        return times.tz_convert(zone)
    local = times.tz_localize(zone, ambiguous=is_first, nonexistent="NaT")
    if local.hasnans:
        raise ValueError(f"The clocks of {zone} skip {times[local.isna()][0]}. Are the times in another zone?")
    return local


def _checked(times: pd.DatetimeIndex, texts: pd.Series, name: str) -> pd.DatetimeIndex:
    if times.hasnans:
        raise ValueError(f"Expected a date in column {name!r}, got {texts[times.isna()].iloc[0]!r}.")
    return times


def _clock_times(texts: pd.Series, options: Options) -> pd.DatetimeIndex:
    parts = texts.str.extract(DAY_AND_MONTH).dropna()
    if len(parts):
        day, month = (parts[0], parts[2]) if _day_is_first(parts, texts, options) else (parts[2], parts[0])
        year = parts[3].where(parts[3].str.len() == 4, np.where(parts[3] < "69", "20", "19") + parts[3])
        # pandas would swap a month above 12 with the day.
        rewritten = (year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2) + parts[4]).where(
            month.astype(int) <= 12, ""
        )
        texts = rewritten.reindex(texts.index).fillna(texts)
    # It would also complete a time of day with today's date.
    dated = texts.where(texts.str.contains(r"\d{4}|\d[- ][A-Za-z]{3}\w*[- ]\d\d"), "")
    with suppress(ValueError):
        return pd.DatetimeIndex(pd.to_datetime(dated, format="ISO8601"))
    return pd.DatetimeIndex(pd.to_datetime(dated, format="mixed", errors="coerce"))


def _day_is_first(parts: pd.DataFrame, texts: pd.Series, options: Options) -> bool:
    first, second = parts[0].astype(int), parts[2].astype(int)
    if options.day_first is not None:
        return options.day_first
    if (first > 12).any() or (second > 12).any():
        return options.found.setdefault("day_first", bool((first > 12).sum() >= (second > 12).sum()))
    # Dots mean day first, unless that would give a few days of each year.
    may_be_months = second.nunique() == 1 < parts[3].nunique()
    if ((parts[1] == ".").all() and not may_be_months) or first.equals(second):
        return True
    raise ValueError(
        f"{texts[(first != second).idxmax()]!r} may have the day or the month first. "
        f"Say which with {option('day_first', 'True')} or {option('day_first', 'False')}."
    )


def _from_numbers(numbers: np.ndarray, name: str) -> pd.Index:
    whole, (least, most) = (numbers % 1 == 0).all(), (numbers.min(), numbers.max())
    digits = len(str(int(most))) if np.isfinite(most) else 0
    if whole and digits in COMPACT_FORMATS and str(least)[:2] in ("19", "20"):
        with suppress(ValueError):
            return pd.to_datetime(numbers.astype(np.int64).astype(str), format=COMPACT_FORMATS[digits])
    if whole and 1900_00 < least <= most < 2100_00 and (periods := _months_or_weeks(numbers, name)) is not None:
        return periods
    if least >= 1e8 and digits:
        unit = ("s", "ms", "us", "ns")[min(3, (digits - 9) // 3)]
        return pd.to_datetime(numbers.astype(np.int64) if whole else numbers, unit=unit).round("us")
    if SPREADSHEET_DAYS[0] < least <= most < SPREADSHEET_DAYS[1] and (not whole or "date" in simplified(name)):
        return pd.to_datetime(numbers, unit="D", origin="1899-12-30").round("s")
    if not whole:
        raise ValueError(
            f"Expected dates or whole step numbers in column {name!r}, got {numbers[numbers % 1 != 0][0]}."
        )
    return pd.Index(numbers.astype(np.int64))


def _months_or_weeks(numbers: np.ndarray, name: str) -> pd.Index | None:
    """From 202401 and the like. Within one year, only the column's name tells them from step numbers."""
    years, parts = np.divmod(numbers.astype(np.int64), 100)
    is_named = any(word in simplified(name) for word in ("month", "week", "date"))
    if not (1 <= parts.min() <= parts.max() <= 53 and (is_named or years.min() < years.max())):
        return None
    form = "%G %V %u" if parts.max() > 12 or "week" in simplified(name) else "%Y %m %d"
    return pd.to_datetime([f"{year} {part} 1" for year, part in zip(years, parts, strict=True)], format=form)


def _zone_of(instants: pd.DatetimeIndex, clock: pd.DatetimeIndex) -> tzinfo:
    """A zone that shows these times, so that absent and future steps get their time of day too."""
    offsets = clock - instants.tz_localize(None)
    if offsets.nunique() == 1:
        return timezone(offsets[0])
    probes = [(instants[offsets == offset][0].to_pydatetime(), offset) for offset in offsets.unique()]
    for name in sorted(zoneinfo.available_timezones(), key=lambda name: (not name.startswith(("Europe", "US")), name)):
        zone = zoneinfo.ZoneInfo(name)
        fits = all(instant.astimezone(zone).utcoffset() == offset for instant, offset in probes)
        if fits and instants.tz_convert(zone).tz_localize(None).equals(clock):
            return zone
    raise ValueError(f"The times' offsets from UTC fit no one time zone. Name the local one with {option('timezone')}.")
