"""Time each model as a module, a `SnapshotModel`, a `Forecaster` and a command: `python -m benchmarks.interfaces`."""

import io
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch_geometric.data
from lightning import Callback, Trainer
from torch import Tensor, nn
from typer.testing import CliRunner

from benchmarks.contenders import TRAINABLE
from benchmarks.graphs import GRAPHS, load_graph, stand_in_notes
from benchmarks.harness import medians, seconds_of
from benchmarks.processes import in_fresh_process
from benchmarks.runner import Row, case_parser, run
from benchmarks.series import START, STEP, random_series
from benchmarks.task import STEPS, STEPS_PER_DAY
from pyg_st_ext import Forecaster, GraphSeries, SnapshotModel, build_model
from pyg_st_ext.cli.main import app
from pyg_st_ext.graph import clear_cache
from pyg_st_ext.models import ForecastModel, model_class
from pyg_st_ext.training.trainer import MAX_GRADIENT_NORM

BATCHES = {20: 16, 207: 16, 2000: 2, 11_160: 1}
MAX_BATCHES = 30
# With slower steps there is one round.
SLOW_SECONDS = 1


class Case(NamedTuple):
    model: str
    nodes: int


CASES = [Case(model, nodes) for model in TRAINABLE for nodes in GRAPHS]


@dataclass
class Loop:
    """A user's own loop over ready batches: each is a forward pass and its target."""

    module: nn.Module
    batches: list[tuple[Callable[[], Tensor], Tensor]]
    optimizer: torch.optim.Optimizer = field(init=False)

    def __post_init__(self) -> None:
        self.optimizer = torch.optim.Adam(self.module.parameters())

    def optimize_like(self, other: torch.optim.Optimizer) -> None:
        self.optimizer = type(other)(self.module.parameters(), **other.defaults)

    def train(self, count: int | None = None) -> None:
        self.module.train()
        for forward, y in self.batches[:count]:
            self.optimizer.zero_grad()
            nn.functional.l1_loss(forward(), y).backward()
            nn.utils.clip_grad_norm_(self.module.parameters(), MAX_GRADIENT_NORM)
            self.optimizer.step()

    @torch.no_grad()
    def infer(self, count: int | None = None) -> None:
        self.module.eval()
        for forward, _ in self.batches[:count]:
            forward()


def module_loop(model: ForecastModel, data: GraphSeries, size: int) -> Loop:
    windows, batches = data.windows(model.input_offsets, model.horizon), []
    for indices in torch.arange(len(windows)).split(size):
        x, y, calendar = windows.read_tensors(indices.tolist())
        batches.append((partial(model, x.float(), calendar=calendar, y=y.float()), y.float()))
    return Loop(model, batches)


def snapshot_loop(name: str, data: GraphSeries, size: int) -> Loop:
    signal, reads_time = data.to_signal(), model_class(name).uses_calendar
    model, batches = SnapshotModel(name, signal, **({"steps_per_day": STEPS_PER_DAY} if reads_time else {})), []
    for indices in torch.arange(signal.snapshot_count).split(size):
        batch = torch_geometric.data.Batch.from_data_list([signal[index] for index in indices.tolist()])
        inputs = batch.x, batch.edge_index, batch.edge_attr, batch.batch
        batches.append((partial(model, *inputs, calendar=batch.calendar if reads_time else None), batch.y))
    return Loop(model, batches)


class Alternation(Callback):
    """Times every epoch but the first, each right after a pass of the bare loop, so that both see the same machine.

    An epoch lasts until the next one starts, because the `Forecaster`'s own hooks run after those of callbacks.
    """

    def __init__(self, bare: Loop) -> None:
        self.bare, self.start = bare, 0.0
        self.passes: list[float] = []
        self.epochs: list[float] = []

    def on_train_start(self, trainer: Trainer, *_: object) -> None:
        self.bare.optimize_like(trainer.optimizers[0])

    def on_train_epoch_start(self, trainer: Trainer, *_: object) -> None:
        self.on_train_end()
        if trainer.current_epoch:
            self.passes.append(seconds_of(self.bare.train))
            self.start = time.perf_counter()

    def on_train_end(self, *_: object) -> None:
        if self.passes:
            self.epochs.append(time.perf_counter() - self.start)


