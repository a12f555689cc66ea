"""The targets and the Markdown tables. A ratio only ever compares rows of one device, size and precision."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import pandas as pd

from benchmarks.gpu import cases
from benchmarks.gpu.cases import CAPTURED, COMPILED, DROP_IN, FORECASTER, LAYERS, MODELS, PRECISIONS, SMALL, is_peer
from benchmarks.gpu.results import ResultFile
from benchmarks.markdown import as_markdown, beside, number, times

NAMES = [*MODELS, *LAYERS, *cases.SPMM_CASES, cases.EPOCH, cases.FULL_RUN]
LARGE_SPEEDUP, MEAN_LARGE_SPEEDUP, LOOP_SPEEDUP, FULL_RUN_SECONDS = 3, 5, 2, 300


class Group(NamedTuple):
    """The milliseconds of each measured implementation of one case."""

    name: str
    nodes: int
    batch: int
    precision: str
    ms: dict[str, float]

    def find_fastest_peer(self, captured: bool | None = None) -> str | None:
        """Among the captured or the eager peers; by default among all."""
        peers = [name for name in self.ms if is_peer(name) and captured in (None, name.endswith(CAPTURED))]
        return min(peers, key=self.ms.__getitem__, default=None)

    def compute_speedup(self, ours: str, captured: bool | None = None) -> float | None:
        peer = self.find_fastest_peer(captured)
        return self.ms[peer] / self.ms[ours] if peer and ours in self.ms else None


def group_rows(results: ResultFile) -> dict[str, list[Group]]:
    """Return each device's groups, in the order of the tables."""
    timings: dict[tuple[str, str, int, int, str], dict[str, float]] = defaultdict(dict)
    for (case, device), row in results.rows.items():
        if row.get("ms") and case.name in NAMES:
            timings[device, *case[:4]][case.implementation] = float(row["ms"])
    groups = defaultdict(list)
    for key in sorted(timings, key=lambda key: (key[2], NAMES.index(key[1]), -key[3], PRECISIONS.index(key[4]))):
        groups[key[0]].append(Group(*key[1:], timings[key]))
    return groups


def format_targets(groups: list[Group], list_all: bool = False) -> list[str]:
    """A row per target, implementation and precision. It lists the misses, or with `list_all` every case."""
    rows: dict[str, list[str]] = {}
    for precision in PRECISIONS:
        selected = [group for group in groups if group.precision == precision]
        small = [group for group in selected if group.name in MODELS and group.nodes <= SMALL]
        large = [group for group in selected if group.name in MODELS and group.nodes > SMALL]
        recurrent, others = ([group for group in small if MODELS[group.name].speedup == goal] for goal in (5, 2))
        loops = [group for group in selected if group.name in LAYERS]
        targets: list[tuple[str, list[Group], bool | None, int]] = [
            (f"{SMALL} nodes, recurrent models and STSGCN: 5× the eager peers", recurrent, False, 5),
            (f"{SMALL} nodes, other models: 2× the eager peers", others, False, 2),
            (f"{SMALL} nodes: 1× the captured peers", small, True, 1),
            (
                f"From 10,000 nodes: {LARGE_SPEEDUP}× all peers, {MEAN_LARGE_SPEEDUP}× in the mean",
                large,
                None,
                LARGE_SPEEDUP,
            ),
            (f"Loop over snapshots: {LOOP_SPEEDUP}× PyG-T", loops, False, LOOP_SPEEDUP),
        ]
        for title, members, captured, goal in targets:
            for ours in (FORECASTER, COMPILED, DROP_IN):
                ratios = [(group, ratio) for group in members if (ratio := group.compute_speedup(ours, captured))]
                if ratios:
                    listed = [
                        f"{_label_group(group)} {ratio:.2f}×" for group, ratio in ratios if list_all or ratio < goal
                    ]
                    met = f"{sum(ratio >= goal for _, ratio in ratios)} of {len(ratios)}"
                    mean = times(geometric_mean(ratio for _, ratio in ratios))
                    rows[f"{title} ({ours}, {precision})"] = [met, mean, ", ".join(listed)]
        for group in selected:
            for ours, ms in group.ms.items():
                if group.name == cases.FULL_RUN:
                    title = f"DCRNN, 100 epochs of PEMS08: under {FULL_RUN_SECONDS} s ({ours}, {precision})"
                    rows[title] = [f"{int(ms < 1000 * FULL_RUN_SECONDS)} of 1", "", number(ms / 1000, unit=" s")]
                elif group.name == cases.EPOCH:
                    rows[f"DCRNN, one epoch of PEMS08 ({ours}, {precision})"] = ["", "", number(ms / 1000, unit=" s")]
    columns = ["Met", "Geometric mean", "Cases" if list_all else "Misses"]
    table = pd.DataFrame(list(rows.values()), pd.Index(rows, name="Target"), columns)
    return [as_markdown(table)] if rows else []


