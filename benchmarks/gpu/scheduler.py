"""Worker processes build and warm up cases concurrently. While one is timed, all others are suspended.

A worker sends `(kind, value)` and blocks until the reply:

- "idle": the reply is its next case.
- "reserve": the reply comes when the job's device memory is free.
- "lock": the reply comes when all other workers are suspended; "unlock" ends that.
- "row": the result of its case.
- "retry": it ran out of memory. The case runs again with the whole device.
- "exit": it must be replaced.
"""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks.gpu.cases import Case, Job

type Row = dict[str, Any]

POLL_SECONDS = 0.5
START_TIMEOUT = 120


class Worker:
    def __init__(self, context: Any, target: Callable[[Connection], None]) -> None:
        self.connection, remote = context.Pipe()
        self.process = context.Process(target=_run_in_process_group, args=(target, remote))
        self.process.start()
        remote.close()
        self.job: Job | None = None
        self.request: str | None = None
        self.gigabytes = 0.0
        # Since its last reservation or case, without the time that it was blocked or suspended.
        self.active_seconds = 0.0
        self.has_row = False

    def reply(self, value: object = None) -> None:
        self.request = None
        with suppress(OSError):
            self.connection.send(value)

    def send_signal(self, number: int) -> None:
        """To its compiler subprocesses too."""
        with suppress(ProcessLookupError):
            try:
                os.killpg(self.process.pid, number)
            except ProcessLookupError:
                os.kill(self.process.pid, number)


class Scheduler:
    """Runs `jobs` in order in `worker_count` processes of `target`, within `capacity` GB of device memory."""

    def __init__(
        self,
        jobs: Iterable[Job],
        context: Any,
        target: Callable[[Connection], None],
        worker_count: int,
        capacity: float,
        save_row: Callable[[Case, Row], None],
    ) -> None:
        self.pending = deque(jobs)
        self.ranks = {job.case: rank for rank, job in enumerate(self.pending)}
        self.context = context
        self.target = target
        self.worker_count = worker_count
        self.capacity = capacity
        self.save_row = save_row
        self.workers: list[Worker] = []

    def run(self, deadline: float) -> None:
        """Return when all jobs are done, or at `deadline` by `time.monotonic`."""
        try:
            while time.monotonic() < deadline:
                busy_count = sum(worker.job is not None for worker in self.workers)
                if not (self.pending or busy_count):
                    return
                while len(self.workers) < min(self.worker_count, busy_count + len(self.pending)):
                    self.workers.append(Worker(self.context, self.target))
                self._receive_messages([worker for worker in self.workers if worker.request is None])
                self._time_ready_workers(deadline)
                self._assign_jobs()
                self._reserve_memory()
        finally:
            for worker in self.workers:
                worker.send_signal(signal.SIGKILL)
            for worker in self.workers:
                worker.process.join()

    def _receive_messages(self, workers: list[Worker]) -> None:
        start = time.monotonic()
        readable = wait([worker.connection for worker in workers], POLL_SECONDS)
        elapsed = time.monotonic() - start
        for worker in workers:
            worker.active_seconds += elapsed
            timeout = worker.job.timeout if worker.job else START_TIMEOUT
            if worker.connection in readable:
                self._handle_message(worker)
            elif worker.active_seconds > timeout:
                self._remove_worker(worker, f"timeout after {timeout:g} s")

    def _handle_message(self, worker: Worker) -> None:
        try:
            kind, value = worker.connection.recv()
        except (EOFError, OSError):
            self._remove_worker(worker, "its process ended")
            return
        job = worker.job
        worker.request = kind
        if kind == "idle":
            worker.job = None
            worker.gigabytes = 0
        elif kind == "row" and job:
            worker.has_row = True
            self.save_row(job.case, value)
            worker.reply()
        elif kind == "retry" and job:
            if worker.gigabytes < self.capacity and job.gigabytes < self.capacity:
                self.pending.appendleft(job._replace(gigabytes=self.capacity))
                self._remove_worker(worker)
            else:
                worker.reply()
        elif kind == "exit":
            self._remove_worker(worker)

    def _remove_worker(self, worker: Worker, failure: str | None = None) -> None:
        worker.send_signal(signal.SIGKILL)
        # Its device memory is free only after this.
        worker.process.join()
        worker.connection.close()
        self.workers.remove(worker)
        # Another's case may have left no memory for a new CUDA context.
        if failure and worker.job is None and not any(other.job for other in self.workers):
            raise RuntimeError(f"A worker failed before its case: {failure}.")
        if failure and worker.job and not worker.has_row:
            self.save_row(worker.job.case, {"note": f"failed: {failure}"})

    def _assign_jobs(self) -> None:
        for worker in self.workers:
            if worker.request == "idle" and self.pending:
                worker.job = self.pending.popleft()
                worker.active_seconds = 0
                worker.has_row = False
                worker.reply(worker.job.case)

    def _reserve_memory(self) -> None:
        """First fit, but a job does not overtake one of an earlier stage, which could otherwise starve."""
        waiting = [(worker.job, worker) for worker in self.workers if worker.job and worker.request == "reserve"]
        blocked_stage = None
        for job, worker in sorted(waiting, key=lambda pair: self.ranks[pair[0].case]):
            if blocked_stage not in (None, job.stage):
                return
            gigabytes = min(job.gigabytes, self.capacity)
            if gigabytes + sum(other.gigabytes for other in self.workers) > self.capacity:
                blocked_stage = job.stage
                continue
            worker.gigabytes = gigabytes
            worker.active_seconds = 0
            worker.reply()

    def _time_ready_workers(self, deadline: float) -> None:
        ready = [worker for worker in self.workers if worker.request == "lock"]
        if not ready:
            return
        running = [worker for worker in self.workers if worker.request is None]
        for worker in running:
            worker.send_signal(signal.SIGSTOP)
        for worker in ready:
            worker.reply()
            while worker in self.workers and worker.request is None:
                if time.monotonic() > deadline:
                    return
                self._receive_messages([worker])
        for worker in running:
            worker.send_signal(signal.SIGCONT)
        for worker in ready:
            if worker.request == "unlock":
                worker.reply()


def _run_in_process_group(target: Callable[[Connection], None], connection: Connection) -> None:
    os.setpgid(0, 0)
    target(connection)
