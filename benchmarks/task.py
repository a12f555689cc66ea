"""What both sides of a benchmark are given, and what they return."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

STEPS, WIDTH, HOPS, STEPS_PER_DAY = 12, 64, 2, 288

# A module, and its forward pass.
type Contender = tuple[nn.Module, Callable[[], Tensor]]


class Task(NamedTuple):
    """Inputs `[B, T, N, F]` on a graph. `width` replaces each model's own hidden width."""

    x: Tensor
    edge_index: Tensor
    edge_weight: Tensor
    width: int | None = None

    @property
    def inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.x, self.edge_index, self.edge_weight

    @property
    def steps(self) -> int:
        return self.x.size(1)

    @property
    def nodes(self) -> int:
        return self.x.size(2)

    @property
    def channels(self) -> int:
        return self.x.size(3)

    def hidden(self, default: int = WIDTH) -> int:
        return self.width or default

    def adjacency(self) -> Tensor:
        return torch.zeros(self.nodes, self.nodes).index_put_(tuple(self.edge_index), self.edge_weight)

    def calendar(self) -> Tensor:
        step = torch.arange(self.steps) + 37 * torch.arange(len(self.x))[:, None]
        return torch.stack([step % STEPS_PER_DAY / STEPS_PER_DAY, step // STEPS_PER_DAY % 7], dim=2)
