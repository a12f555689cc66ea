"""Readings from a CSV or Parquet file."""

from pathlib import Path

import numpy as np
import pandas as pd

from pyg_st_ext.data.ids import as_id, listed
from pyg_st_ext.data.reading import columns
from pyg_st_ext.data.reading.frames import from_frame, time_columns
from pyg_st_ext.data.reading.numbers import kind_of
from pyg_st_ext.data.reading.options import Options, Readings, option
from pyg_st_ext.data.reading.sheets import SAMPLE_COLUMNS, Sheet

# From this many columns on, a first row of distinct whole numbers above fractions is no coincidence.
CONVINCING_COLUMNS = 8


def read_parquet(path: Path, options: Options) -> Readings:
    return from_frame(pd.read_parquet(path), options)


def read_csv(path: Path, options: Options) -> Readings:
    sheet = Sheet(path, options)
    header = _has_header(sheet) if options.header is None else options.header
    ids = {*columns.NODE, *([] if options.node is None else [columns.simplified(options.node)])}
    frame = sheet.read(header, lambda _, name: columns.simplified(name) in ids, keep_unnamed=True)
    readings = from_frame(frame, options, sheet.numbers)
    if sheet.separator == ";" and sheet.decimal:
        options.found["decimal"] = sheet.decimal
    if readings.channel_names is not None:
        return readings
    values = readings.values
    if not time_columns(frame, options):
        values = _without_empty_rows(values, sheet)
    return readings._replace(values=values, node_ids=readings.node_ids if header else None)


def _has_header(sheet: Sheet) -> bool:
    if sheet.has_named_columns or not sheet.body or (sheet.first[0] == "" and sheet.kind(0) == "date"):
        return True
    # pandas and R write their row numbers under an empty name.
    numbers = [int(row[0]) for row in sheet.body if sheet.first[0] == "" and row[0].isdecimal()]
    if len(numbers) == len(sheet.body) and (np.diff(numbers) == 1).all() and (numbers[0] == 0 or len(numbers) > 2):
        return True
    names = [as_id(cell) for cell in sheet.first]
    if any(kind_of(name) == "date" for name in names):
        return False
    cells = sheet.numbers(pd.DataFrame([sheet.first, *sheet.body]).iloc[:, :SAMPLE_COLUMNS])
    first, body = np.nan_to_num(cells[0]), cells[1:][~np.isnan(cells[1:])]
    if len(sheet.body) > 1 and np.median(first) > 100 * np.abs(body).max(initial=1):
        return True
    if not all(map(str.isdecimal, names)) or len(set(names)) < len(names):
        return False
    counts_up = len(first) > 2 and first[0] in (0, 1) and (np.diff(first) == 1).all()
    if counts_up or (len(first) >= CONVINCING_COLUMNS and 2 * np.count_nonzero(body % 1) > len(body)):
        return True
    raise ValueError(
        f"The first row, {listed(names)}, may hold node ids or readings. "
        f"Say which with {option('header', 'True')} or {option('header', 'False')}."
    )


def _without_empty_rows(values: np.ndarray, sheet: Sheet) -> np.ndarray:
    """Without times, only its place says which step a row is."""
    if not np.isnan(values[np.isnan(values[:, 0])]).all(axis=1).any():
        return values
    inside, at_end = sheet.empty_rows()
    if inside:
        raise ValueError(f"Line {inside} may be a missing step or a blank row. Write NaN in it, or remove it.")
    return values[: len(values) - at_end]
