"""The tables of the benchmark page. Each function returns the blocks of Markdown for one marker."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from benchmarks.markdown import Cell, as_markdown, beside, number, pivot, times

KINDS = {"Training": "", "Inference": "inference "}
# Smaller graphs measure Python's overhead, and count in no summary of the models.
LEAST_NODES = 207
SMALL, LARGE = 10_000, 100_000


def read(folder: Path, name: str) -> pd.DataFrame:
    return pd.read_csv(folder / f"{name}.csv")


def speed_rows(folder: Path) -> pd.DataFrame:
    rows = read(folder, "speed")
    rows.loc[(rows.nodes == 207) & (rows.graph == "pems_11160"), "work"] += ", directed"
    return rows


def with_ratios(unit: str) -> dict[str, Cell]:
    def cell(prefix: str) -> Cell:
        return lambda row: beside(number(row.get(prefix + unit)), times(row.get(prefix + "ratio")))

    return {f"{kind}, {{}}": cell(prefix) for kind, prefix in KINDS.items()}


def slashed(*columns: str) -> Cell:
    return lambda row: " / ".join(number(row.get(column)) or "–" for column in columns)


def notes(rows: pd.DataFrame, *keys: str) -> list[str]:
    """A list of the notes, each with its cases."""
    cases = defaultdict(list)
    for _, row in rows.dropna(subset="note").iterrows():
        cases[row.note].append(", ".join(f"{row[key]:,} nodes" if key == "nodes" else row[key] for key in keys))
    lines = [f"- {note[0].upper()}{note[1:]}: {'; '.join(found)}." for note, found in cases.items()]
    return ["\n".join(lines)] if lines else []


def speed(folder: Path) -> list[str]:
    rows = speed_rows(folder)
    table = pivot(rows, "work", "nodes", with_ratios("seconds"))
    names = rows.melt("work", ["peer", "inference peer"]).dropna().groupby("work").value.unique()
    return [as_markdown(table.assign(**{"Fastest peers": names.map(", ".join)})), *notes(rows, "work", "nodes")]


def memory(folder: Path) -> list[str]:
    rows = speed_rows(folder).query("nodes >= @LEAST_NODES")
    table = pivot(rows, "work", "nodes", {"GB, {}": lambda row: beside(number(row.GB, 2), number(row["peer GB"], 2))})

    def cost(side: str) -> Cell:
        return lambda row: beside(number(row.get(f"{side} GB"), 2), number(row.get(f"{side} seconds"), unit=" s"))

    cells = {"Recomputing, {}": cost("recompute"), "Leanest peer, {}": cost("leanest")}
    return [as_markdown(table.join(pivot(rows[rows.nodes == rows.nodes.max()], "work", "nodes", cells)))]


def shapes(folder: Path) -> list[str]:
    rows = read(folder, "shapes")
    cells = {"{}": lambda row: " / ".join(times(row[f"{prefix}ratio"]) or "–" for prefix in KINDS.values())}
    return [
        as_markdown(pivot(rows, "work", "shape", cells).rename(columns=str.capitalize)),
        *notes(rows, "work", "shape"),
    ]


def dropin(folder: Path) -> list[str]:
    rows = read(folder, "dropin")
    return [as_markdown(pivot(rows, "layer", "nodes", with_ratios("ms"))), *notes(rows, "layer", "nodes")]


def interfaces(folder: Path) -> list[str]:
    rows, training = read(folder, "interfaces"), slashed("module", "snapshot", "epoch")

    def with_overhead(row: pd.Series) -> str:
        return beside(training(row), "" if pd.isna(overhead := row.get("overhead %")) else f"{overhead:+.0f}%")

    cells = {
        "Training: module / `SnapshotModel` / epoch": with_overhead,
        "Inference: module / `SnapshotModel` / `evaluate`": slashed(
            "inference module", "inference snapshot", "evaluate"
        ),
        "Commands: `fit` / `predict`": slashed("fit command", "predict command"),
    }
    tables = (pivot(rows, "model", "nodes", {"{} nodes": cell}).rename_axis(title) for title, cell in cells.items())
    return [*map(as_markdown, tables), *notes(rows, "model", "nodes")]


def preparation(folder: Path) -> list[str]:
    rows = read(folder, "preparation")
    on_graphs = (rows.nodes > 0) & ~rows.work.str.startswith("first step")
    others = rows[~on_graphs].set_index("work")[["seconds", "second step seconds"]].map(number)
    return [
        as_markdown(pivot(rows[on_graphs], "work", "nodes", {"{} nodes": slashed("seconds")})),
        as_markdown(others.rename(columns=str.capitalize).rename_axis("Work")),
        *notes(rows, "work"),
    ]


def comparable(rows: pd.DataFrame) -> pd.DataFrame:
    """The training steps of scale.csv: on the small graph, only that in the mode which the large one takes."""
    rows = rows[rows.step == "training"].dropna(subset="seconds")
    mode = rows[rows.nodes == LARGE].set_index("model").recomputed
    return rows[(rows.nodes != SMALL) | (rows.recomputed == rows.model.map(mode))].drop_duplicates(["model", "nodes"])


def scale(folder: Path) -> list[str]:
    rows = read(folder, "scale")

    def cost(row: pd.Series) -> str:
        if pd.isna(row.seconds):
            return "failed"
        marks = ["recomputing"] * bool(row.recomputed) + ["forecast"] * (row.step == "forecast")
        return beside(f"{number(row.seconds)} s, {number(row['whole GB'])} GB", ", ".join(marks))

    table, steps = pivot(rows[rows["mode"] == "default"], "model", "nodes", {"{} nodes": cost}), comparable(rows)
    small, large = (steps[steps.nodes == nodes].set_index("model") for nodes in (SMALL, LARGE))
    for figure, column in (("Time", "seconds"), ("Memory", "GB")):
        table[f"{figure}, {SMALL:,} to {LARGE:,}"] = (large[column] / small[column]).map(times)
    return [as_markdown(table), *notes(rows, "model", "nodes")]


def partitions(directory: Path) -> list[str]:
    rows = read(directory, "partitions").set_index("model").rename_axis("Model")
    counts = {name.capitalize(): rows[name].map("{:,}".format) for name in ("nodes", "partitions", "steps")}
    figures = {"Test MAE": "MAE", "Activations, GB": "activation GB", "Peak memory, GB": "peak GB"}
    return [as_markdown(pd.DataFrame(counts | {label: rows[name].map(number) for label, name in figures.items()}))]


def events(folder: Path) -> list[str]:
    rows = read(folder, "events").set_index("conversion").rename_axis("Conversion")
    table = pd.DataFrame({"Edges out": rows["edges out"].map("{:,}".format), "Seconds": rows.seconds.map(number)})
    return [as_markdown(table)]


def files(folder: Path) -> list[str]:
    rows = read(folder, "files").set_index("work").rename_axis("Work")
    return [as_markdown(rows.map(number).rename(columns={"seconds": "Seconds", "file MB": "File, MB"}))]


def summary(folder: Path) -> list[str]:
    models = speed_rows(folder).query("nodes >= @LEAST_NODES").set_index("work")
    groups = {"Models, against the fastest peer": (models, "ratio"), "Models, against PyG-T": (models, "PyG-T ratio")}
    for nodes, layers in read(folder, "dropin").set_index("layer").groupby("nodes"):
        groups[f"Drop-in layers, {nodes:,} nodes"] = layers, "ratio"
    lines: dict[str, dict[str, str]] = defaultdict(dict)
    for title, (rows, column) in groups.items():
        for kind, prefix in KINDS.items():
            if len(ratios := rows[prefix + column].dropna()):
                lines[title].setdefault("Cases", str(len(ratios)))
                lines[title][f"{kind}, geometric mean"] = times(geometric_mean(ratios))
                lines[title][f"{kind}, least"] = beside(times(ratios.min()), ratios.idxmin())
    return [as_markdown(pd.DataFrame.from_dict(lines, orient="index").rename_axis("Ratio"))]


TABLES: dict[str, Callable[[Path], list[str]]] = {
    table.__name__: table
    for table in (speed, memory, shapes, dropin, interfaces, preparation, scale, partitions, events, files, summary)
}