def format_models(groups: list[Group]) -> list[str]:
    blocks = []
    for nodes in sorted({group.nodes for group in groups if group.name in MODELS}):
        selected = [group for group in groups if group.name in MODELS and group.nodes == nodes]
        blocks += _format_table(f"{nodes:,} nodes", selected, [FORECASTER, COMPILED, cases.MODULE])
    return blocks


def format_loops(groups: list[Group]) -> list[str]:
    return _format_table("Layer", [group for group in groups if group.name in LAYERS], [DROP_IN, DROP_IN + CAPTURED])


def format_spmm(groups: list[Group]) -> list[str]:
    return _format_table("SpMM", [group for group in groups if group.name in cases.SPMM_CASES], cases.BACKENDS)


def _label_group(group: Group) -> str:
    """Its name, and its size unless that is the default."""
    if group.name in MODELS:
        return group.name if group.nodes == SMALL else f"{group.name} ({group.nodes:,} × {group.batch})"
    return f"{group.name} ({group.nodes:,})"


def _format_table(title: str, groups: list[Group], implementations: Iterable[str]) -> list[str]:
    """Milliseconds. Beside a peer's are its name, and its time over that of our fastest `Forecaster` or drop-in."""
    rows = {}
    for group in groups:
        row = {name: number(group.ms.get(name)) for name in implementations}
        for column, captured in ("Eager peer", False), ("Captured peer", True):
            names = FORECASTER, COMPILED, DROP_IN + CAPTURED * captured
            ours = min((group.ms[name] for name in names if name in group.ms), default=None)
            peer = group.find_fastest_peer(captured)
            ratio = f": {times(group.ms[peer] / ours)}" if peer and ours else ""
            row[column] = beside(number(group.ms[peer]), peer.removesuffix(CAPTURED) + ratio) if peer else ""
        label = f"{group.name}, batch {group.batch}" if group.name in MODELS else _label_group(group)
        rows[f"{label}, {group.precision}"] = row
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis(title)
    return [as_markdown(table.loc[:, (table != "").any()])] if rows else []


def _format_devices(format_groups: Callable[[list[Group]], list[str]], directory: Path) -> list[str]:
    blocks = []
    for device, groups in group_rows(ResultFile(directory / "gpu.csv")).items():
        if tables := format_groups(groups):
            blocks += [f"On {device}:", *tables]
    return blocks


def format_kernel_counts(directory: Path) -> list[str]:
    rows = pd.read_csv(directory / "kernel_counts.csv")
    cells = [beside(f"{row.kernels:,}", number(row.bytes / 1e9, unit=" GB")) for row in rows.itertuples()]
    table = rows.assign(cell=cells).pivot(index="model", columns="variant", values="cell")
    return [as_markdown(table.loc[list(MODELS), ["eager", "compiled", "dense"]].rename_axis("Model"))]


STEP_TABLES = {
    "kernel_counts": format_kernel_counts,
    "gpu_targets": partial(_format_devices, format_targets),
    "gpu_steps": partial(_format_devices, format_models),
    "gpu_loops": partial(_format_devices, format_loops),
    "gpu_spmm": partial(_format_devices, format_spmm),
}
