"""Host code that the kernels share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from pyg_st_ext.ops import compilation
from pyg_st_ext.ops.config import MAX_TRITON_ROW
from pyg_st_ext.ops.sparse import Pattern

# Values that one program holds: 8 for each thread of its 4 warps.
TILE_NUMEL = 1024
MAX_COLUMNS = 128


class TunableKernel:
    """A kernel with several configurations, which give identical results. The first is the default."""

    def __init__(self, kernel: Any, configs: list[triton.Config], key: list[str]) -> None:
        self.kernel = kernel
        self.configs = configs
        self.autotuner = triton.autotune(configs, key, cache_results=True)(kernel)

    def __getitem__(self, grid: Any) -> Callable[..., Any]:
        if compilation.is_autotuning_enabled():
            return self.autotuner[grid]
        return partial(self.kernel[grid], **self.configs[0].all_kwargs())


def launch_kernel(
    kernel: Any, program_count: int | Callable[[dict[str, Any]], int], out: Tensor, /, *arguments: Any, **constants: Any
) -> None:
    """Run `kernel(out, *arguments)`. The grid has one axis, as the others end at 65,535."""
    check_device(out)
    if program_count:
        grid = (program_count,) if isinstance(program_count, int) else lambda meta: (program_count(meta),)
        # Triton launches on the current device and its current stream, whichever holds the tensors.
        with torch.cuda.device_of(out):
            dtype = tl.float64 if out.dtype == torch.float64 else tl.float32
            kernel[grid](out, *arguments, ACC_DTYPE=dtype, **constants)


def check_device(out: Tensor) -> None:
    if not (out.is_cuda or triton.knobs.runtime.interpret):
        raise RuntimeError(f"The Triton kernels need CUDA tensors, or TRITON_INTERPRET=1; got {out.device} tensors.")


def get_column_block_size(columns: int) -> int:
    """Return one of few sizes, since each needs a compilation."""
    return next((size for size in (4, 16, 64) if columns <= size), MAX_COLUMNS)


def get_row_stages(pattern: Pattern) -> list[Tensor]:
    """Row pointers for reducing each row in stages, so that no program iterates over a hub's whole row.

    The first splits the entries into segments of at most `MAX_TRITON_ROW` within a row. Each later one groups the
    results of the one before, and the last has a row per target. Without hubs, that is only the pattern's own.
    """
    return pattern.get_or_compute(build_row_stages, MAX_TRITON_ROW)


def build_row_stages(pattern: Pattern, max_length: int) -> list[Tensor]:
    rowptrs, rowptr = [], pattern.rowptr
    while (rowptr.diff() > max_length).any():
        segments = -(-rowptr.diff() // max_length)
        grouping, row = pad(segments.cumsum(0, dtype=rowptr.dtype), (1, 0)), torch.repeat_interleave(segments)
        starts = rowptr[row] + (torch.arange(len(row), device=row.device) - grouping[row]) * max_length
        rowptrs.append(torch.cat([starts.to(rowptr.dtype), rowptr[-1:]]))
        rowptr = grouping
    return [*rowptrs, rowptr]
