"""Text tables as people save them. The first lines show the layout, and pandas does the parsing."""

import csv
import re
from collections.abc import Callable
from itertools import islice, takewhile
from pathlib import Path
from typing import TextIO

import numpy as np
import pandas as pd

from pyg_st_ext.data.ids import as_id
from pyg_st_ext.data.reading.numbers import MISSING, as_numbers, kind_of, proven_decimal
from pyg_st_ext.data.reading.options import Options

SAMPLE_LINES = 60
SAMPLE_COLUMNS = 200
SEPARATORS = ";\t|,"


class Sheet:
    """A CSV file, from below any title.

    Attributes:
        first: The cells of its first row, which may be a header.
        body: The cells of the next rows. Both leave out the columns that are empty and have no name.
    """

    def __init__(self, path: Path, options: Options) -> None:
        self.path, self.encoding = path, options.encoding
        with self._open() as file:
            lines = list(islice(file, SAMPLE_LINES))
        self.separator = _separator(lines)
        self._has_spaces = any(f"{self.separator} " in line for line in lines)
        rows = {number: cells for number, line in enumerate(lines) if any(cells := self._cells(line))}
        if not rows:
            raise ValueError("Expected a table, but the file is empty.")
        self._width = max(map(len, list(rows.values())[len(rows) // 2 :]))
        self._first_line, self._second_line = _table_start(rows, self._width)
        table = [rows[self._first_line], *(cells for number, cells in rows.items() if number >= self._second_line)]
        self._width = max(map(len, table))
        columns = zip(*(cells + [""] * (self._width - len(cells)) for cells in table), strict=True)
        self._used = [place for place, cells in enumerate(columns) if any(cells)]
        self.first, *self.body = (
            [cells[place] if place < len(cells) else "" for place in self._used] for cells in table
        )
        sample = (cell for row in self.body for cell in row[:SAMPLE_COLUMNS] if kind_of(cell) == "number")
        self.decimal = options.decimal or proven_decimal(sample)

    def kind(self, column: int) -> str:
        """What most cells of a column hold, below the first row."""
        kinds = [kind for row in self.body if (kind := kind_of(row[column])) != "blank"]
        return max(("number", "date", "text"), key=kinds.count)

    @property
    def has_named_columns(self) -> bool:
        places = range(min(len(self.first), SAMPLE_COLUMNS))
        return any(kind_of(self.first[place]) == "text" != self.kind(place) for place in places)

    def read(self, header: bool, is_text: Callable[[int, str], bool], keep_unnamed: bool = False) -> pd.DataFrame:
        """The table. `is_text` hears each column's place and name, and says whether it holds labels."""
        names = dict(zip(self._used, map(as_id, self.first) if header else self._used, strict=True))
        texts = {used for place, used in enumerate(self._used) if is_text(place, str(names[used]))}
        # With semicolons and no decimals so far, a later 1.234 can only be judged beside all other cells.
        undecided = self.separator == ";" and self.decimal is None
        places = range(self._width)
        # pandas reads in parallel from a path, but not from an open file.
        frame = pd.read_csv(
            self.path,
            encoding=self.encoding,
            skiprows=self._second_line if header else self._first_line,
            sep=self.separator,
            decimal=self.decimal or ".",
            names=places,
            dtype=str if undecided else dict.fromkeys(texts, str),
            na_values={place: [""] if place in texts else MISSING for place in places} if texts else MISSING,
            keep_default_na=False,
            skipinitialspace=self._has_spaces,
        )
        for place in sorted(set(frame) - set(self._used)):
            if header and frame[place].notna().any():
                raise ValueError(
                    f"Column {place + 1} has values, such as {frame[place].dropna().iloc[0]!r}, but no name."
                )
            if not header and (frame[place].notna().any() or (keep_unnamed and place < self._used[-1])):
                names[place] = place
        frame = frame if len(names) == self._width else frame[sorted(names)]
        frame.columns = pd.Index([names[place] for place in sorted(names)], dtype=object)
        if frame.empty:
            raise ValueError("Expected rows of data, but the file has only a header.")
        return frame

    def numbers(self, frame: pd.DataFrame) -> np.ndarray:
        return as_numbers(frame, self.decimal, "," if self.separator == ";" else ".")

    def empty_rows(self) -> tuple[int | None, int]:
        """Of the lines of separators alone: the first that has data after it, and how many end the file."""
        first, count = None, 0
        with self._open() as file:
            for number, line in enumerate(file):
                if number > self._first_line and line.strip("\r\n "):
                    if line.strip(f'{SEPARATORS}"\r\n ') and first:
                        return first, 0
                    first, count = (None, 0) if line.strip(f'{SEPARATORS}"\r\n ') else (first or number + 1, count + 1)
        return None, count

    def _open(self) -> TextIO:
        return self.path.open(encoding=self.encoding)

    def _cells(self, line: str) -> list[str]:
        line = line.removeprefix("# ")  # numpy writes its header as a comment.
        if self.separator == r"\s+":
            return line.split()
        return [cell.strip() for cell in next(csv.reader([line], delimiter=self.separator, skipinitialspace=True), [])]


def _separator(lines: list[str]) -> str:
    """The first that most of the later lines hold outside quotes. A comma may be a decimal mark, so it comes last."""
    filled = [re.sub('"[^"]*"', "", line) for line in lines if line.strip()]
    later = filled[len(filled) // 2 :]
    for separator in SEPARATORS:
        if 2 * sum(separator in line for line in later) > len(later):
            return separator
    return r"\s+" if later and all(len(line.split()) > 1 for line in later) else ","


def _table_start(rows: dict[int, list[str]], width: int) -> tuple[int, int]:
    """The line of the header or else of the first data, and the line to go on from. Titles and units are skipped."""
    later = list(rows.values())[len(rows) // 2 :]
    filled = max(sum(map(bool, cells)) for cells in later)

    def is_title(cells: list[str]) -> bool:
        given = [cell for cell in cells if cell]
        fills_row = len(given) >= filled - (cells[0] == "") or 2 * len(given) > max(4, filled)
        return kind_of(given[0]) == "text" and (not fills_row or given[0].startswith("sep="))

    numbers = [number for number, cells in rows.items() if not is_title(cells)][:1] or list(rows)[:1]
    kinds = {
        number: list(map(kind_of, cells[:SAMPLE_COLUMNS])) for number, cells in rows.items() if number > numbers[0]
    }
    data = next((number for number, row in kinds.items() if "number" in row or "date" in row), numbers[0])

    def is_units(number: int) -> bool:
        """Words above numbers, and none above words, as the ids of a first edge would be."""
        pairs = set(zip(kinds[number], kinds[data], strict=False)) if number < data else set()
        return ("text", "number") in pairs and (("text", "text") not in pairs or "date" in kinds[data])

    # Of the rows before the data, the header has the most distinct names.
    numbers += takewhile(is_units, kinds)
    header = max(numbers, key=lambda number: (len(set(rows[number]) - {""}), -number if width > 2 else number))
    return header, numbers[-1] + 1
