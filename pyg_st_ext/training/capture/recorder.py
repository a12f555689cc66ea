"""The calls to CUDA's graph API, behind an interface that tests also implement for the CPU."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Protocol

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import ScopedSetting
from pyg_st_ext.ops.config import MAX_CAPTURE_MEMORY_FRACTION


class Recorder(Protocol):
    """Holds at most one recording."""

    def warm_up(self) -> AbstractContextManager[None]:
        """Return the context for an eager step that precedes a recording."""

    def fits_in_memory(self) -> bool:
        """Whether a recording of the latest warm-up step leaves enough memory for eager steps."""

    def forbid_synchronization(self) -> AbstractContextManager[None]:
        """Return a context in which synchronizing with the host raises an error."""

    def record(self, function: Callable[[], list[Tensor]]) -> None:
        """Record `function`, which may or may not take effect. Each replay overwrites the tensors that it returns."""

    def replay(self) -> None: ...

    def release(self) -> None: ...


# Replaces the CUDA recorder, on any device.
recorder_setting = ScopedSetting[Callable[[], Recorder] | None]("recorder", None)
# torch's allocators may still refer to a graph whose capture did not end.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


def can_record(device: torch.device) -> bool:
    return device.type == "cuda" or recorder_setting.get() is not None


def create_recorder(device: torch.device) -> Recorder:
    factory = recorder_setting.get()
    return CudaRecorder(device) if factory is None else factory()


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        # One stream per graph, because destroying a graph may free the cuBLAS workspace of its stream.
        self.stream = torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None
        self.step_bytes = 0

    @contextmanager
    def warm_up(self) -> Iterator[None]:
        # The growth of an empty cache measures the step without resetting the user's peak statistics.
        torch.cuda.empty_cache()
        reserved_bytes = torch.cuda.memory_reserved(self.device)
        with self._use_side_stream():
            yield
        self.step_bytes = torch.cuda.memory_reserved(self.device) - reserved_bytes

    def fits_in_memory(self) -> bool:
        torch.cuda.empty_cache()
        return self.step_bytes <= MAX_CAPTURE_MEMORY_FRACTION * torch.cuda.mem_get_info(self.device)[0]

    @contextmanager
    def forbid_synchronization(self) -> Iterator[None]:
        previous = torch.cuda.get_sync_debug_mode()
        _set_sync_debug_mode(2)
        try:
            yield
        finally:
            _set_sync_debug_mode(previous)

    def record(self, function: Callable[[], list[Tensor]]) -> None:
        torch.cuda.synchronize(self.device)
        torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        pool = torch.cuda.graph_pool_handle()
        # Unlike `torch.cuda.graph`, this restores the current stream if the capture cannot end.
        with self._use_side_stream(), _disable_garbage_collection():
            # The generator's state must not become inference tensors, which later captures could not write.
            with torch.inference_mode(False):
                # The default mode would make calls in other threads fail, such as a `DataLoader`'s pinning.
                graph.capture_begin(pool=pool, capture_error_mode="relaxed")
            try:
                function()
            finally:
                self._end_capture(graph, pool)
        self.graph = graph

    def replay(self) -> None:
        assert self.graph is not None
        self.graph.replay()

    def release(self) -> None:
        torch.cuda.synchronize(self.device)
        self.graph = None
        torch.cuda.empty_cache()

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
                yield
        finally:
            current.wait_stream(self.stream)

    def _end_capture(self, graph: torch.cuda.CUDAGraph, pool: tuple[int, int]) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # An invalidated capture leaves the allocator and the generator in capture mode.
            _failed_graphs.append(graph)
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.stream.device_index, pool)
                torch._C._cuda_releasePool(self.stream.device_index, pool)
            # Only the end of a valid capture resets the generator.
            scratch = torch.empty((), device=self.device)
            valid_graph = torch.cuda.CUDAGraph()
            valid_graph.capture_begin(capture_error_mode="relaxed")
            scratch.zero_()
            valid_graph.capture_end()
            raise


def _set_sync_debug_mode(mode: int) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls the mode a prototype.
        torch.cuda.set_sync_debug_mode(mode)


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable graph would invalidate the running capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
