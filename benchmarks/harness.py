"""Timing several sides fairly."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch

from benchmarks.processes import PeakMemory, Worker
from benchmarks.task import Contender
from pyg_st_ext import ops

MIN_ROUNDS, MAX_ROUNDS = 3, 15
# A side with a slower step is timed once.
SLOW_SECONDS = 4
# Lets the other side's threads stop spinning.
PAUSE = 0.02
# What the columns of each time in a `Result` start with.
PREFIXES = {"": "training", "inference ": "inference"}


class Side(NamedTuple):
    """With `recompute`, it is forced to recompute its activations, and only its training is timed."""

    build: Callable[[], Contender]
    recompute: bool = False


class Budget(NamedTuple):
    """The seconds after which no further round starts."""

    training: float = 3
    inference: float = 1


class Result(NamedTuple):
    """Median seconds, and the growth of the peak memory in training. None where the side failed."""

    training: float | None
    inference: float | None
    gigabytes: float | None
    failure: str


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def medians(*sides: Callable[[], object], rounds: int) -> list[float]:
    """The seconds of calls that take turns in this process."""
    return list(map(statistics.median, zip(*([*map(seconds_of, sides)] for _ in range(rounds)), strict=True)))


def recomputation(forced: bool) -> AbstractContextManager[object]:
    return ops.use_recompute(True) if forced else nullcontext()


def warm_up_allocator() -> None:
    """Free a block of almost 32 MB, which raises glibc's mmap threshold to where any long run has it."""
    torch.empty(2**25 - 2**14, dtype=torch.uint8)


class Stepper:
    """Takes one side's steps, and returns their seconds."""

    def __init__(self, side: Side) -> None:
        torch.manual_seed(0)
        warm_up_allocator()
        self.module, self.forward = side.build()
        self.recompute, self.optimizer = side.recompute, torch.optim.Adam(self.module.parameters())
        self.memory = PeakMemory()

    def train(self, with_optimizer: bool = False) -> float:
        """Adam's step is always taken, for its memory."""
        self.module.train()
        self.optimizer.zero_grad()
        with recomputation(self.recompute):
            seconds = seconds_of(lambda: (self.forward() - 1).abs().mean().backward())
        update = seconds_of(self.optimizer.step)
        return seconds + update if with_optimizer else seconds

    @torch.no_grad()
    def infer(self) -> float:
        self.module.eval()
        return seconds_of(self.forward)

    def growth(self) -> float:
        return self.memory.growth()


def take_turns(workers: list[Worker], method: str, budget: float, slow: set[Worker]) -> dict[Worker, float]:
    """The median seconds of each worker that lasts. Those in `slow`, or found to be, take one turn and no warm-up."""
    for worker in workers:
        if worker not in slow:
            worker.call(method)
    seconds: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for done in range(1, MAX_ROUNDS + 1):
        for worker in workers:
            time.sleep(PAUSE)
            seconds[worker].append(worker.call(method))
        # Judged after the warm-up, which also compiles and prepares the graph.
        slow.update(worker for worker in workers if done == 1 and (seconds[worker][0] or 0) > SLOW_SECONDS)
        workers = [worker for worker in workers if not worker.failure and worker not in slow]
        if done >= MIN_ROUNDS and sum(sum(seconds[worker]) + done * PAUSE for worker in workers) > budget:
            break
    return {worker: statistics.median(turns) for worker, turns in seconds.items() if not worker.failure}


def measure(sides: dict[str, Side], budget: Budget) -> dict[str, Result]:
    """The sides take turns, each in its own process: first at training, then at inference."""
    with ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(partial(Stepper, side))) for name, side in sides.items()}
        slow: set[Worker] = set()
        training = take_turns(list(workers.values()), "train", budget.training, slow)
        memory = {worker: worker.call("growth") for worker in training}
        inferring = [worker for name, worker in workers.items() if not sides[name].recompute]
        inference = take_turns(inferring, "infer", budget.inference, slow)
    return {
        name: Result(training.get(worker), inference.get(worker), memory.get(worker), worker.failure)
        for name, worker in workers.items()
    }


def ratio(theirs: float | None, ours: float | None) -> float | None:
    return theirs / ours if theirs and ours else None


def failures(results: dict[str, Result]) -> list[str]:
    return [f"{name}: {result.failure}" for name, result in results.items() if result.failure]
