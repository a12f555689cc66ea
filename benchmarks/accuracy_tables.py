"""The tables of the accuracy page. Each function returns the blocks of Markdown for one marker."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.markdown import as_markdown

HEADINGS = {"steps": "Steps", "seconds": "CPU seconds", "val mae": "Validation MAE", "mae": "MAE", "rmse": "RMSE"}
HEADINGS |= {"paper rmse": "RMSE, paper's windows"}
DECIMALS = {"los_loop": 3, "pems08": 2, "nyc_bike": 3, "metr_la_20": 3}
ABLATIONS = {"default": "Default", "no context": "`context=False`", "no edges": "No edges"}


def read(folder: Path, data: str) -> pd.DataFrame:
    rows = pd.read_csv(folder / "accuracy.csv")
    return rows[rows.data == data].dropna(axis=1, how="all")


def fixed(values: pd.Series, decimals: int) -> pd.Series:
    return values.map(f"{{:,.{decimals}f}}".format, na_action="ignore")


def scores(data: str, folder: Path) -> list[str]:
    rows = read(folder, data).sort_values("mae")
    rows.index = pd.Index((rows.model + ", " + rows.form).str.removesuffix(", default"), name="Model")
    columns = {
        heading: fixed(rows[column], 0 if column in ("steps", "seconds") else DECIMALS[data])
        for column, heading in HEADINGS.items()
        if column in rows
    }
    return [as_markdown(pd.DataFrame(columns))]


def ablations(folder: Path) -> list[str]:
    table = read(folder, "pems08").pivot(index="model", columns="form", values="mae").reindex(columns=list(ABLATIONS))
    table = table.dropna(thresh=2).apply(fixed, decimals=2)
    return [as_markdown(table.rename(columns=ABLATIONS).rename_axis("Model"))]


def approximations(folder: Path) -> list[str]:
    lines = {}
    for model, rows in read(folder, "pems08_40").groupby("model", sort=False):
        by_seed = rows.pivot(index="seed", columns="form", values="mae")
        lines[model] = {
            "Steps": rows.steps.max(),
            **{f"{form.capitalize()}, by seed": " / ".join(fixed(by_seed[form], 2)) for form in rows.form.unique()},
            "Mean change": f"{by_seed.approximate.mean() / by_seed.exact.mean() - 1:+.1%}",
        }
    return [as_markdown(pd.DataFrame.from_dict(lines, orient="index").rename_axis("Model"))]


ACCURACY_TABLES: dict[str, Callable[[Path], list[str]]] = {data: partial(scores, data) for data in DECIMALS}
ACCURACY_TABLES |= {table.__name__: table for table in (ablations, approximations)}
