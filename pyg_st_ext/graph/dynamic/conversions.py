"""Conversions between the representations of a dynamic graph, as functions of tensors.

`key` identifies an edge as `source · N + target`. Times and `boundaries` must have one dtype: see `times.align`.
"""

import torch
from torch import Tensor

from pyg_st_ext.graph.dynamic.limits import MAX_EDGES, check_size
from pyg_st_ext.graph.dynamic.presence import Presence
from pyg_st_ext.graph.dynamic.ranges import expand, merge_ranges, opens_group, previous, running_sums, sum_repeats
from pyg_st_ext.graph.dynamic.times import endless
from pyg_st_ext.graph.dynamic.windows import first_window


def discretize_contacts(
    key: Tensor, t: Tensor, weight: Tensor, boundaries: Tensor, cumulative: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(key, window, total)` per edge and window, where `total` is the float64 sum of the contact weights."""
    inside = (t >= boundaries[0]) & (t < boundaries[-1])
    key, window, total = sum_repeats(key[inside], first_window(boundaries, t[inside]), weight[inside].double())
    if not cumulative:
        return key, window, total
    # Each running sum is valid until the edge's next contact.
    stop = window.roll(-1).masked_fill(opens_group(key).roll(-1), len(boundaries) - 1)
    index, window = expand(window, stop)
    return key[index], window, running_sums(key, total)[index]


def discretize_events(key: Tensor, t: Tensor, end: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(key, window, overlap)` per edge and window, where `overlap` is the time for which the edge is active."""
    # Zero-length events are not merged: at the end of another event, one may lie in a window that the other misses.
    is_instant = t == end
    columns = (key, t, end)
    merged = merge_ranges(*(column[~is_instant] for column in columns))
    key, t, end = (torch.cat([ranges, column[is_instant]]) for ranges, column in zip(merged, columns, strict=True))
    starts = boundaries[:-1]
    stop = torch.where(t == end, torch.searchsorted(starts, t, right=True), torch.searchsorted(starts, end))
    event, window = expand(first_window(boundaries, t), stop)
    overlap = end[event].minimum(boundaries[window + 1]) - t[event].maximum(boundaries[window])
    return sum_repeats(key[event], window, overlap)


def discretize_stream(key: Tensor, t: Tensor, end: Tensor, boundaries: Tensor) -> tuple[Tensor, Tensor]:
    """Return `(key, window)` for each window at whose end an edge, inserted at `t` and deleted at `end`, exists."""
    interval, window = expand(first_window(boundaries, t), first_window(boundaries, end))
    return key[interval], window


def convert_intervals_to_updates(key: Tensor, t: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Merge each edge's intervals, and return `(key, t, sign)` with +1 at each start and −1 at each finite end."""
    key, t, end = merge_ranges(key, t, end)
    # Interleaved, so that the insertion of a zero-length interval precedes its deletion.
    times = torch.stack([t, end], dim=1).flatten()
    sign = torch.tensor([1, -1]).repeat(len(key))
    finite = times != endless(times)
    return key.repeat_interleave(2)[finite], times[finite], sign[finite]


def convert_updates_to_intervals(key: Tensor, t: Tensor, sign: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return `(key, t, end)` for each interval from an insertion to its deletion. `t` must be sorted."""
    order, is_effective = find_effective_updates(key, sign)
    rows = order[is_effective]
    key = key[rows]
    t = t[rows]
    is_insertion = sign[rows] > 0
    # An edge's effective updates alternate, so the one after an insertion is its deletion.
    end = t.roll(-1).masked_fill(opens_group(key).roll(-1), endless(t))
    return key[is_insertion], t[is_insertion], end[is_insertion]


def find_effective_updates(key: Tensor, sign: Tensor) -> tuple[Tensor, Tensor]:
    """Return the stable order of the updates by edge and, in that order, whether each changes the graph."""
    key, order = key.sort(stable=True)
    sign = sign[order]
    return order, sign != previous(sign, -1).masked_fill(opens_group(key), -1)


def create_node_copies(presence: Presence | None, num_nodes: int, num_steps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the node and step of each copy, sorted by step and node, and the edges from each copy to the next."""
    if presence is None:
        check_size(num_nodes * num_steps, MAX_EDGES, "node copies (present='active' makes fewer)")
        index = torch.arange(num_nodes * num_steps)
        node = index // num_steps
        step = index % num_steps
    else:
        node, step = presence.copies()
    order = (step * num_nodes + node).argsort()
    # Before sorting, a node's copies are consecutive, so each temporal edge joins two adjacent entries.
    copy_index = order.scatter(0, order, torch.arange(len(order)))
    temporal = torch.stack([copy_index[:-1], copy_index[1:]])[:, ~opens_group(node)[1:]]
    return node[order], step[order], temporal


def create_cross_edges(spatial: Tensor, temporal: Tensor, step: Tensor) -> tuple[Tensor, Tensor]:
    """Return the edges `(u, k) → (v, k + 1)`, and the mask of the spatial edges whose target exists at `k + 1`."""
    next_copy = torch.arange(len(step)).scatter_(0, temporal[0], temporal[1])[spatial[1]]
    exists = step[next_copy] == step[spatial[1]] + 1
    return torch.stack([spatial[0], next_copy])[:, exists], exists
