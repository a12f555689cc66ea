"""Compare training on partitions with training on the whole graph: `python -m benchmarks.partitions`.

It reads `$PYG_ST_DATA`. Both runs of a model see the same number of node-samples, one window per step.
"""

import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from lightning import Callback
from torch import Tensor

from benchmarks.graphs import nearest_neighbour_graph
from benchmarks.processes import PeakMemory, in_fresh_process
from benchmarks.runner import Row, case_parser, run
from benchmarks.signals import load_pems_11160_series
from pyg_st_ext import Forecaster, GraphSeries

STEPS_PER_DAY = 288
TEST_STRIDE = 12
# The number of whole-graph windows that each run trains on.
SAMPLE_COUNT = 200
# Narrow models, so that a run takes minutes on one core. The case at a million nodes has the default width.
MODELS = {
    "gcrn": {"hidden_channels": 16},
    "dcrnn": {"hidden_channels": 16, "num_layers": 1},
    "astgcn": {"hidden_channels": 16},
}
OPTIONS = {"seed": 0, "max_epochs": 1, "enable_progress_bar": False}


class Case(NamedTuple):
    model: str
    nodes: int
    partitions: int


CASES = [Case(model, 11_160, count) for model in MODELS for count in (1, 8)]
CASES += [Case("dcrnn", 1_000_000, 16)]


class ActivationCounter(Callback):
    """Records the most bytes that a training step saves for its backward pass."""

    def __init__(self) -> None:
        self.max_bytes = 0
        self.storages: dict[int, int] = {}
        self.hooks = ExitStack()

    def on_train_batch_start(self, *_: object) -> None:
        self.storages.clear()
        self.hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(self.record_tensor, lambda tensor: tensor))

    def on_before_backward(self, *_: object) -> None:
        self.hooks.close()
        self.max_bytes = max(self.max_bytes, sum(self.storages.values()))

    def record_tensor(self, tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            self.storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()


def measure_accuracy(case: Case) -> Row:
    """Train on days 1 to 4, and score every 12th window of day 5."""
    data = load_pems_11160_series()
    train, test = data[: 4 * STEPS_PER_DAY], data.until(5 * STEPS_PER_DAY).since(4 * STEPS_PER_DAY)
    counter = ActivationCounter()
    step_count = SAMPLE_COUNT * case.partitions
    forecaster = Forecaster(case.model, **MODELS[case.model]).fit(
        train,
        batch_size=1,
        num_partitions=case.partitions,
        limit_train_batches=step_count,
        callbacks=[counter],
        **OPTIONS,
    )
    errors = [(rows.forecast - rows.actual).abs().mean() for rows in forecaster.iterate_backtest(test, TEST_STRIDE)]
    return {"steps": step_count, "MAE": float(np.mean(errors)), "activation GB": counter.max_bytes / 1e9}


def measure_memory(case: Case) -> Row:
    """Take 3 steps on a memory-mapped series, and validate one window. `peak GB` is the process's."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "values.npy")
        np.save(path, np.random.default_rng(0).standard_normal((72, case.nodes), dtype=np.float32))
        data = GraphSeries(np.load(path, mmap_mode="r"), *nearest_neighbour_graph(case.nodes))
        memory = PeakMemory()
        Forecaster(case.model).fit(
            data[:60], data.since(60), num_partitions=case.partitions, limit_train_batches=3, **OPTIONS
        )
        return {"steps": 3, "peak GB": memory.whole()}


def main() -> None:
    def measure_case(case: Case) -> Row:
        return in_fresh_process(partial(measure_accuracy if case.nodes == 11_160 else measure_memory, case))

    run(CASES, measure_case, case_parser(__doc__, CASES).parse_args())


if __name__ == "__main__":
    main()
