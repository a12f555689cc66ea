"""A sparse pattern divided into small dense tiles, for kernels that take only dense masks."""

from math import prod
from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.csgraph import reverse_cuthill_mckee
from torch import Tensor

from pyg_st_ext.ops.config import TILE_TARGETS
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix


class Tiles(NamedTuple):
    """Groups of nearby targets, each with all the sources that it reads, padded to a few common shapes.

    Attributes:
        shapes: For each stack of equal tiles, their count, height and width.
        targets: Gathers the targets, stack after stack, each as `[height, count]`.
        sources: Gathers the sources likewise, as `[width, count]`.
        cell_index: The index of each entry in the stacks, each `[count, height, width]`.
    """

    shapes: list[tuple[int, int, int]]
    targets: SparseMatrix
    sources: SparseMatrix
    cell_index: Tensor

    @property
    def num_cells(self) -> int:
        return sum(map(prod, self.shapes))


def partition_nodes(pattern: Pattern, group_count: int) -> Tensor:
    """Return a group index for each target, for `group_count` compact groups of equal size.

    It bisects recursively, in breadth-first order.
    """
    size = pattern.num_targets
    source, target = pattern.source.cpu().numpy(), pattern.target.cpu().numpy()
    source, target = source[source < size], target[source < size]
    group_count = min(group_count, size)
    first, count = np.zeros(size, dtype=np.int64), np.full(size, group_count)
    while count.max() > 1:
        is_internal = first[source] == first[target]
        source, target = source[is_internal], target[is_internal]
        edges = scipy.sparse.csr_array((np.ones(len(source), dtype=bool), (source, target)), shape=(size, size))
        order = reverse_cuthill_mckee(edges)
        group = np.argsort(order[np.argsort(first[order], kind="stable")]) * group_count // size
        half = count // 2
        is_upper = group >= first + half
        first, count = first + is_upper * half, np.where(is_upper, count - half, half)
    return torch.from_numpy(first).to(pattern.source.device)


def build_tiles(pattern: Pattern) -> Tiles:
    tile_by_target = partition_nodes(pattern, -(-pattern.num_targets // TILE_TARGETS))
    heights, tile = tile_by_target.bincount(), tile_by_target[pattern.target]
    row_by_target = rank_within_groups(tile_by_target, heights)
    height = int(heights.max())
    pairs, pair_index = torch.unique(tile * pattern.num_sources + pattern.source, return_inverse=True)
    tile_by_pair = pairs // pattern.num_sources
    source_counts = tile_by_pair.bincount(minlength=len(heights))
    column_by_pair = torch.arange(len(pairs), device=pairs.device) - compute_offsets(source_counts)[tile_by_pair]

    # Widths are rounded up by at most a quarter, and to whole vectors.
    step = (2 ** (source_counts.clamp(min=64).double().log2().floor() - 2)).long()
    widths, stack, counts = torch.unique(-(-source_counts // step) * step, return_inverse=True, return_counts=True)
    stack_index = rank_within_groups(stack, counts)

    def build_selection(node: Tensor, tile: Tensor, position: Tensor, sizes: Tensor, node_count: int) -> SparseMatrix:
        slot = compute_offsets(sizes)[stack[tile]] + position * counts[stack[tile]] + stack_index[tile]
        selection, _ = Pattern.from_pairs(node, slot, node_count, int(sizes.sum()))
        return SparseMatrix(selection, torch.ones(len(node), device=node.device))

    nodes = torch.arange(pattern.num_targets, device=tile.device)
    source_count = pattern.num_sources
    row = stack_index[tile] * height + row_by_target[pattern.target]
    row_start = compute_offsets(counts * height * widths)[stack[tile]] + row * widths[stack[tile]]
    return Tiles(
        [(count, height, width) for count, width in zip(counts.tolist(), widths.tolist(), strict=True)],
        build_selection(nodes, tile_by_target, row_by_target, counts * height, pattern.num_targets),
        build_selection(pairs % source_count, tile_by_pair, column_by_pair, counts * widths, source_count),
        row_start + column_by_pair[pair_index],
    )


def rank_within_groups(group: Tensor, sizes: Tensor) -> Tensor:
    return group.argsort(stable=True).argsort() - compute_offsets(sizes)[group]


def compute_offsets(sizes: Tensor) -> Tensor:
    return sizes.cumsum(0) - sizes
