"""Sparse attention as masked dense attention on the tiles of its pattern."""

from math import prod

import torch
from torch import Tensor

from pyg_st_ext.ops.attention import dense_attention
from pyg_st_ext.ops.sparse import SparseMatrix
from pyg_st_ext.ops.spmm import spmm, weighted_sum
from pyg_st_ext.ops.tiling import build_tiles


def tiled(bias: SparseMatrix, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    tiles = bias.pattern.get_or_compute(build_tiles)

    def gather_stacks(selection: SparseMatrix, x: Tensor, axis: int) -> list[Tensor]:
        rows = weighted_sum(selection, x.flatten(1, 2))
        stacks = rows.split([shape[0] * shape[axis] for shape in tiles.shapes])
        return [stack.unflatten(0, (-1, shape[0])) for stack, shape in zip(stacks, tiles.shapes, strict=True)]

    queries = gather_stacks(tiles.targets, query, 1)
    keys = gather_stacks(tiles.sources, key, 2)
    values = gather_stacks(tiles.sources, value, 2)
    stacks = map(dense_attention, queries, keys, values, bias.get_format(_to_tile_masks, query.dtype))
    rows = torch.cat([stack.flatten(0, 1) for stack in stacks])
    return spmm(tiles.targets, rows.flatten(1), True).view(query.shape)


def _to_tile_masks(bias: SparseMatrix, dtype: torch.dtype) -> list[Tensor]:
    tiles = bias.pattern.get_or_compute(build_tiles)
    cells = bias.weight.new_full((tiles.num_cells,), -torch.inf).index_copy_(0, tiles.cell_index, bias.weight).to(dtype)
    masks = map(Tensor.view, cells.split(list(map(prod, tiles.shapes))), tiles.shapes)
    # A row of padding must attend to something, although its result is dropped.
    return [mask.where(mask.isfinite().any(dim=2, keepdim=True), 0) for mask in masks]
