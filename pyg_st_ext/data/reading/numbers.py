"""Numbers as people write them."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import torch

from pyg_st_ext.data.reading.options import option

MISSING = ["", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "-nan", "NAN", "NULL", "null", "None"]
NUMBER = re.compile(r"[-+−]?([.,]?\d[\d.,]*([\s'’]\d{3}[\d.,]*)*(e[-+]?\d+)?|inf(inity)?)", re.IGNORECASE)
DATE = re.compile(
    r"\d{1,4}([-/.])\d{1,2}\1\d{2,4}(?!\d)|\d{4}-\d\d$|(\d{1,2}[ -][a-z]{3,9}|[a-z]{3,9}\.? \d{1,2}),?[ -]\d{2,4}\b",
    re.IGNORECASE,
)


def kind_of(cell: str) -> str:
    if cell in MISSING:
        return "blank"
    if DATE.match(cell) and not re.fullmatch(grouped("."), cell):
        return "date"
    return "number" if NUMBER.fullmatch(cell) else "text"


def grouped(mark: str) -> str:
    return rf"[-+]?[1-9]\d{{0,2}}(?:{re.escape(mark)}\d{{3}})+"


def proven_decimal(cells: Iterable[str]) -> str | None:
    """The decimal mark, if one of these numbers can be read in only one way."""
    for cell in cells:
        marks = re.findall("[.,]", cell)
        if marks and not re.fullmatch(grouped(marks[-1]), cell):
            return marks[-1]
        if marks[1:]:
            return "." if marks[0] == "," else ","
    return None


def as_numbers(frame: pd.DataFrame, decimal: str | None = None, usual: str = ".") -> np.ndarray:
    """The columns as one array. `usual` is the decimal mark that goes with the file's separator."""
    texts = [place for place, dtype in enumerate(frame.dtypes) if not pd.api.types.is_numeric_dtype(dtype)]
    if texts:
        cells = frame.iloc[:, texts].to_numpy(object)
        codes, distinct = pd.factorize(cells.ravel())
        parsed, bad = _parse(pd.Series([str(cell).strip() for cell in distinct], dtype=object), decimal, usual)
        if bad.any():
            row, column = divmod(np.isin(codes, np.flatnonzero(bad)).argmax(), len(texts))
            raise ValueError(
                f"Expected a number or an empty cell, got {cells[row, column]!r} in column "
                f"{frame.columns[texts[column]]!r}, row {frame.index[row] + 1} of the data."
            )
        frame = frame.copy(deep=False)
        frame.isetitem(texts, np.append(parsed, np.nan)[codes].reshape(cells.shape))
    single = all(dtype == np.float32 for dtype in frame.dtypes)
    # Column by column, as the frame holds them: turning the array round would take as long as parsing it did.
    values = np.empty(frame.shape, np.float32 if single else np.float64, order="F")

    def fill(place: int, column: pd.Series) -> None:
        values[:, place] = (
            column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(float, na_value=np.nan)
        )

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(fill, range(frame.shape[1]), [column for _, column in frame.items()]))
    return values


def _parse(cells: pd.Series, decimal: str | None, usual: str) -> tuple[np.ndarray, np.ndarray]:
    """The numbers, and which cells are neither one nor missing."""
    written = cells.where(cells.map(kind_of) == "number").str.replace(r"[\s'’]", "", regex=True).str.replace("−", "-")
    numbers = written.dropna()
    decimal = decimal or proven_decimal(numbers) or _likely_decimal(numbers, usual)
    other = "." if decimal == "," else ","
    is_grouped = written.str.fullmatch(rf"{grouped(other)}(?:{re.escape(decimal)}\d*)?", na=False)
    written = written.where(is_grouped | ~written.str.contains(other, regex=False, na=False))
    parsed = pd.to_numeric(written.str.replace(other, "").str.replace(decimal, "."), errors="coerce").to_numpy(float)
    return parsed, np.isnan(parsed) & ~cells.isin(MISSING).to_numpy()


def _likely_decimal(numbers: pd.Series, usual: str) -> str:
    """Every mark here has three digits after it. Whole numbers beside them would suggest thousands."""
    marked = numbers[numbers.str.contains("[.,]")]
    if marked.empty:
        return usual
    example = marked.iloc[0]
    mark = "." if "." in example else ","
    if mark == usual == "." or (usual == "," and len(marked) == len(numbers)):
        return mark
    raise ValueError(f"{example!r} may have decimals or thousands. Give the decimal mark with {option('decimal')}.")
