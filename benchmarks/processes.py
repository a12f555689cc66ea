"""Fresh processes to measure in, and their memory, which is read from Linux's /proc."""

import multiprocessing
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

# Libraries only: a process that has started torch's threads must not be forked.
PRELOADED = ["torch_geometric", "torch_geometric_temporal", "pandas", "lightning", "numba", "tsl.nn"]
COMMAND = Path(sys.executable).with_name("pyg-st")


def run_program(*command: str | Path) -> None:
    subprocess.run(command, capture_output=True, check=True)


def gigabytes(field: str) -> float:
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


class PeakMemory:
    """This process's peak resident memory, in GB."""

    # Each new measurement resets the kernel's count.
    earlier = 0.0

    def __init__(self) -> None:
        PeakMemory.earlier = self.whole()
        Path("/proc/self/clear_refs").write_text("5")
        self.resident = gigabytes("VmRSS")

    def growth(self) -> float:
        return gigabytes("VmHWM") - self.resident

    def whole(self) -> float:
        return max(self.earlier, gigabytes("VmHWM"))


class Worker:
    """Builds an object in a fresh process, and calls its methods there.

    Once the process has failed or died, `failure` says why, and every call returns None.
    """

    def __init__(self, build: Callable[[], object], start_method: str = "forkserver") -> None:
        multiprocessing.set_forkserver_preload(PRELOADED)
        context = multiprocessing.get_context(start_method)
        self.failure = ""
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(build, theirs), daemon=True)
        self.process.start()
        theirs.close()
        self._answer()

    def call(self, method: str) -> Any:
        if self.failure:
            return None
        with suppress(ConnectionError):
            self.connection.send(method)
        return self._answer()

    def _answer(self) -> Any:
        try:
            answer, self.failure = self.connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            answer, code = None, self.process.exitcode
            self.failure = "killed, probably out of memory" if code == -signal.SIGKILL else f"died with code {code}"
        return answer

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self.connection.close()
        if error:
            self.process.kill()
        self.process.join()


def _serve(build: Callable[[], object], connection: Connection) -> None:
    try:
        served = build()
        connection.send((None, ""))
        while True:
            try:
                method = connection.recv()
            except EOFError:
                return
            connection.send((getattr(served, method)(), ""))
    except Exception as error:
        traceback.print_exc()
        is_memory = isinstance(error, MemoryError) or "allocate memory" in str(error)
        connection.send((None, "out of memory" if is_memory else f"failed: {error!r:.200}"))


def in_fresh_process(measure: Callable[[], dict[str, Any]], start_method: str = "forkserver") -> dict[str, Any]:
    """The row that `measure` returns, or a note on why there is none."""
    with Worker(partial(partial, measure), start_method) as worker:
        return worker.call("__call__") or {"note": worker.failure}
