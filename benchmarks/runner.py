"""Running the cases that the command line selects, and merging their rows into a CSV file.

A case is a named tuple. Its fields are the first columns of its row, identify that row, and become options.
"""

import argparse
import csv
from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.report import save

type Row = dict[str, Any]
DIGITS = 4


def case_parser(description: str | None, cases: Sequence[Any] = ()) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    for field in cases[0]._fields if cases else ():
        choices = list(dict.fromkeys(getattr(case, field) for case in cases))
        parser.add_argument(f"--{field}", nargs="+", type=type(choices[0]), choices=choices, help="by default, all")
    parser.add_argument("--out", type=Path, help="a CSV file; its rows for the other cases are kept")
    return parser


def run(
    cases: Sequence[Any],
    measure: Callable[[Any], Row],
    arguments: argparse.Namespace,
    is_done: Callable[[Any], bool] = lambda case: False,
    mapping: Callable[..., Iterable[tuple[Any, Row]]] = map,
) -> None:
    """`mapping` may give its results in any order."""
    wanted = {field: values for field in cases[0]._fields if (values := getattr(arguments, field, None))}
    selected = [case for case in cases if all(getattr(case, field) in values for field, values in wanted.items())]
    if not selected:
        raise SystemExit(f"No case has {wanted}.")
    for case, found in mapping(lambda case: (case, measure(case)), filterfalse(is_done, selected)):
        row = {column: as_text(value) for column, value in (case._asdict() | found).items()}
        print(", ".join(f"{column}={text}" for column, text in row.items() if text), flush=True)
        if arguments.out:
            merge(arguments.out, row, cases)


def as_text(value: object) -> str:
    if isinstance(value, float):
        return np.format_float_positional(value, DIGITS, fractional=False, trim="-")
    return "" if value is None else str(value)


def read_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines())) if path.exists() else []


def merge(path: Path, row: Row, cases: Sequence[Any]) -> None:
    """Add or replace one row. The rows follow the order of `cases`; those of no case, and columns left empty, go."""
    earlier = read_rows(path)
    by_case = {tuple(found.get(field) for field in cases[0]._fields): found for found in [*earlier, row]}
    rows = [by_case[key] for case in cases if (key := tuple(map(str, case))) in by_case]
    known = dict.fromkeys(column for found in [*earlier, row] for column in found)
    columns = [column for column in known if column in row or any(found.get(column) for found in rows)]
    save([{column: found.get(column, "") for column in columns} for found in rows], path)
