"""Timing and profiling within a worker. A generator here yields whenever it needs the caller to run one step."""

import gc
import statistics
import time
from collections import Counter
from collections.abc import Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.gpu.scheduler import Row

# A round is several steps without synchronization, as in training.
ROUND_SECONDS, MAX_ROUND_STEPS = 0.04, 10
TIMING_SECONDS, MAX_ROUNDS = 0.15, 4
# Another process's kernels delay a probe by a time slice of about 2 ms.
MAX_PROBE_SECONDS, IDLE_SECONDS, IDLE_TIMEOUT = 0.001, 0.02, 10
TOP_KERNEL_COUNT = 25


class Measurement:
    """One case's row, and its requests to the scheduler."""

    def __init__(self, connection: Connection, device: str, count_kernels: bool, list_kernels: bool) -> None:
        self.connection = connection
        self.device = device
        self.is_cuda = device == "cuda"
        self.count_kernels = count_kernels and self.is_cuda
        self.list_kernels = list_kernels and self.is_cuda
        self.has_profiled = False
        self.row: Row = {}
        self.notes: list[str] = []
        self.initial_bytes = torch.cuda.memory_allocated() if self.is_cuda else 0
        if self.is_cuda:
            torch.cuda.reset_peak_memory_stats()

    def request(self, kind: str, value: object = None) -> Any:
        self.connection.send((kind, value))
        return self.connection.recv()

    def send_row(self) -> None:
        self.request("row", self.row | {"note": "; ".join(dict.fromkeys(self.notes))})

    def read_clock(self) -> float:
        if self.is_cuda:
            torch.cuda.synchronize()
        return time.perf_counter()

    def lock_device(self) -> None:
        gc.collect()
        self.read_clock()
        self.request("lock")
        if self.is_cuda:
            self._wait_until_idle()

    def record_seconds(self, seconds: float) -> None:
        """Also unlock the device."""
        self.request("unlock")
        self.row["ms"] = f"{1000 * seconds:.3f}"
        if self.is_cuda:
            self.row["GB"] = f"{(torch.cuda.max_memory_allocated() - self.initial_bytes) / 1e9:.3f}"

    def time_steps(self) -> Iterator[None]:
        """Record the median over rounds of the time per step. Start it after the warm-up."""
        self.lock_device()
        first = yield from self._time_round(1)
        step_count = max(1, min(MAX_ROUND_STEPS, round(ROUND_SECONDS / first)))
        rounds = [first] if step_count == 1 else []
        while len(rounds) < MAX_ROUNDS and step_count * sum(rounds) < TIMING_SECONDS:
            rounds.append((yield from self._time_round(step_count)))
        if step_count * len(rounds) == 1:
            self.notes.append("one timed step")
        self.record_seconds(statistics.median(rounds))
        if self.count_kernels or self.list_kernels:
            # The timing survives a crash of the profiler.
            self.send_row()
            yield from self._profile_step()

    def _time_round(self, step_count: int) -> Generator[None, None, float]:
        start = self.read_clock()
        for _ in range(step_count):
            yield
        return (self.read_clock() - start) / step_count

    def _wait_until_idle(self) -> None:
        """The kernels that a suspended process has already launched still run."""
        start = last_delay = previous = self.read_clock()
        while previous - last_delay < IDLE_SECONDS:
            torch.zeros(1, device=self.device)
            now = self.read_clock()
            if now - previous > MAX_PROBE_SECONDS:
                last_delay = now
            if now - start > IDLE_TIMEOUT:
                self.notes.append("the device was busy")
                return
            previous = now

    def _profile_step(self) -> Iterator[None]:
        self.has_profiled = True
        # Only device times need the lock. CUPTI takes seconds to start, so it does so before.
        if self.list_kernels:
            with profile(activities=[ProfilerActivity.CUDA]):
                self.read_clock()
            self.lock_device()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            yield
            self.read_clock()
        if self.list_kernels:
            self.request("unlock")
        counts: Counter[str] = Counter()
        microseconds: Counter[str] = Counter()
        for event in profiler.events():
            if event.device_type == DeviceType.CUDA and not event.is_user_annotation:
                counts[event.name] += 1
                microseconds[event.name] += event.time_range.elapsed_us()
        self.row["kernels"] = counts.total() or ""
        if self.list_kernels:
            lines = [f"{microseconds.total() / 1000:9.3f} ms {counts.total():6} × all kernels"]
            for name, total in microseconds.most_common(TOP_KERNEL_COUNT):
                lines.append(f"{total / 1000:9.3f} ms {counts[name]:6} × {name[:200]}")
            self.row["profile"] = "\n".join(lines)
