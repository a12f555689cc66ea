"""Between PyG-T's snapshots, nodes first and time last, and the models' `[B, T, N, F]`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from torch import Tensor


@dataclass(frozen=True)
class SnapshotLayout:
    """The sizes in a snapshot. `y_shape` is the shape of one node's target."""

    in_channels: int
    steps: int
    y_shape: tuple[int, ...]

    @classmethod
    def of(cls, x_shape: Sequence[int], y_shape: Sequence[int], features: bool = False) -> SnapshotLayout:
        """Read the layout off a snapshot. A 2-D `x` holds lags, unless `features` is set."""
        if len(x_shape) not in (2, 3):
            raise ValueError(f"Expected snapshots with x [nodes, lags] or [nodes, F, lags], got {list(x_shape)}.")
        if len(y_shape) not in (1, 2, 3) or y_shape[0] != x_shape[0]:
            nodes = x_shape[0]
            raise ValueError(f"Expected y [{nodes}], [{nodes}, horizon] or [{nodes}, F, horizon], got {list(y_shape)}.")
        if len(x_shape) == 3:
            return cls(x_shape[1], x_shape[2], tuple(y_shape[1:]))
        return cls(x_shape[1], 1, tuple(y_shape[1:])) if features else cls(1, x_shape[1], tuple(y_shape[1:]))

    @property
    def horizon(self) -> int:
        return self.y_shape[-1] if self.y_shape else 1

    @property
    def out_channels(self) -> int:
        return prod(self.y_shape[:-1])

    def inputs(self, x: Tensor, num_nodes: int) -> Tensor:
        """The `x` of one or several stacked snapshots, as `[B, T, N, F]`."""
        full = (self.in_channels, self.steps)
        if x.shape[1:] != full and not (1 in full and x.shape[1:] == (prod(full),)):
            expected = f"{prod(full)}" if 1 in full else f"{self.in_channels}, {self.steps}"
            raise ValueError(f"Expected x of shape [nodes, {expected}], got {list(x.shape)}.")
        return x.reshape(-1, num_nodes, *full).permute(0, 3, 1, 2)

    def calendar(self, calendar: Tensor | None, samples: int) -> Tensor | None:
        """The calendar of one snapshot or of each in a batch, as `[B, T, 2]`."""
        if calendar is None:
            return None
        if calendar.shape[-1:] != (2,) or calendar.numel() not in (2 * self.steps, 2 * self.steps * samples):
            raise ValueError(f"Expected a calendar [{self.steps}, 2] for each snapshot, got {list(calendar.shape)}.")
        return calendar.reshape(-1, self.steps, 2).expand(samples, -1, -1)

    def targets(self, y: Tensor, num_nodes: int) -> Tensor:
        """The `y` of one or several stacked snapshots, as `[B, horizon, N, F]`."""
        return y.reshape(-1, num_nodes, self.out_channels, self.horizon).permute(0, 3, 1, 2)

    def outputs(self, forecast: Tensor) -> Tensor:
        """A forecast `[B, horizon, N, F]` in the shape of `y`."""
        return forecast.permute(0, 2, 3, 1).reshape(-1, *self.y_shape)
