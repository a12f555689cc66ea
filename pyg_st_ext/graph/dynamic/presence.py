"""Which nodes exist at which step, stored as the steps at which each comes and goes."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext._validation import check_choice
from pyg_st_ext.graph.dynamic.inputs import as_tensor, check_length, check_shape, refuse
from pyg_st_ext.graph.dynamic.limits import MAX_DENSE, check_size
from pyg_st_ext.graph.dynamic.ranges import expand, opens_group


@dataclass(frozen=True, eq=False)
class Presence:
    """A `[T, N]` mask in memory linear in its changes.

    Attributes:
        changes: The sorted keys `node · stride + step`, alternately of an arrival and of a departure.
        steps: The steps that are in view; a slice moves nothing else.
    """

    changes: Tensor
    stride: int
    num_nodes: int
    steps: range

    @staticmethod
    def of(present: Any, edge_index: Tensor, step: Tensor, num_nodes: int, num_steps: int) -> Presence:
        """From a rule over the edges, or from masks, which the edges must then obey."""
        stride = num_steps + 1
        if isinstance(present, str):
            return Presence(_by_rule(present, edge_index, step, stride), stride, num_nodes, range(num_steps))
        if not isinstance(present, Presence):
            present = Presence(_by_masks(present, num_nodes, stride), stride, num_nodes, range(num_steps))
        if (shape := [len(present.steps), present.num_nodes]) != [num_steps, num_nodes]:
            raise ValueError(f"Expected present of shape {[num_steps, num_nodes]}, got {shape}.")
        if (absent := ~present.contains(edge_index, step)).any():
            side, edge = absent.nonzero()[0]
            raise ValueError(
                f"Expected edges between present nodes only, got one at the absent node {int(edge_index[side, edge])} "
                f"in snapshot {int(step[edge])}."
            )
        return present

    def contains(self, node: Tensor, step: Tensor | int) -> Tensor:
        key = node * self.stride + step + self.steps.start
        return torch.searchsorted(self.changes, key.contiguous(), right=True) % 2 == 1

    def mask(self, step: int) -> Tensor:
        return self.contains(torch.arange(self.num_nodes), step)

    def to_dense(self) -> Tensor:
        check_size(len(self.steps) * self.num_nodes, MAX_DENSE, "entries in a dense mask")
        mask = torch.empty(len(self.steps), self.num_nodes, dtype=torch.bool)
        for step in range(len(self.steps)):
            mask[step] = self.mask(step)
        return mask

    def copies(self) -> tuple[Tensor, Tensor]:
        """The node and step of each marked entry, sorted by node and then by step."""
        stays = self.changes.view(-1, 2).T
        first, stop = (stays % self.stride - self.steps.start).clamp(0, len(self.steps))
        stay, step = expand(first, stop, "node copies")
        return stays[0, stay] // self.stride, step

    def sliced(self, part: slice) -> Presence:
        return replace(self, steps=self.steps[part])


def as_mask(name: str, values: Any, *shape: int) -> Tensor:
    mask = as_tensor(name, values)
    check_shape(name, mask, *shape)
    refuse(mask, (mask != 0) & (mask != 1), f"{name} to hold booleans, or 0 and 1")
    return mask.bool()


def _by_rule(rule: str, edge_index: Tensor, step: Tensor, stride: int) -> Tensor:
    check_choice("present", rule, ("active", "span"))
    key = (edge_index * stride + step).unique()
    # Along a stay at consecutive steps, the key less its position is constant.
    opens = opens_group(key - torch.arange(len(key)) if rule == "active" else key // stride)
    return torch.stack([key[opens], key[opens.roll(-1)] + 1], dim=1).flatten()


def _by_masks(masks: Iterable[Any], num_nodes: int, stride: int) -> Tensor:
    before = torch.zeros(num_nodes, dtype=torch.bool)
    changes: list[Tensor] = []
    for step, values in enumerate(masks):
        mask = as_mask(f"present[{step}]", values, num_nodes)
        changes.append((mask != before).nonzero()[:, 0] * stride + step)
        before = mask
    check_length("a mask in present", len(changes), stride - 1)
    return torch.cat([*changes, before.nonzero()[:, 0] * stride + stride - 1]).sort().values
