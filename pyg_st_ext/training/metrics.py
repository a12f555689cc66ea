"""Streaming metrics over the targets that are not NaN."""

from collections.abc import Iterable
from typing import Any

import pandas as pd
import torch
from torch import Tensor
from torchmetrics import Metric

from pyg_st_ext.training.losses import check_same_shape


def check_finite(tensors: Iterable[Tensor], subject: str) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise FloatingPointError(f"{subject} NaN or infinite. If training diverged, try a lower lr.")


class _SumMetric(Metric):
    full_state_update = False

    def mark_updated(self) -> None:
        """Do what torchmetrics does around `update`, for states that were changed without calling it."""
        self._computed = None
        self._update_count += 1


class MeanLoss(_SumMetric):
    """The mean loss per valid target, over steps and processes. Its states keep their addresses, for a CUDA graph."""

    total: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("total", "count"):
            self.add_state(name, torch.zeros((), dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, total: Tensor, count: Tensor) -> None:
        # Lightning's true half precisions cast the states too.
        self.total = self.total.double().add_(total)
        self.count = self.count.double().add_(count)

    def reset(self) -> None:
        states = {"total": self.total, "count": self.count}
        super().reset()
        for name, state in states.items():
            setattr(self, name, state.zero_())

    def compute(self) -> Tensor:
        return self.total / self.count.clamp(min=1)


class ForecastMetrics(_SumMetric):
    """MAE, RMSE and MAPE as a torchmetrics `Metric`. It accumulates sums, so batch sizes do not affect the result.

    Args:
        horizon: The number of forecast steps.
        num_channels: The number of target channels.
        **options: Passed to `Metric`, such as `sync_on_compute`.
    """

    sums: Tensor

    def __init__(self, horizon: int, num_channels: int = 1, **options: Any) -> None:
        super().__init__(**options)
        self.add_state("sums", torch.zeros(5, horizon, num_channels, dtype=torch.float64), dist_reduce_fx="sum")
        self._is_batch_score = False

    def update(self, forecast: Tensor, target: Tensor) -> None:
        """Add a batch, both `[B, horizon, N, num_channels]`. NaN targets are skipped."""
        self.sums = self.sums + self.compute_sums(forecast, target)

    def add_sums(self, sums: Tensor) -> None:
        """Add a result of :meth:`compute_sums`."""
        self.sums = self.sums + sums
        self.mark_updated()

    def compute_sums(self, forecast: Tensor, target: Tensor) -> Tensor:
        """Return what :meth:`update` would add. It changes no state, so a CUDA graph can capture it."""
        check_same_shape(forecast, target)
        _, horizon, num_channels = self.sums.shape
        if target.dim() != 4 or target.shape[1::2] != (horizon, num_channels):
            raise ValueError(f"Expected the shape [batch, {horizon}, nodes, {num_channels}], got {list(target.shape)}.")
        is_valid = ~target.isnan()
        is_nonzero = is_valid & (target != 0)
        error = (forecast.detach() - target).abs().where(is_valid, 0)
        terms = is_valid, error, error.square(), is_nonzero, (error / target.abs()).where(is_nonzero, 0)
        return torch.stack([term.sum(dim=(0, 2), dtype=torch.float64) for term in terms])

    def forward(self, forecast: Tensor, target: Tensor) -> Tensor:
        """Add a batch and return its own MAE, which is NaN if all of its targets are missing."""
        self._is_batch_score = True
        try:
            return super().forward(forecast, target)
        finally:
            self._is_batch_score = False

    def compute(self) -> Tensor:
        """Return the MAE over all steps and channels."""
        count, absolute = self.sums[:2].sum(dim=(1, 2))
        if count == 0 and not self._is_batch_score:
            raise ValueError("Expected targets to score, but all of them are missing.")
        return absolute / count

    def to_frame(self, by_channel: bool = False, index: pd.Index | None = None) -> pd.DataFrame:
        """Return the table of :meth:`Forecaster.evaluate`. `index` replaces the rows `1..horizon` and `"all"`."""
        self.compute()
        with self.sync_context(should_sync=self.sync_on_compute):
            sums = self.sums.cpu()
        if index is None:
            sums = torch.cat([sums, sums.sum(dim=1, keepdim=True)], dim=1)
            index = pd.Index([*range(1, sums.size(1)), "all"], name="step")
        if not by_channel:
            return _compute_scores(sums.sum(dim=2), index)
        frames = [_compute_scores(channel_sums, index) for channel_sums in sums.unbind(2)]
        return pd.concat(dict(enumerate(frames)), names=["channel"])


def _compute_scores(sums: Tensor, index: pd.Index) -> pd.DataFrame:
    count, absolute, squared, nonzero_count, relative = sums
    scores = torch.stack([absolute / count, (squared / count).sqrt(), 100 * relative / nonzero_count], dim=1)
    return pd.DataFrame(scores.numpy(), index=index, columns=["mae", "rmse", "mape"])
