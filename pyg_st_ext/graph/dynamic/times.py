"""Times without rounding: int64 or float64, with dates as int64 nanoseconds."""

import datetime
import math
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from pyg_st_ext.graph.dynamic.inputs import as_array, as_tensor, refuse

# Numbers are shown as tensors. torch has no dates, so those are shown as NumPy arrays.
type Times = Tensor | np.ndarray
# NumPy's letters for a date and for a length of time.
type Kind = Literal["M", "m"]

# Infinity among integer times.
ENDLESS = 2**63 - 1


def endless(like: Tensor) -> float:
    return math.inf if like.is_floating_point() else ENDLESS


def read_times(name: str, values: Any) -> tuple[Tensor, bool]:
    """Finite times, and whether they are dates."""
    array = _as_array(name, values)
    dated = array.dtype.kind == "M"
    return read_like(name, array, dated), dated


def read_like(name: str, values: Any, dated: bool, kind: Kind = "M", may_be_endless: bool = False) -> Tensor:
    """Times, or lengths of time, to go with times that are dates or are numbers."""
    array = _as_array(name, values)
    is_open = np.zeros(array.shape, bool)
    if may_be_endless and array.dtype.kind in "fMm":
        is_open = np.isposinf(array) if array.dtype.kind == "f" else np.isnat(array)
        if isinstance(values, list | tuple) and array.dtype.kind == "f":
            # Beside an infinity, NumPy has rounded the list's integers.
            array = np.array(np.where(is_open, 0, np.array(values, object)).tolist())
        array = np.where(is_open, np.zeros((), array.dtype), array)
        # Infinity means the same in every unit.
        array = np.zeros(array.shape, np.int64) if is_open.all() else array
    if array.dtype.kind in "iuf" and (not dated or is_open.all() or (kind == "m" and not array.any())):
        refuse(array, ~np.isfinite(array), f"finite numbers in {name}")
        times = as_tensor(name, array).to(torch.float64 if array.dtype.kind == "f" and not dated else torch.long)
    elif dated and array.dtype.kind == kind:
        times = torch.from_numpy(_nanoseconds(name, array))
    else:
        expected = "int64 or float64 numbers" if not dated else "datetime64" if kind == "M" else "timedelta64"
        hint = " Dates go with dates and timedeltas, numbers with numbers."
        raise TypeError(f"Expected {name} as {expected}, got dtype {array.dtype}.{hint}")
    if not may_be_endless:
        refuse(times, times == endless(times), f"{name} below 2⁶³ − 1, which stands for infinity")
    return times.masked_fill(torch.as_tensor(is_open), endless(times))


def read_boundaries(values: Any, num_steps: int | None = None) -> tuple[Tensor, bool]:
    boundaries, dated = read_times("boundaries", values)
    if boundaries.dim() != 1 or (len(boundaries) < 2 if num_steps is None else len(boundaries) != num_steps + 1):
        expected = "two or more" if num_steps is None else num_steps + 1
        hint = " For a window's length, pass step=." if boundaries.dim() == 0 else ""
        raise ValueError(f"Expected a list of {expected} boundaries, got shape {list(boundaries.shape)}.{hint}")
    unsorted = torch.cat([torch.tensor([False]), boundaries[1:] <= boundaries[:-1]])
    refuse(show(boundaries, dated), unsorted, "strictly increasing boundaries")
    return boundaries, dated


def align(times: Tensor, *others: Tensor) -> list[Tensor]:
    """All in one dtype. Integer times stay integers unless one of the others has a fraction."""
    if not times.is_floating_point() and all(_is_whole(part) for part in others):
        return [times, *(part.long().masked_fill(part == endless(part), ENDLESS) for part in others)]
    return [_as_float(part) for part in (times, *others)]


def show(times: Tensor, dated: bool, kind: Kind = "M") -> Times:
    if not dated:
        return times
    # The least int64 is NumPy's NaT.
    return times.masked_fill(times == ENDLESS, -(2**63)).numpy().view(f"{kind}8[ns]")


def _as_array(name: str, values: Any) -> np.ndarray:
    if getattr(getattr(values, "dtype", None), "tz", None) is not None:
        # A pandas column with a time zone gives UTC when asked this way, and slow objects otherwise.
        return np.asarray(values, values.dtype.base)
    array = as_array(name, values)
    if array.dtype == object and any(isinstance(value, datetime.date | datetime.timedelta) for value in array.flat):
        lengths = any(isinstance(value, datetime.timedelta) for value in array.flat)
        return np.array([_as_scalar(name, value) for value in array.flat], "m8" if lengths else "M8").reshape(
            array.shape
        )
    return array


def _as_scalar(name: str, value: Any) -> np.generic | None:
    """A Python or pandas time as NumPy's, in UTC. None becomes NaT."""
    if value is None or value != value or value == math.inf:
        return None
    if hasattr(value, "to_numpy"):
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value)
    if not isinstance(value, datetime.date):
        raise TypeError(f"Expected only dates or only timedeltas in {name}, got {value!r} among them.")
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value)


def _nanoseconds(name: str, array: np.ndarray) -> np.ndarray:
    refuse(array, np.isnat(array), f"a time throughout {name}")
    if array.dtype.kind == "m" and np.datetime_data(array.dtype)[0] in ("Y", "M", "generic"):
        raise ValueError(f"Expected {name} in a unit of fixed length, got {array.dtype}. For months, give boundaries.")
    expected = f"{name} to fit int64 nanoseconds (the years 1678 to 2261)"
    try:
        exact = array.astype(f"{array.dtype.kind}8[ns]")
    except OverflowError:
        raise ValueError(f"Expected {expected}, got {array.flat[np.abs(array.astype(np.int64)).argmax()]}.") from None
    refuse(array, exact.astype(array.dtype) != array, expected)
    return exact.view(np.int64)


def _is_whole(times: Tensor) -> bool:
    if not times.is_floating_point():
        return True
    return bool((times.isposinf() | ((times == times.round()) & (times.abs() < 2.0**63))).all())


def _as_float(times: Tensor) -> Tensor:
    if times.is_floating_point():
        return times
    is_open, rounded = times == ENDLESS, times.double()
    expected = "integer times that float64 holds exactly, as they meet a time, duration or step that is a float"
    refuse(times, (rounded.long() != times) & ~is_open, expected)
    return rounded.masked_fill(is_open, math.inf)
