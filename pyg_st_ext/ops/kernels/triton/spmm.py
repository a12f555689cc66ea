"""SpMM on tiles or on a CSR matrix, with one matrix or several stacked ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.kernels.triton.launching import TILE_NUMEL, get_column_block_size, get_row_stages, launch_kernel
from pyg_st_ext.ops.kernels.triton.layout import get_layout_constants, get_strided_samples, locate_features
from pyg_st_ext.ops.kernels.triton.tiled import launch_tiled_spmm
from pyg_st_ext.ops.modes import get_accumulation_dtype
from pyg_st_ext.ops.sparse import SparseMatrix

# Without an explicit limit, ptxas spills a few registers to reach a higher occupancy.
MAX_REGISTERS = 255


def tiled(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    return stacked_tiled(matrix, x.unsqueeze(-2), transpose, 1).squeeze(-2).detach()


def csr(matrix: SparseMatrix, x: Tensor, transpose: bool) -> Tensor:
    return stacked_csr(matrix, x.unsqueeze(-2), transpose, 1).squeeze(-2).detach()


def stacked_tiled(matrix: SparseMatrix, x: Tensor, transpose: bool, num_terms: int) -> Tensor:
    in_terms, out_terms = (num_terms, 1) if transpose else (1, num_terms)
    rows = matrix.pattern.num_sources if transpose else matrix.pattern.num_targets
    out = _allocate_output(x, rows, in_terms, out_terms, x.dtype)
    launch_tiled_spmm(out, matrix, x, transpose, in_terms, out_terms)
    return out


def stacked_csr(matrix: SparseMatrix, x: Tensor, transpose: bool, num_terms: int) -> Tensor:
    in_terms, out_terms = (num_terms, 1) if transpose else (1, num_terms)
    pattern = matrix.pattern.transposed if transpose else matrix.pattern
    first, *later = get_row_stages(pattern)
    entries = pattern.source, matrix.pattern.by_source if transpose else None, matrix.weight
    if not later:
        return _launch_stage(first, x, x.dtype, in_terms, out_terms, *entries)
    segments = _launch_stage(first, x, get_accumulation_dtype(x.dtype), in_terms, 1, *entries)
    return _sum_stages(later, segments, x.dtype, out_terms)


def sum_segments(rowptrs: list[Tensor], segments: Tensor, dtype: torch.dtype) -> Tensor:
    """Run the later stages of a sum, on `[(S,) segments, C]`."""
    return _sum_stages(rowptrs, segments.unsqueeze(-2), dtype, 1).squeeze(-2) if rowptrs else segments


def _sum_stages(rowptrs: list[Tensor], segments: Tensor, dtype: torch.dtype, out_terms: int) -> Tensor:
    for rowptr in rowptrs[:-1]:
        segments = _launch_stage(rowptr, segments, segments.dtype, 1, 1)
    return _launch_stage(rowptrs[-1], segments, dtype, 1, out_terms)


def _allocate_output(x: Tensor, rows: int, in_terms: int, out_terms: int, dtype: torch.dtype) -> Tensor:
    return x.new_empty(*x.shape[:-3], rows // out_terms, x.size(-2), x.size(-1) // in_terms * out_terms, dtype=dtype)


def _launch_stage(
    rowptr: Tensor,
    x: Tensor,
    dtype: torch.dtype,
    in_terms: int,
    out_terms: int,
    source: Tensor | None = None,
    weight_index: Tensor | None = None,
    weight: Tensor | None = None,
) -> Tensor:
    rows = rowptr.size(0) - 1
    columns = x.shape[-2:].numel() // in_terms
    out = _allocate_output(x, rows, in_terms, out_terms, dtype)
    x, x_stride = get_strided_samples(x)
    weight, weight_stride = (None, 0) if weight is None else get_strided_samples(weight, 1)
    width = get_column_block_size(columns)
    launch_kernel(
        _spmm_kernel,
        x.shape[:-3].numel() * triton.cdiv(rows, TILE_NUMEL // width) * triton.cdiv(columns, width),
        *(out, rowptr, source, weight_index, weight, x),
        *(rows, x.size(-3) * in_terms, columns, x_stride, weight_stride),
        ROWS=TILE_NUMEL // width,
        COLUMNS=width,
        maxnreg=MAX_REGISTERS,
        **get_layout_constants(x, in_terms, out_terms),
    )
    return out


@triton.jit(do_not_specialize=["rows", "sources", "weight_stride"])
def _spmm_kernel(
    out: tl.tensor,
    rowptr: tl.tensor,
    source: tl.tensor,
    weight_index: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    columns: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    IN_TERMS: tl.constexpr,
    OUT_TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    """A tile of rows iterates over its entries in lockstep. Without `source` and `weight`, it sums segments of `x`."""
    # Neighboring programs share their columns, so that this slab of `x` stays in cache.
    program = tl.program_id(0).to(tl.int64)
    row_blocks, column_blocks = (rows - 1) // ROWS + 1, (columns - 1) // COLUMNS + 1
    row = program % row_blocks * ROWS + tl.arange(0, ROWS)
    column = program // row_blocks % column_blocks * COLUMNS + tl.arange(0, COLUMNS)
    sample = program // row_blocks // column_blocks
    out += sample * rows * columns
    x += sample * x_stride
    start = tl.load(rowptr + row, mask=row < rows, other=0).to(tl.int64)
    length = (tl.load(rowptr + row + 1, mask=row < rows, other=0) - start).to(tl.int32)
    total = tl.zeros((ROWS, COLUMNS), dtype=ACC_DTYPE)
    max_length, step = tl.max(length), 0
    while step < max_length:
        for ahead in tl.static_range(4):  # Keeps four gathers in flight.
            entry, mask = start + step + ahead, step + ahead < length
            if source is None:
                node = entry
            else:
                node = tl.load(source + entry, mask=mask, other=0)
            source_address = x + locate_features(node, column, sources, columns, IN_TERMS, CHANNELS)
            message = tl.load(source_address, mask=mask[:, None] & (column < columns)[None, :], other=0).to(ACC_DTYPE)
            if weight_index is not None:
                entry = tl.load(weight_index + entry, mask=mask, other=0)
            if weight is not None:
                message *= tl.load(weight + sample * weight_stride + entry, mask=mask, other=0).to(ACC_DTYPE)[:, None]
            total += message
        step += 4
    address = out + locate_features(row, column, rows, columns, OUT_TERMS, CHANNELS)
    tl.store(address, total.to(out.dtype.element_ty), mask=(row < rows)[:, None] & (column < columns)[None, :])
