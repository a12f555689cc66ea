"""The device kernels and bytes of a training step on the CUDA dispatch path, counted without a GPU.

A step is the forward pass, an L1 loss and the backward pass, in float32 and training mode, without the optimizer and
without recomputation. Our models read their prepared graph and get `y` for teacher forcing, which the dense baselines
lack. `benchmarks.kernel_counter` states what counts as a kernel.
"""

import argparse
import csv
import warnings
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch.nn.functional import l1_loss

from benchmarks.contenders import WORKS, Work, our_model
from benchmarks.graphs import nearest_neighbour_graph
from benchmarks.kernel_counter import CompiledGraph, Launch, count_kernels
from benchmarks.task import Contender, Task
from pyg_st_ext.models.base import ForecastModel
from pyg_st_ext.ops.compilation import use_compilation
from pyg_st_ext.ops.recompute import use_recompute

NODE_COUNT = 207
BATCH_SIZE = 64
VARIANTS = ("eager", "compiled", "dense")
# The first work of each built-in model, which has the sizes of its dense baseline.
MODEL_WORKS: dict[str, Work] = {}
for _work in WORKS.values():
    if isinstance(_work.ours, partial) and _work.ours.func is our_model:
        MODEL_WORKS.setdefault(_work.ours.args[0], _work)


class StepCount(NamedTuple):
    launches: list[Launch]
    graphs: list[CompiledGraph]

    @property
    def kernel_count(self) -> int:
        return len(self.launches)

    @property
    def byte_count(self) -> int:
        return sum(launch.byte_count for launch in self.launches)


def get_variants(model_name: str) -> list[str]:
    return [variant for variant in VARIANTS if variant != "dense" or "dense" in MODEL_WORKS[model_name].peers]


def build_contender(model_name: str, variant: str) -> Contender:
    work = MODEL_WORKS[model_name]
    torch.manual_seed(0)
    task = Task(torch.randn(BATCH_SIZE, work.steps, NODE_COUNT, work.channels), *nearest_neighbour_graph(NODE_COUNT))
    if variant == "dense":
        return work.peers["dense"](task)
    model = cast(ForecastModel, work.ours(task)[0])
    y = torch.randn(BATCH_SIZE, model.horizon, NODE_COUNT, model.out_channels)
    return model, partial(model, task.x, calendar=task.calendar() if model.uses_calendar else None, y=y)


def count_step(model_name: str, variant: str) -> StepCount:
    """Count the second step. The first prepares the graph and compiles."""
    model, forward = build_contender(model_name, variant)
    model.train()
    with (
        count_kernels() as counter,
        use_compilation(variant == "compiled"),
        use_recompute(False),
        warnings.catch_warnings(),
    ):
        # The eager fallback must not be counted as the compiled path.
        warnings.filterwarnings("error", ".* runs without compilation")
        forecast = forward()
        target = torch.zeros(forecast.shape)
        l1_loss(forecast, target).backward()
        model.zero_grad()
        counter.reset_counts()
        l1_loss(forward(), target).backward()
    return StepCount(counter.launches, counter.graphs)


def print_kernels(count: StepCount) -> None:
    byte_counts: Counter[str] = Counter()
    for launch in count.launches:
        byte_counts[launch.name] += launch.byte_count
    for name, frequency in Counter(launch.name for launch in count.launches).most_common():
        print(f"  {frequency:6} x {byte_counts[name] / 1e6:10.1f} MB  {name}")
    for graph in count.graphs:
        print(f"  graph {graph.name}: {len(graph.schedule)} kernels or custom operators, {graph.call_count} calls")
        for launch in graph.schedule:
            print(f"    {launch.byte_count / 1e6:10.1f} MB  {launch.name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODEL_WORKS, default=list(MODEL_WORKS), metavar="MODEL")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--verbose", action="store_true", help="list the kernels by frequency and by compiled graph")
    parser.add_argument("--out", type=Path, help="a CSV file, in which the counted rows are replaced")
    arguments = parser.parse_args()
    rows = read_counts(arguments.out) if arguments.out and arguments.out.exists() else {}
    for model_name in arguments.models:
        for variant in filter(arguments.variants.__contains__, get_variants(model_name)):
            count = count_step(model_name, variant)
            note = "  (no compiled region)" if variant == "compiled" and not count.graphs else ""
            summary = f"{count.kernel_count:6} kernels {count.byte_count / 1e9:8.2f} GB"
            print(f"{model_name:11} {variant:9}{summary}{note}", flush=True)
            if arguments.verbose:
                print_kernels(count)
            rows[model_name, variant] = count.kernel_count, count.byte_count
            if arguments.out:
                write_counts(arguments.out, rows)


def read_counts(path: Path) -> dict[tuple[str, str], tuple[int, int]]:
    """Return the kernels and bytes by model and variant."""
    rows = csv.DictReader(path.read_text().splitlines())
    return {(row["model"], row["variant"]): (int(row["kernels"]), int(row["bytes"])) for row in rows}


def write_counts(path: Path, rows: dict[tuple[str, str], tuple[int, int]]) -> None:
    lines = [("model", "variant", "kernels", "bytes"), *((*key, *counts) for key, counts in sorted(rows.items()))]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))


if __name__ == "__main__":
    main()
