"""SDDMM on tiles, or on COO entries, where hubs need no special case."""

import triton
import triton.language as tl
from torch import Tensor

from pyg_st_ext.ops.kernels.triton.launching import TILE_NUMEL, get_column_block_size, launch_kernel
from pyg_st_ext.ops.kernels.triton.layout import get_layout_constants, get_strided_samples, locate_features
from pyg_st_ext.ops.kernels.triton.tiled import launch_tiled_sddmm
from pyg_st_ext.ops.modes import get_accumulation_dtype
from pyg_st_ext.ops.sparse import Pattern


def tiled(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    return stacked_tiled(pattern, at_source.unsqueeze(-2), at_target.unsqueeze(-2), 1)


def coo(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    return stacked_coo(pattern, at_source.unsqueeze(-2), at_target.unsqueeze(-2), 1)


def stacked_tiled(pattern: Pattern, at_source: Tensor, at_target: Tensor, num_terms: int) -> Tensor:
    out = _allocate_output(pattern, at_source)
    launch_tiled_sddmm(out, pattern, at_source, at_target, num_terms)
    return out


def stacked_coo(pattern: Pattern, at_source: Tensor, at_target: Tensor, num_terms: int) -> Tensor:
    out = _allocate_output(pattern, at_source)
    columns = at_source.shape[-2:].numel()
    at_source, source_stride = get_strided_samples(at_source)
    at_target, target_stride = get_strided_samples(at_target)
    width = get_column_block_size(columns)
    launch_kernel(
        _sddmm_kernel,
        out.shape[:-1].numel() * triton.cdiv(pattern.num_entries, TILE_NUMEL // width),
        *(out, pattern.source, pattern.target, at_source, at_target),
        *(pattern.num_entries, pattern.num_sources, pattern.num_targets, columns, source_stride, target_stride),
        ENTRIES=TILE_NUMEL // width,
        COLUMNS=width,
        **get_layout_constants(at_source, 1, num_terms),
    )
    return out


def _allocate_output(pattern: Pattern, at_source: Tensor) -> Tensor:
    dtype = get_accumulation_dtype(at_source.dtype)
    return at_source.new_empty(*at_source.shape[:-3], pattern.num_entries, dtype=dtype)


@triton.jit(do_not_specialize=["entries", "sources", "targets"])
def _sddmm_kernel(
    out: tl.tensor,
    source: tl.tensor,
    target: tl.tensor,
    at_source: tl.tensor,
    at_target: tl.tensor,
    entries: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    columns: tl.tensor,
    source_stride: tl.tensor,
    target_stride: tl.tensor,
    ENTRIES: tl.constexpr,
    COLUMNS: tl.constexpr,
    IN_TERMS: tl.constexpr,
    OUT_TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
    ACC_DTYPE: tl.constexpr,
) -> None:
    program, entry_blocks = tl.program_id(0).to(tl.int64), (entries - 1) // ENTRIES + 1
    sample, entry = program // entry_blocks, program % entry_blocks * ENTRIES + tl.arange(0, ENTRIES)
    mask = entry < entries
    at_source += sample * source_stride
    at_target += sample * target_stride
    source_row = tl.load(source + entry, mask=mask, other=0)
    target_row = tl.load(target + entry, mask=mask, other=0)
    total = tl.zeros((ENTRIES, COLUMNS), dtype=ACC_DTYPE)
    for start in range(0, columns, COLUMNS):
        column = start + tl.arange(0, COLUMNS).to(tl.int64)
        tile_mask = mask[:, None] & (column < columns)[None, :]
        source_address = at_source + locate_features(source_row, column, sources, columns, IN_TERMS, CHANNELS)
        target_address = at_target + locate_features(target_row, column, targets, columns, OUT_TERMS, CHANNELS)
        features = tl.load(source_address, mask=tile_mask, other=0).to(ACC_DTYPE)
        total += features * tl.load(target_address, mask=tile_mask, other=0).to(ACC_DTYPE)
    tl.store(out + sample * entries + entry, tl.sum(total, axis=1), mask=mask)
