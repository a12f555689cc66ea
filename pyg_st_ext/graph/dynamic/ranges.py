"""Sorts and merges over keyed ranges, which all the conversions are made of."""

import torch
from torch import Tensor

from pyg_st_ext.graph.dynamic.limits import MAX_EDGES, check_size


def edge_keys(edge_index: Tensor, num_nodes: int) -> Tensor:
    return edge_index[0] * num_nodes + edge_index[1]


def key_edges(key: Tensor, num_nodes: int) -> Tensor:
    return torch.stack([key // num_nodes, key % num_nodes])


def expand(first: Tensor, stop: Tensor, what: str = "edges in all snapshots", held: int = 0) -> tuple[Tensor, Tensor]:
    """Each whole number in the ranges `[first, stop)`: the range that it lies in, and the number.

    A result no larger than the input, or than the `held` items that it indexes, is never refused.
    """
    counts = (stop - first).clamp(min=0)
    check_size(int(counts.sum()), max(MAX_EDGES, len(first), held), what)
    owner = torch.repeat_interleave(counts)
    return owner, torch.arange(len(owner)) + (first + counts - counts.cumsum(0))[owner]


def order_by(major: Tensor, minor: Tensor) -> Tensor:
    order = minor.argsort(stable=True)
    return order[major[order].argsort(stable=True)]


def previous(values: Tensor, fill: int) -> Tensor:
    return torch.cat([values.new_full((1,), fill), values])[:-1]


def opens_group(key: Tensor) -> Tensor:
    """Marks the first of each run of equal keys. Rolled back by one, it marks the last."""
    return key != previous(key, -1)


def merge_ranges(key: Tensor, start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Join each key's ranges that overlap or touch. The result is sorted by key and start."""
    # With starts and ends sorted apart, a gap lies wherever a start is beyond the end before it.
    order = order_by(key, start)
    key, start, end = key[order], start[order], end[order_by(key, end)]
    opens = opens_group(key) | (start > previous(end, 0))
    return key[opens], start[opens], end[opens.roll(-1)]


def sum_repeats(key: Tensor, step: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair of key and step once, sorted, with the sum of its weights."""
    order = order_by(key, step)
    key, step = key[order], step[order]
    opens = opens_group(key) | opens_group(step)
    total = weight.new_zeros(int(opens.sum())).index_add_(0, opens.cumsum(0) - 1, weight[order])
    return key[opens], step[opens], total


def running_sums(key: Tensor, weight: Tensor) -> Tensor:
    """The cumulative sum within each run of equal keys."""
    # By doubling: differences of one long cumsum would let a heavy edge round away a light one.
    total, shift = weight.clone(), 1
    while (same := key[shift:] == key[:-shift]).any():
        total[shift:] += total[:-shift].where(same, 0)
        shift *= 2
    return total
