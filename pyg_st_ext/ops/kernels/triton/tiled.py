"""SpMM and SDDMM on tensor cores, over the blocks of `ops.spmm_tiles`."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.kernels.triton.launching import TunableKernel, launch_kernel
from pyg_st_ext.ops.kernels.triton.layout import get_layout_constants, get_strided_samples, locate_features
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm_tiles import SpMMTiles, build_spmm_tiles

# Fixed, because it determines the order of a sum.
SDDMM_BLOCK_N = 64


def launch_tiled_spmm(
    out: Tensor, matrix: SparseMatrix, x: Tensor, transpose: bool, in_terms: int, out_terms: int
) -> None:
    tiles = matrix.pattern.get_or_compute(build_spmm_tiles, transpose)
    weight, weight_stride = get_strided_samples(matrix.weight, 1)
    x, x_stride = get_strided_samples(x)
    rows = out.size(-3) * out_terms
    columns = out.shape[-2:].numel() // out_terms
    tile_count = len(tiles.row_index)
    launch_kernel(
        tunable_spmm,
        lambda meta: out.shape[:-3].numel() * tile_count * triton.cdiv(columns, meta["BLOCK_N"]),
        *(out, x, weight, tiles.block_ptr, tiles.row_index, tiles.column_index, tiles.entry_index),
        *(tile_count, rows, x.size(-3) * in_terms, columns, x_stride, weight_stride),
        **_get_tile_constants(tiles, x),
        **get_layout_constants(x, in_terms, out_terms),
    )


def launch_tiled_sddmm(out: Tensor, pattern: Pattern, at_source: Tensor, at_target: Tensor, num_terms: int) -> None:
    tiles = pattern.get_or_compute(build_spmm_tiles, False)
    block_count = len(tiles.block_tile)
    at_source, source_stride = get_strided_samples(at_source)
    at_target, target_stride = get_strided_samples(at_target)
    launch_kernel(
        _tiled_sddmm_kernel,
        out.shape[:-1].numel() * block_count,
        *(out, at_source, at_target, tiles.block_tile, tiles.row_index, tiles.column_index, tiles.entry_index),
        *(block_count, pattern.num_entries, pattern.num_sources, pattern.num_targets, at_source.shape[-2:].numel()),
        *(source_stride, target_stride),
        BLOCK_N=SDDMM_BLOCK_N,
        num_warps=1,
        **_get_tile_constants(tiles, at_source),
        **get_layout_constants(at_source, 1, num_terms),
    )


def _get_tile_constants(tiles: SpMMTiles, x: Tensor) -> dict[str, Any]:
    # Three TF32 products have the accuracy of float32. Half precisions ignore this option.
    is_exact = x.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"
    _, height, width = tiles.entry_index.shape
    return {"TILE_M": height, "TILE_K": width, "PRECISION": "tf32x3" if is_exact else "tf32"}


@triton.jit(do_not_specialize=["tile_count", "rows", "sources", "weight_stride"])
def _tiled_spmm_kernel(
    out: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    block_ptr: tl.tensor,
    row_index: tl.tensor,
    column_index: tl.tensor,
    entry_index: tl.tensor,
    tile_count: tl.tensor,
    rows: tl.tensor,
    sources: tl.tensor,
    columns: tl.tensor,
    x_stride: tl.tensor,
    weight_stride: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IN_TERMS: tl.constexpr,
    OUT_TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    column_blocks = (columns - 1) // BLOCK_N + 1
    column = program % column_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    column_mask = (column < columns)[None, :]
    tile = program // column_blocks % tile_count
    sample = program // column_blocks // tile_count
    out += sample * rows * columns
    x += sample * x_stride
    weight += sample * weight_stride
    m = tl.arange(0, TILE_M).to(tl.int64)
    k = tl.arange(0, TILE_K)
    first_block = tl.load(block_ptr + tile).to(tl.int64)
    end_block = tl.load(block_ptr + tile + 1).to(tl.int64)
    total = tl.zeros((TILE_M, BLOCK_N), dtype=ACC_DTYPE)
    for block in range(first_block, end_block):
        source = tl.load(column_index + block * TILE_K + k)
        entry = tl.load(entry_index + (block * TILE_M + m)[:, None] * TILE_K + k[None, :])
        offset = locate_features(source, column, sources, columns, IN_TERMS, CHANNELS)
        features = tl.load(x + offset, mask=(source >= 0)[:, None] & column_mask, other=0)
        values = tl.load(weight + entry, mask=entry >= 0, other=0).to(features.dtype)
        total = tl.dot(values, features, total, input_precision=PRECISION)
    if tl.max((total != total).to(tl.int32)) > 0:
        # An empty cell times a NaN or an infinity would reach nodes that are not neighbors, so skip those cells.
        total = tl.zeros((TILE_M, BLOCK_N), dtype=ACC_DTYPE)
        for slot in range(first_block * TILE_K, end_block * TILE_K):
            node = tl.load(column_index + slot + tl.arange(0, 1))
            cell = tl.load(entry_index + (slot // TILE_K * TILE_M + m)[:, None] * TILE_K + slot % TILE_K)
            row_offset = locate_features(node, column, sources, columns, IN_TERMS, CHANNELS)
            message = tl.load(x + row_offset, mask=(node >= 0)[:, None] & column_mask, other=0).to(ACC_DTYPE)
            total += tl.where(cell >= 0, tl.load(weight + cell, mask=cell >= 0, other=0).to(ACC_DTYPE) * message, 0)
    row = tl.load(row_index + tile * TILE_M + m)
    address = out + locate_features(row, column, rows, columns, OUT_TERMS, CHANNELS)
    tl.store(address, total.to(out.dtype.element_ty), mask=(row >= 0)[:, None] & column_mask)


tunable_spmm = TunableKernel(
    _tiled_spmm_kernel,
    [
        triton.Config({"BLOCK_N": block_n}, num_warps=num_warps, num_stages=num_stages)
        for block_n, num_warps, num_stages in [(256, 4, 1), (128, 4, 1), (128, 2, 3)]
    ],
    key=["tile_count", "columns", "IN_TERMS", "OUT_TERMS", "CHANNELS", "PRECISION"],
)


@triton.jit(do_not_specialize=["block_count", "entries", "sources", "targets"])
def _tiled_sddmm_kernel(
    out: tl.tensor,
    at_source: tl.tensor,
    at_target: tl.tensor,
    block_tile: tl.tensor,
    row_index: tl.tensor,
    column_index: tl.tensor,
    entry_index: tl.tensor,
    block_count: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    columns: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    BLOCK_N: tl.constexpr,
    IN_TERMS: tl.constexpr,
    OUT_TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PRECISION: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    sample = program // block_count
    block = program % block_count
    at_source += sample * source_stride
    at_target += sample * target_stride
    m = tl.arange(0, TILE_M)
    k = tl.arange(0, TILE_K)
    target = tl.load(row_index + tl.load(block_tile + block).to(tl.int64) * TILE_M + m)
    source = tl.load(column_index + block * TILE_K + k)
    total = tl.zeros((TILE_M, TILE_K), dtype=ACC_DTYPE)
    for start in range(0, columns, BLOCK_N):
        column = start + tl.arange(0, BLOCK_N).to(tl.int64)
        column_mask = (column < columns)[None, :]
        target_address = at_target + locate_features(target, column, targets, columns, OUT_TERMS, CHANNELS)
        source_address = at_source + locate_features(source, column, sources, columns, IN_TERMS, CHANNELS)
        target_features = tl.load(target_address, mask=(target >= 0)[:, None] & column_mask, other=0)
        source_features = tl.load(source_address, mask=(source >= 0)[:, None] & column_mask, other=0)
        total = tl.dot(target_features, tl.trans(source_features), total, input_precision=PRECISION)
    entry = tl.load(entry_index + (block * TILE_M + m)[:, None] * TILE_K + k[None, :])
    tl.store(out + sample * entries + entry, total, mask=entry >= 0)
