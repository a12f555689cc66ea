"""A benchmark's rows, on the screen and in a file."""

import csv
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table


def report(rows: list[dict[str, object]], title: str, out: Path | None) -> None:
    table = Table(*rows[0], title=f"{title}, torch {torch.__version__}, {torch.get_num_threads()} threads")
    for row in rows:
        table.add_row(*map(str, row.values()))
    Console(width=130).print(table)
    save(rows, out)


def save(rows: list[dict[str, object]], out: Path | None) -> None:
    if out:
        with out.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)
