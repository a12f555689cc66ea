"""A series as a CSV file that a spreadsheet shows as it is."""

import os
from collections.abc import Iterable
from typing import TextIO

import pandas as pd

from pyg_st_ext.data.files import PathLike, write_atomically
from pyg_st_ext.data.ids import as_cell
from pyg_st_ext.data.reading.options import Readings


def write_csv(readings: Readings, destination: PathLike | TextIO) -> None:
    """Without times, the first column is `step`, and counts from 1."""
    values, times, ids, names = readings
    steps = pd.RangeIndex(1, len(values) + 1, name="step") if times is None else times.rename("time")
    nodes = pd.Index([as_cell(name) for name in ids or range(values.shape[1])], name="node")
    if values.shape[2] == 1:
        frame = pd.DataFrame(values[:, :, 0], steps, nodes)
    else:
        channels = [as_cell(name) for name in names or (f"channel {number}" for number in range(values.shape[2]))]
        frame = pd.DataFrame(values.reshape(-1, len(channels)), pd.MultiIndex.from_product([steps, nodes]), channels)
    if not isinstance(destination, str | os.PathLike):
        frame.to_csv(destination)
        return
    with write_atomically(destination) as partial:
        frame.to_csv(partial, encoding=get_csv_encoding([*nodes, *frame.columns]))


def get_csv_encoding(names: Iterable[object]) -> str:
    # Without a byte order mark, Excel misreads any character beyond ASCII.
    return "utf-8" if all(str(name).isascii() for name in names) else "utf-8-sig"
