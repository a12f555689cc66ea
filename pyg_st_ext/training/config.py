"""The validated options of one training run."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
from torch import nn
from torch.optim import Optimizer

from pyg_st_ext._validation import check_choice, check_counts, check_optional_counts
from pyg_st_ext.models import ForecastModel
from pyg_st_ext.nn.memory import fit_batch_size
from pyg_st_ext.training.losses import Loss, resolve_loss

BATCH_SIZE = 16
# Inference saves no activations, so a batch may cover this many times the nodes of a training batch.
INFERENCE_SIZE_RATIO = 4

type Switch = Literal["auto"] | bool
type OptimizerFactory = Callable[[Iterable[nn.Parameter]], Optimizer]
type SchedulerFactory = Callable[[Optimizer, int], Any]


@dataclass
class TrainConfig:
    """See :meth:`Forecaster.fit`."""

    max_epochs: int
    max_time: float | None
    batch_size: int | None
    lr: float | None
    patience: int | None
    seed: int | None
    loss: Loss
    optimizer: OptimizerFactory | None
    lr_scheduler: SchedulerFactory | None
    warm_start: bool
    num_partitions: int | None
    halo_hops: int
    num_workers: int
    cuda_graph: Switch
    compile: Switch

    def __post_init__(self) -> None:
        check_counts(max_epochs=self.max_epochs)
        check_counts(0, halo_hops=self.halo_hops, num_workers=self.num_workers)
        check_optional_counts(batch_size=self.batch_size, patience=self.patience, num_partitions=self.num_partitions)
        check_choice("warm_start", self.warm_start, (True, False))
        check_choice("cuda_graph", self.cuda_graph, ("auto", True, False))
        check_choice("compile", self.compile, ("auto", True, False))
        if not isinstance(self.seed, Integral | None):
            raise ValueError(f"Expected seed to be an integer or None, got {self.seed!r}.")
        for name, value in (("lr", self.lr), ("max_time", self.max_time)):
            if value is not None and not (isinstance(value, Real) and 0 < float(value) < math.inf):
                raise ValueError(f"Expected {name} to be a finite number above 0, got {value!r}.")
        for name, signature in (("optimizer", "(parameters)"), ("lr_scheduler", "(optimizer, total_steps)")):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TypeError(
                    f"Expected {name} to be a callable {signature}, got {type(getattr(self, name)).__name__}."
                )
        resolve_loss(self.loss)
        for name, option in vars(self).items():
            if isinstance(option, np.generic):
                setattr(self, name, option.item())


def get_default_batch_size(model: ForecastModel, num_nodes: int, gpu_count: int) -> int:
    """16, or the most samples whose activations fit. Free memory is not read, so that a seed fixes the result."""
    row_count = len(model.input_offsets) * num_nodes
    return fit_batch_size(BATCH_SIZE, row_count, lambda: num_nodes * model.kept_per_node, gpu_count)


def get_inference_batch_size(batch_size: int, num_partitions: int) -> int:
    return max(1, min(batch_size, INFERENCE_SIZE_RATIO * batch_size // num_partitions))