def command_seconds(*arguments: object) -> float:
    clear_cache()  # A command finds no graph prepared.
    start = time.perf_counter()
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    if result.exit_code:
        raise RuntimeError(result.output)
    return time.perf_counter() - start


def command_row(name: str, data: GraphSeries, size: int) -> Row:
    """`fit` trains for one epoch on all but the last two horizons, which are one window each to validate and test."""
    with tempfile.TemporaryDirectory() as folder:
        series, graph, model, out = (Path(folder, file) for file in ("x.npy", "graph.npz", "m.safetensors", "y.csv"))
        np.save(series, data.values)
        np.savez(graph, edge_index=data.edge_index, edge_weight=data.edge_weight)
        reading = series, "--graph", graph, "--start", START, "--step", STEP
        split = "--split", 1 - 2 * STEPS / len(data), STEPS / len(data)
        recipe = "--epochs", 1, "--batch-size", size, "--no-context", *split
        return {
            "fit command": command_seconds("fit", *reading, *recipe, "--model", name, "--out", model),
            "predict command": command_seconds("predict", model, *reading, "--out", out),
        }


def measured_row(case: Case, epoch_seconds: float, rounds: int) -> Row:
    """Seconds per batch, but for the whole commands."""
    torch.manual_seed(0)
    name, size, graph = case.model, BATCHES[case.nodes], GRAPHS[case.nodes]

    def length(batches: int) -> int:
        return batches * size + 2 * STEPS - 1

    data = random_series((length(MAX_BATCHES) + 2 * STEPS, case.nodes, 1), *load_graph(graph, case.nodes)[1:])
    bare = module_loop(build_model(name, data), data[: length(MAX_BATCHES)], size)
    bare.infer(1)  # Prepares the graph.
    step = seconds_of(partial(bare.train, 1))
    if step < SLOW_SECONDS:
        step = seconds_of(partial(bare.train, 1))
    count, rounds = min(MAX_BATCHES, max(1, round(epoch_seconds / step))), rounds if step < SLOW_SECONDS else 1
    train, timer = data[: length(count)], Alternation(bare)
    del bare.batches[count:]

    with redirect_stdout(io.StringIO()):  # The progress bar stays on, as it is by default.
        forecaster = Forecaster(name, context=False).fit(
            train, max_epochs=1 + rounds, batch_size=size, callbacks=[timer]
        )
    snapshots = snapshot_loop(name, train, size)
    snapshots.optimize_like(bare.optimizer)
    snapshots.infer(1)
    inference = medians(bare.infer, snapshots.infer, partial(forecaster.evaluate, train), rounds=rounds)
    seconds = {
        "module": statistics.median(timer.passes),
        "snapshot": medians(snapshots.train, rounds=rounds)[0],
        "epoch": statistics.median(timer.epochs),
        **dict(zip(["inference module", "inference snapshot", "evaluate"], inference, strict=True)),
    }
    overhead = statistics.median(epoch / steps for epoch, steps in zip(timer.epochs, timer.passes, strict=True)) - 1
    row = {"batch": size, "batches": count, "rounds": rounds} | {way: total / count for way, total in seconds.items()}
    row |= {"overhead %": 100 * overhead} | command_row(name, data[: length(count) + 2 * STEPS], size)
    return row | {"note": "; ".join(stand_in_notes(graph, case.nodes))}


def main() -> None:
    parser = case_parser(__doc__, CASES)
    parser.add_argument("--epoch-seconds", type=float, default=0.25, help="how long an epoch should about take")
    parser.add_argument("--rounds", type=int, default=3, help="how many epochs are timed, if a step is under 1 s")
    arguments = parser.parse_args()
    effort = arguments.epoch_seconds, arguments.rounds
    run(CASES, lambda case: in_fresh_process(partial(measured_row, case, *effort)), arguments)


if __name__ == "__main__":
    main()
