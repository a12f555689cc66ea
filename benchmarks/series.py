"""Generated readings, for the models that are built or trained on a series."""

import numpy as np
import pandas as pd
from torch import Tensor

from pyg_st_ext import GraphSeries

START, STEP = "2024-01-01", "5min"


def random_series(
    shape: tuple[int, int, int], edge_index: Tensor, edge_weight: Tensor, targets: int = 1
) -> GraphSeries:
    """Random walks `[T, N, F]` of about unit size. The channels after the first `targets` are covariates."""
    walks = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    walks.cumsum(axis=0, out=walks)
    walks /= len(walks) ** 0.5
    times = pd.date_range(START, periods=len(walks), freq=STEP)
    covariates = walks[..., targets:] if shape[2] > targets else None
    return GraphSeries(walks[..., :targets], edge_index, edge_weight, times=times, covariates=covariates)
