"""Rewrite the docs' tables of results, and their plot, from the CSV files: `python -m benchmarks.page`."""

import argparse
from pathlib import Path

from benchmarks.accuracy_tables import ACCURACY_TABLES
from benchmarks.gpu.tables import STEP_TABLES
from benchmarks.headline import headline
from benchmarks.markdown import filled
from benchmarks.scaling_plot import scaling_plot
from benchmarks.tables import TABLES, comparable, read

ROOT = Path(__file__).parent.parent
PAGES = (
    ROOT / "README.md",
    *(ROOT / "docs" / f"{name}.md" for name in ("benchmarks", "accuracy", "gpu", "large-graphs")),
)


def update(page: Path, results: Path) -> None:
    tables = TABLES | ACCURACY_TABLES | STEP_TABLES | {"headline": headline}

    def text_of(name: str) -> str:
        if name not in tables:
            raise ValueError(f"There is no table {name!r}. Choose from: {', '.join(tables)}.")
        return "\n\n".join(tables[name](results))

    page.write_text(filled(page.read_text("utf-8"), text_of), "utf-8")


def plot(docs: Path, results: Path) -> None:
    scaling_plot(comparable(read(results, "scale"))).savefig(docs / "scaling.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=ROOT / "benchmarks" / "results", help="the CSV files' folder")
    results = parser.parse_args().results
    for page in PAGES:
        update(page, results)
    plot(ROOT / "docs", results)


if __name__ == "__main__":
    main()
