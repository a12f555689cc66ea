"""Time reading beside pandas, the start of a fit on a large file, and `--help`: `python -m benchmarks.files`."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from lightning import Callback

from benchmarks.harness import medians
from benchmarks.processes import COMMAND, PeakMemory, run_program
from benchmarks.runner import Row, case_parser, run
from pyg_st_ext import Forecaster, GraphSeries

ROUNDS = 5
# Both come to about 200 MB.
WIDE, LONG = (34_000, 1000), (6_000, 1000)
MAPPED = 250_000, 10_000


class Case(NamedTuple):
    work: str


def speeds(steps: int, nodes: int) -> pd.DataFrame:
    times, ids = pd.date_range("2024-01-01", periods=steps, freq="5min", name="time"), 400_000 + np.arange(nodes)
    return pd.DataFrame(np.random.default_rng(0).uniform(10, 70, (steps, nodes)).round(2), times, ids)


def by_pandas(path: Path, **style: str) -> np.ndarray:
    """The same readings by time and node, without any checks."""
    frame = pd.read_csv(path, **style)
    frame["time"] = pd.to_datetime(frame["time"], format="ISO8601")
    return (frame.pivot(index="time", columns="node") if "node" in frame else frame.set_index("time")).to_numpy()


def reading_row(frame: pd.DataFrame, folder: Path, **style: str) -> Row:
    frame.to_csv(path := folder / "series.csv", **style)
    sides = partial(GraphSeries.read, path), partial(pd.read_csv, path, **style), partial(by_pandas, path, **style)
    seconds = zip(["seconds", "read_csv", "pandas to an array"], medians(*sides, rounds=ROUNDS), strict=True)
    return {"file MB": round(path.stat().st_size / 1e6), **dict(seconds)}


def mapped_row(folder: Path) -> Row:
    """From the call to the end of the first training step. The file is all zeros, and takes no room on the disk."""
    np.lib.format.open_memmap(path := folder / "series.npy", "w+", np.float32, MAPPED).flush()
    row: Row = {"file MB": round(path.stat().st_size / 1e6)}

    class FirstStep(Callback):
        def on_train_batch_end(self, *_: object) -> None:
            row.update(seconds=time.perf_counter() - start, GB=memory.growth())

    memory, start = PeakMemory(), time.perf_counter()
    train, _, _ = GraphSeries.read(path).split()
    Forecaster("stid").fit(train, batch_size=1, max_steps=1, callbacks=[FirstStep()], enable_progress_bar=False)
    return row


WORKS: dict[str, Callable[[Path], Row]] = {
    "first step on a mapped .npy": mapped_row,
    "read wide CSV": lambda folder: reading_row(speeds(*WIDE), folder),
    "read wide CSV with decimal commas": lambda folder: reading_row(speeds(*WIDE), folder, sep=";", decimal=","),
    "read long CSV": lambda folder: reading_row(speeds(*LONG).melt(var_name="node", ignore_index=False), folder),
    "pyg-st --help": lambda _: {"seconds": medians(partial(run_program, COMMAND, "--help"), rounds=ROUNDS)[0]},
}
CASES = [*map(Case, WORKS)]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(CASES, lambda case: WORKS[case.work](Path(folder)), case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
