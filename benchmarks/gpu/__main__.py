"""Time training steps on a GPU beside the peers, most important first. Rows that `--out` already has are skipped."""

import argparse
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.gpu.cases import FULL_RUN, PRECISIONS, Case, Job, is_peer, list_jobs
from benchmarks.gpu.launching import describe_device, serve_cases
from benchmarks.gpu.results import ResultFile
from benchmarks.gpu.scheduler import Row, Scheduler
from benchmarks.gpu.tables import format_targets, group_rows

MAX_WORKERS = 14
# A worker's CUDA context and libraries.
CONTEXT_GIGABYTES = 0.8
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "4",
    # Otherwise `torch.cuda.is_available` initializes the driver, which a forked process cannot use.
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="+", help=f"models, drop-in layers and so on; by default all but {FULL_RUN}")
    add("--nodes", nargs="+", type=int)
    add("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="the first takes precedence")
    add("--implementations", nargs="+", help="exact names, or 'ours' or 'peers'")
    add("--max-stage", type=int, help="run only the stages up to this one")
    add("--redo", nargs="+", choices=["failed", "ours", "peers"], default=[], help="rows to measure again")
    add("--seconds", type=float, default=360, help="the deadline; unfinished cases get no row")
    add("--workers", type=int, default=max(1, min(MAX_WORKERS, (os.cpu_count() or 1) - 2)))
    add("--device", choices=["cuda", "cpu"], default="cuda", help="the CPU only checks this program, on tiny sizes")
    add("--out", type=Path, help="the CSV file to resume and extend")
    add("--profile", type=Path, metavar="DIRECTORY", help="append each Forecaster step's top kernels to profile.txt")
    add("--no-kernel-counts", action="store_true", help="each count costs a new worker process")
    add("--list", action="store_true", help="print the selected cases with their stages, and exit")
    arguments = parser.parse_args()
    jobs = list_jobs(arguments.precisions, arguments.device)
    choices: dict[str, set[Any]] = {
        "cases": {job.case.name for job in jobs},
        "nodes": {job.case.nodes for job in jobs},
        "implementations": {job.case.implementation for job in jobs} | {"ours", "peers"},
    }
    for option, known in choices.items():
        if unknown := set(getattr(arguments, option) or ()) - known:
            parser.error(f"unknown --{option} {sorted(unknown)}; choose from {sorted(known)}")
    if arguments.workers < 1:
        parser.error(f"--workers must be at least 1, got {arguments.workers}")
    return arguments


def get_side(case: Case) -> str:
    return "peers" if is_peer(case.implementation) else "ours"


def is_selected(job: Job, arguments: argparse.Namespace) -> bool:
    case = job.case
    return (
        (case.name in arguments.cases if arguments.cases else case.name != FULL_RUN)
        and (not arguments.nodes or case.nodes in arguments.nodes)
        and (
            not arguments.implementations or bool({case.implementation, get_side(case)} & {*arguments.implementations})
        )
        and (arguments.max_stage is None or job.stage <= arguments.max_stage)
    )


def is_pending(case: Case, row: Row | None, redo: list[str]) -> bool:
    if row is None or get_side(case) in redo:
        return True
    return "failed" in redo and any(word in row["note"] for word in ("failed:", "warning:", "not installed", "busy"))


def create_context(device: str) -> tuple[Any, str, float]:
    """Return a multiprocessing context whose processes can use `device`, the device's name and its free GB."""

    def probe_context(context: Any) -> tuple[Any, str, float]:
        with ProcessPoolExecutor(1, context) as executor:
            return context, *executor.submit(describe_device, device).result()

    multiprocessing.set_forkserver_preload(["benchmarks.gpu.worker"])
    try:
        return probe_context(multiprocessing.get_context("forkserver"))
    except (RuntimeError, OSError, EOFError) as error:
        print(f"A forked worker cannot use {device} ({error!r}), so each worker imports torch itself.", flush=True)
        return probe_context(multiprocessing.get_context("spawn"))


def main() -> None:
    start = time.monotonic()
    arguments = parse_arguments()
    jobs = [job for job in list_jobs(arguments.precisions, arguments.device) if is_selected(job, arguments)]
    if arguments.list:
        print("\n".join(" | ".join(map(str, (job.stage, *job.case))) for job in jobs))
        return
    for name, value in (ENVIRONMENT | ({"TRITON_INTERPRET": "1"} if arguments.device == "cpu" else {})).items():
        os.environ.setdefault(name, value)
    for directory in filter(None, (arguments.profile, arguments.out and arguments.out.parent)):
        directory.mkdir(parents=True, exist_ok=True)
    # The scheduler must end its workers, some of which may be suspended.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    context, device, free_gigabytes = create_context(arguments.device)
    results = ResultFile(arguments.out)
    jobs = [job for job in jobs if is_pending(job.case, results.rows.get((job.case, device)), arguments.redo)]
    print(f"{len(jobs)} cases to measure on {device}", flush=True)
    notes: dict[Case, str] = {}

    def save_row(case: Case, row: Row) -> None:
        results.save_row(case, device, row)
        label = " | ".join(map(str, case))
        if notes.get(case) != row["note"]:
            print(f"{time.monotonic() - start:5.0f} s  {label} | {row.get('ms', '-')} ms  {row['note']}", flush=True)
        notes[case] = row["note"]
        if "traceback" in row:
            print(row["traceback"], file=sys.stderr, flush=True)
        if "profile" in row:
            with (arguments.profile / "profile.txt").open("a", encoding="utf-8") as file:
                file.write(f"{label} | {row['ms']} ms\n{row['profile']}\n\n")

    # On a small GPU, the contexts take at most a quarter of the memory.
    worker_count = max(1, min(arguments.workers, int(free_gigabytes / 4 / CONTEXT_GIGABYTES)))
    capacity = free_gigabytes - (worker_count - 1) * CONTEXT_GIGABYTES
    options: dict[str, Any] = {
        "count_kernels": not arguments.no_kernel_counts,
        "list_kernels": arguments.profile is not None,
    }
    target = partial(serve_cases, device=arguments.device, capacity=capacity, **options)
    Scheduler(jobs, context, target, worker_count, capacity, save_row).run(start + arguments.seconds)
    print(*format_targets(group_rows(results)[device], list_all=True))
    failed = [case for case, note in notes.items() if note.startswith("failed")]
    print(f"{len(notes)} of {len(jobs)} cases ran, and {len(failed)} failed, in {time.monotonic() - start:.0f} s.")
    if any(not is_peer(case.implementation) for case in failed):
        raise SystemExit("Some of our own cases failed.")


if __name__ == "__main__":
    main()
