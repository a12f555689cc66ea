"""A worker process: it measures the cases that the scheduler sends. The fork server preloads this module."""

import gc
import re
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from benchmarks.gpu.cases import COMPILED, DEFAULT, DROP_IN, EPOCH, FORECASTER, FULL_RUN, MODULE, SMALL, Case
from benchmarks.gpu.fitting import measure_fit_step, measure_pems08
from benchmarks.gpu.steps import UnsupportedCase, import_pygt, measure_step
from benchmarks.gpu.timing import Measurement

FALLBACK_WARNING = re.compile(r"captur|CUDA graph|cuda_graph|compil|eager|fall(s|ing)? ?back", re.IGNORECASE)
MEMORY_ERROR = re.compile(r"out of memory|ALLOC_FAILED")
MAX_LEAKED_BYTES = 2**29

# A broken PyG-T fails its own cases only.
with suppress(Exception):
    import_pygt()


def run_worker(connection: Connection, device: str, capacity: float, count_kernels: bool, list_kernels: bool) -> None:
    # Collections then skip the imported modules.
    gc.freeze()
    if device == "cuda":
        _initialize_cuda(capacity)
    while True:
        connection.send(("idle", None))
        case: Case = connection.recv()
        is_fit_step = case.implementation.startswith(FORECASTER) and case.name not in (EPOCH, FULL_RUN)
        is_counted = case.nodes == SMALL and (is_fit_step or case.implementation in (MODULE, DROP_IN))
        measurement = Measurement(connection, device, count_kernels and is_counted, list_kernels and is_fit_step)
        is_reusable = measure_case(case, measurement)
        # After a profile, CUPTI slows down every launch of the process. After a compilation, it autotunes kernels.
        has_side_effects = measurement.has_profiled or case.implementation in (COMPILED, DEFAULT)
        if not is_reusable or has_side_effects or not _release_memory(measurement):
            measurement.request("exit")


def set_precision(precision: str) -> None:
    """Under autocast, the operators that remain in float32 use TF32."""
    torch.set_float32_matmul_precision("highest" if precision == "float32" else "high")
    torch.backends.cudnn.allow_tf32 = precision != "float32"


def _initialize_cuda(capacity: float) -> None:
    # Load cuBLAS before any memory is reserved.
    torch.ones(8, 8, device="cuda") @ torch.ones(8, 8, device="cuda")
    total_bytes = torch.cuda.mem_get_info()[1]
    # Checkpointing depends on the free memory. A case must plan as if no other were warming up.
    torch.cuda.mem_get_info = lambda device=None: (int(capacity * 1e9) - torch.cuda.memory_reserved(), total_bytes)


def measure_case(case: Case, measurement: Measurement) -> bool:
    """Send the row, and return whether the process is fit for another case."""
    measure: Callable[[Case, Measurement], None] = measure_step
    if case.implementation.startswith(FORECASTER):
        measure = measure_pems08 if case.name in (EPOCH, FULL_RUN) else measure_fit_step

    def record_warning(message: Warning | str, category: type[Warning], *_: Any) -> None:
        if not issubclass(category, DeprecationWarning | FutureWarning) and FALLBACK_WARNING.search(str(message)):
            measurement.notes.append(f"warning: {_shorten_message(message)}")

    set_precision(case.precision)
    torch.manual_seed(0)
    initial_oom_count = _count_oom_errors(measurement)
    is_reusable = True
    is_out_of_memory = False
    with warnings.catch_warnings(action="default"):
        warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        warnings.showwarning = record_warning  # type: ignore[assignment]
        try:
            measure(case, measurement)
        except UnsupportedCase as reason:
            measurement.notes.append(str(reason))
        except Exception as error:
            is_reusable = False
            is_out_of_memory = bool(MEMORY_ERROR.search(str(error)))
            if is_out_of_memory:
                measurement.notes.insert(0, "out of memory")
            else:
                measurement.notes.insert(0, f"failed: {type(error).__name__}: {_shorten_message(error)}")
                measurement.row["traceback"] = traceback.format_exc()
    # A caught error counts too: it may have disabled a capture, or a cuDNN algorithm.
    if is_out_of_memory or (is_reusable and _count_oom_errors(measurement) > initial_oom_count):
        measurement.request("retry")
    measurement.send_row()
    # A fallback is reported once per process, and may leave its state behind.
    return is_reusable and not any(note.startswith("warning") for note in measurement.notes)


def _release_memory(measurement: Measurement) -> bool:
    gc.collect()
    if not measurement.is_cuda:
        return True
    torch.cuda.synchronize()
    # Each stream keeps a workspace, which would pin a large cached block.
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() < MAX_LEAKED_BYTES


def _count_oom_errors(measurement: Measurement) -> int:
    return torch.cuda.memory_stats().get("num_ooms", 0) if measurement.is_cuda else 0


def _shorten_message(message: object) -> str:
    return " ".join(str(message).split())[:300]
