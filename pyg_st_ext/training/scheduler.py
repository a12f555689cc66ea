"""The default learning rate schedule."""

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from pyg_st_ext._validation import check_optional_counts

WARMUP_FRACTION = 0.03


class WarmupCosineLR(LRScheduler):
    """A linear warm-up over the first 3% of the steps, then a cosine decay to 0.

    It stops controlling a parameter group once other code, such as a callback, sets that group's learning rate.

    Args:
        optimizer: Its learning rates are the peak values.
        total_steps: The number of calls of `step`. With None, assign `progress`, in [0, 1], before each.
    """

    def __init__(self, optimizer: Optimizer, total_steps: int | None) -> None:
        check_optional_counts(total_steps=total_steps)
        self.total_steps = total_steps
        # Callbacks that run before the first step must read the maximum learning rate, not 0.
        self.progress = WARMUP_FRACTION
        # None for a group that other code controls.
        self.assigned_lrs: list[float | None] = [float(group["lr"]) for group in optimizer.param_groups]
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        if self.total_steps is not None:
            self.progress = min(1, (self.last_epoch + 0.5) / self.total_steps)
        factor = min(self.progress / WARMUP_FRACTION, (1 + math.cos(math.pi * self.progress)) / 2)
        lrs = [group["lr"] for group in self.optimizer.param_groups]
        for index, assigned in enumerate(self.assigned_lrs):
            if assigned is not None and math.isclose(lrs[index], assigned, rel_tol=1e-6):
                lrs[index] = self.assigned_lrs[index] = float(self.base_lrs[index]) * factor
            else:
                self.assigned_lrs[index] = None
        return lrs
