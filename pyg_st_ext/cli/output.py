"""Results go to the standard output, as tables or JSON, and everything else to the standard error."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    import pandas as pd

METRICS = {"mae": "MAE", "rmse": "RMSE", "mape": "MAPE %"}


def is_first_process() -> bool:
    """With several devices, every process runs the whole command. A rank in the environment alone implies no group."""
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_rank())


def console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, quiet=not is_first_process())


def note(message: str) -> None:
    console(stderr=True).print(message, soft_wrap=True)


def print_json(result: Any) -> None:
    print(json.dumps(_without_nan(result), indent=2, default=str))


def print_table(
    title: str | None, header: Iterable[str], rows: Iterable[Iterable[Any]], justify: Any = "right"
) -> None:
    table = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", min_width=len(title or ""))
    for place, name in enumerate(header):
        table.add_column(name, justify=justify if place else "left", overflow="fold")
    for row in rows:
        table.add_row(*(_shown(cell) if isinstance(cell, float) else str(cell) for cell in row))
    console().print(table)


def print_scores(title: str, scores: Mapping[str, "pd.DataFrame"]) -> None:
    index = next(iter(scores.values())).index
    header = [index.name, *(f"{name}\n{label}" for label in METRICS.values() for name in scores)]
    columns = [table[metric] for metric in METRICS for table in scores.values()]
    print_table(title, header, zip(map(str, index), *columns, strict=True))


def scores_as_json(scores: Mapping[str, "pd.DataFrame"]) -> dict[str, Any]:
    return {name: table.rename(index=str).to_dict("index") for name, table in scores.items()}


def _shown(value: float) -> str:
    return "-" if math.isnan(value) else f"{value:.3f}" if value == 0 or 0.1 <= abs(value) < 1e6 else f"{value:.3g}"


def _without_nan(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
