"""Results as Markdown tables, and their places in a page."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

MARKED = re.compile(r"(<!-- table: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
type Cell = Callable[[pd.Series], str]


def number(value: Any, digits: int = 3, unit: str = "") -> str:
    """With at most `digits` significant digits, or nothing if it is missing."""
    return "" if pd.isna(value) else np.format_float_positional(value, digits, fractional=False, trim="-") + unit


def times(ratio: Any) -> str:
    return "" if pd.isna(ratio) else f"{ratio:.1f}×"


def beside(main: str, aside: str) -> str:
    return f"{main} ({aside})" if main and aside else main


def pivot(rows: pd.DataFrame, index: str, column: str, cells: dict[str, Cell]) -> pd.DataFrame:
    """A row per `index`, and for each of `cells` a column per value of `column`. A key's `{}` takes that value."""
    table = pd.DataFrame(index=pd.Index(rows[index].unique(), name=index.capitalize()))
    for heading, cell in cells.items():
        for value, part in rows.groupby(column, sort=column == "nodes"):
            label = heading.format(value if isinstance(value, str) else f"{value:,}")
            table[label] = pd.Series({row[index]: cell(row) for _, row in part.iterrows()})
    return table.fillna("")


def as_markdown(table: pd.DataFrame) -> str:
    lines = [[table.index.name, *table.columns], *table.fillna("").itertuples()]
    head, *body = ("| " + " | ".join(map(str, line)) + " |" for line in lines)
    return "\n".join([head, "|---|" + "--:|" * len(table.columns), *body])


def filled(page: str, text_of: Callable[[str], str]) -> str:
    """The page, with the text for each name between `<!-- table: name -->` and `<!-- end -->`."""
    return MARKED.sub(lambda found: f"{found[1]}\n\n{text_of(found[2])}\n\n{found[3]}", page)
