"""Attention reads slices of one wide projection in place: `[..., heads, d]` as rows that are `pitch` elements apart."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def get_pitched_rows(x: Tensor) -> tuple[Tensor, int]:
    """Return `x`, or a copy if its rows are not contiguous and evenly spaced, and the pitch."""
    # A view if the leading axes can be merged.
    rows = x.flatten(0, -3).flatten(1)
    if len(rows) < 2 or rows.stride(1) != 1:
        return rows.contiguous(), rows.size(1)
    return rows, rows.stride(0)


def name_pitches(kernel: Any, pitches: Sequence[int]) -> dict[str, Any]:
    """Assign `pitches` to the kernel's `*_PITCH` parameters. As constants they let the compiler vectorize loads."""
    return dict(zip([name for name in kernel.arg_names if name.endswith("_PITCH")], pitches, strict=True))
