"""A sparse pattern as dense blocks for tensor cores. Nearby rows form a tile, whose distinct columns fill its blocks.

A tile loads each source row once, where a CSR kernel loads it once per entry. Nodes are not renumbered.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_st_ext.ops import config
from pyg_st_ext.ops.backends import can_run_triton
from pyg_st_ext.ops.ordering import order_by_locality
from pyg_st_ext.ops.sparse import Pattern
from pyg_st_ext.ops.tiling import compute_offsets, rank_within_groups


class SpMMTiles(NamedTuple):
    """Indices are int32, and −1 marks padding.

    Attributes:
        block_ptr: The range of each tile's blocks, `[tiles + 1]`.
        block_tile: The tile of each block.
        row_index: `[tiles, SPMM_TILE_ROWS]`.
        column_index: `[blocks, SPMM_TILE_COLUMNS]`.
        entry_index: The pattern's entry in each cell, `[blocks, SPMM_TILE_ROWS, SPMM_TILE_COLUMNS]`. Kernels gather
            the weights by it, so constant, learned and per-sample weights share one layout.
    """

    block_ptr: Tensor
    block_tile: Tensor
    row_index: Tensor
    column_index: Tensor
    entry_index: Tensor


class _TilePlan(NamedTuple):
    tile_by_row: Tensor
    # The distinct pairs, each as `tile · column count + column`, and the pair of each entry.
    pairs: Tensor
    pair_index: Tensor
    column_counts: Tensor
    block_counts: Tensor


def supports_tiles(pattern: Pattern, x: Tensor) -> bool:
    return x.dtype != torch.float64 and pattern.num_entries > 0 and pattern.source.dtype == torch.int32


def prefers_tiled_spmm(pattern: Pattern, x: Tensor, column_count: int, transpose: bool) -> bool:
    """Whether tiles should multiply `x`, which has `column_count` columns per sample."""
    return _is_large(pattern, x, column_count) and has_dense_tiles(pattern, transpose)


def prefers_tiled_sddmm(pattern: Pattern, x: Tensor, column_count: int) -> bool:
    return (
        _is_large(pattern, x, column_count) and pattern.get_or_compute(measure_tiles, False)[0] >= config.MIN_TILE_FILL
    )


def _is_large(pattern: Pattern, x: Tensor, column_count: int) -> bool:
    is_wide = column_count >= config.MIN_TILED_COLUMNS and x.numel() >= config.MIN_TILED_NUMEL
    return is_wide and can_run_triton(x) and supports_tiles(pattern, x)


def has_dense_tiles(pattern: Pattern, transpose: bool) -> bool:
    """Without locality the tiles are nearly empty, and one program would iterate over all blocks of a hub."""
    fill, max_blocks = pattern.get_or_compute(measure_tiles, transpose)
    is_cached = (pattern.num_targets if transpose else pattern.num_sources) <= config.MAX_CACHED_SOURCES
    min_fill = config.MIN_CACHED_TILE_FILL if is_cached else config.MIN_TILE_FILL
    return fill >= min_fill and max_blocks <= config.MAX_BLOCKS_PER_TILE


def measure_tiles(pattern: Pattern, transpose: bool) -> tuple[float, int]:
    """Return the fraction of the tiles' cells that hold an entry, and the largest number of blocks in a tile."""
    plan = _plan_tiles(pattern, transpose)
    return pattern.num_entries / (len(plan.pairs) * config.SPMM_TILE_ROWS), int(plan.block_counts.max())


def build_spmm_tiles(pattern: Pattern, transpose: bool) -> SpMMTiles:
    height, width = config.SPMM_TILE_ROWS, config.SPMM_TILE_COLUMNS
    row, _, row_count, column_count = _orient(pattern, transpose)
    plan = _plan_tiles(pattern, transpose)
    block_ptr = pad(plan.block_counts.cumsum(0), (1, 0))
    block_count = int(block_ptr[-1])
    pair_tile = plan.pairs // column_count
    pair_rank = torch.arange(len(plan.pairs), device=row.device) - compute_offsets(plan.column_counts)[pair_tile]
    pair_slot = block_ptr[pair_tile] * width + pair_rank
    row_rank = rank_within_groups(plan.tile_by_row, plan.tile_by_row.bincount())
    slot = pair_slot[plan.pair_index]

    def scatter(values: Tensor, index: Tensor, *shape: int) -> Tensor:
        return torch.full(shape, -1, dtype=torch.int32, device=row.device).put_(index, values.int())

    rows, entries = (torch.arange(count, device=row.device) for count in (row_count, pattern.num_entries))
    return SpMMTiles(
        block_ptr.int(),
        torch.repeat_interleave(plan.block_counts).int(),
        scatter(rows, plan.tile_by_row * height + row_rank, len(plan.block_counts), height),
        scatter(plan.pairs % column_count, pair_slot, block_count, width),
        scatter(entries, (slot // width * height + row_rank[row]) * width + slot % width, block_count, height, width),
    )


def _orient(pattern: Pattern, transpose: bool) -> tuple[Tensor, Tensor, int, int]:
    """Return each entry's row and column, and the numbers of rows and columns."""
    if transpose:
        return pattern.source.long(), pattern.target.long(), pattern.num_sources, pattern.num_targets
    return pattern.target.long(), pattern.source.long(), pattern.num_targets, pattern.num_sources


def _plan_tiles(pattern: Pattern, transpose: bool) -> _TilePlan:
    """A rectangular pattern is a stack of square slabs. A tile takes its rows from all slabs, or from one."""
    row, column, row_count, column_count = _orient(pattern, transpose)
    node_count = min(row_count, column_count)
    group, group_size = pattern.get_or_compute(_group_nodes)
    rows = torch.arange(row_count, device=row.device)
    slab, group_by_row = rows // node_count, group[rows % node_count]
    groups_per_tile = config.SPMM_TILE_ROWS // group_size
    keys = [slab * node_count + group_by_row // groups_per_tile]
    if row_count > node_count:
        keys.append(slab // groups_per_tile * node_count + group_by_row)
    plans = []
    for key in keys:
        tiles, tile_by_row = torch.unique(key, return_inverse=True)
        pairs, pair_index = torch.unique(tile_by_row[row] * column_count + column, return_inverse=True)
        column_counts = (pairs // column_count).bincount(minlength=len(tiles))
        block_counts = (-(-column_counts // config.SPMM_TILE_COLUMNS)).clamp(min=1)
        plans.append(_TilePlan(tile_by_row, pairs, pair_index, column_counts, block_counts))
    return min(plans, key=lambda plan: len(plan.pairs))


def _group_nodes(pattern: Pattern) -> tuple[Tensor, int]:
    """Return a group index per node, where consecutive groups are close, and the largest size of a group."""
    node_count, longer_side = sorted([pattern.num_sources, pattern.num_targets])
    group_size = max(1, config.SPMM_TILE_ROWS // -(-longer_side // node_count))
    source, target = pattern.source % node_count, pattern.target % node_count
    slab = (pattern.source // node_count + pattern.target // node_count).long()
    # The first slab with edges is the sparsest, and so shows the nearest neighbors.
    is_edge = source != target
    is_edge &= slab == slab.where(is_edge, slab.max()).min()
    return order_by_locality(source[is_edge], target[is_edge], node_count).argsort() // group_size, group_size
