"""The boundaries of the snapshots, given or laid out by a step."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.graph.dynamic.inputs import check_shape, refuse
from pyg_st_ext.graph.dynamic.limits import MAX_WINDOWS
from pyg_st_ext.graph.dynamic.times import Kind, align, endless, read_boundaries, read_like, show


def make_boundaries(t: Tensor, end: Tensor, dated: bool, boundaries: Any, step: Any, start: Any) -> Tensor:
    """The given boundaries, or else enough by `step` to hold every one of the sorted times and finite ends."""
    if (boundaries is None) == (step is None) or (step is None and start is not None):
        given = [
            name for name, value in (("boundaries", boundaries), ("step", step), ("start", start)) if value is not None
        ]
        raise ValueError(
            f"Expected either boundaries, or a step and perhaps a start; got {' and '.join(given) or 'none'}."
        )
    if step is None:
        return read_boundaries(show(read_like("boundaries", boundaries, dated), dated))[0]
    step = read_like("step", step, dated, "m")
    start = (t[0] if len(t) else t.new_zeros(())) if start is None else read_like("start", start, dated)
    check_shape("step", step)
    check_shape("start", start)
    refuse(show(step, dated, "m"), step <= 0, "a step above 0")
    if not len(t):
        return start[None]
    extent, step, start = align(torch.stack([t[0], t[-1], end.where(end != endless(end), t).max()]), step, start)
    refuse(show(start, dated), start > extent[0], f"a start no later than the first time, {_text(extent[0], dated)}")
    first, size, (_, last, last_end) = start.item(), step.item(), extent.tolist()
    boundary = _boundary(first, size)
    # Searching by the boundaries' own arithmetic leaves no rounding to fall between a division and them.
    count = bisect_left(range(MAX_WINDOWS + 1), True, key=lambda k: last < boundary(k) >= last_end)
    if count > MAX_WINDOWS:
        raise ValueError(
            f"Expected at most {MAX_WINDOWS:,} windows, got {(max(last, last_end) - first) / size:.3g} for a step of "
            f"{_text(step, dated, 'm')} from {_text(start, dated)} to {_text(extent.max(), dated)}. "
            "Check the step's unit, and the first and last times."
        )
    if first + count * size >= endless(extent):
        raise ValueError(f"Expected a last boundary that fits {extent.dtype}, got {first + count * size}.")
    boundaries = boundary(torch.arange(count + 1, dtype=step.dtype))
    refuse(boundaries, boundaries[1:] <= boundaries[:-1], f"times at which float64 can resolve a step of {size}")
    return boundaries


def _boundary(first: float, size: float) -> Callable[[Any], Any]:
    """`first + k · size`. Decimals are added as whole numbers, or a time of 0.3 would lie before 3 · 0.1."""
    if isinstance(size, float):
        for scale in (10**places for places in range(1, 10)):
            start, step = round(first * scale, 0), round(size * scale, 0)
            if (start / scale, step / scale) == (first, size):
                return lambda k: (start + k * step) / scale
    return lambda k: first + k * size


def first_window(boundaries: Tensor, t: Tensor) -> Tensor:
    """The first window that ends after each time: 0 before all windows, and T after them."""
    return torch.searchsorted(boundaries[1:], t, right=True)


def _text(time: Tensor, dated: bool, kind: Kind = "M") -> str:
    return str(show(time, dated, kind)[()] if dated else time.item())
