"""Node ids, which files spell in more than one way."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

# A spreadsheet runs a cell that starts with one of these, unless an apostrophe comes first.
FORMULA = r"[=+\-@\t\r]"
SHOWN = 5


def as_id(cell: Any) -> str:
    """The text of an id, without what saving a file adds to it."""
    text = unicodedata.normalize("NFC", str(cell).strip())
    if re.fullmatch(r"\d\.\d{18}e\+\d\d", text):  # numpy's savetxt
        text = str(float(text))
    return re.sub(r"^(\d+)[.,]0$", r"\1", re.sub(f"^'(?={FORMULA})", "", text))


def as_cell(name: Any) -> str:
    """A name as a spreadsheet shows it, and does not run it."""
    return re.sub(f"^(?={FORMULA})", "'", str(name))


def positions(wanted: Iterable[Any], known: Sequence[Any]) -> np.ndarray:
    """Where each id is among `known`, or −1. `7` matches `"7"`, and case counts only where it tells ids apart."""
    names, given = (pd.Index([as_id(name) for name in ids], dtype=object) for ids in (known, wanted))
    if names.has_duplicates:
        raise ValueError(f"Expected distinct node ids, got {listed(names[names.duplicated()])} twice.")
    found, folded = names.get_indexer(given), names.str.casefold()
    return np.where(found < 0, folded.get_indexer(given.str.casefold()), found) if folded.is_unique else found


def listed(names: Iterable[Any]) -> str:
    """The first few, for a message."""
    distinct = list(dict.fromkeys(map(str, names)))
    return ", ".join(map(repr, distinct[:SHOWN])) + (f" and {len(distinct) - SHOWN} more" if distinct[SHOWN:] else "")


def order_of(known: Sequence[Any], given: Sequence[Any], kind: str) -> np.ndarray:
    """Where each of the training data's nodes or channels is among the given ones, which must be the same."""
    order = positions(known, given)
    faults = [f"lacks {listed(name for name, place in zip(known, order, strict=True) if place < 0)}"] * any(order < 0)
    if unknown := sorted(set(range(len(given))) - set(order)):
        faults.append(f"has the unknown {listed(given[place] for place in unknown)}")
    if faults:
        remedy = " Keep those without readings, and leave their values empty." * any(order < 0)
        raise ValueError(
            f"Expected the {len(known)} {kind} of the training data, but the data {' and '.join(faults)}.{remedy}"
        )
    return order
