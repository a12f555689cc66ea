"""Sliding windows over one stored series."""

import math
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_st_ext.data import timeline
from pyg_st_ext.data.samples import BLOCK_NUMEL, Indices, SampleDataset, SampleTensors, to_float64_tensor
from pyg_st_ext.data.sharing import by_reference
from pyg_st_ext.graph import Graph, GraphSequence

# A longer series is scaled by a sample of its steps, so that training starts without reading all of a mapped file.
MAX_SCALING_NUMEL = 2**26
CONTIGUOUS_NUMEL = 2**18


class WindowDataset(SampleDataset):
    """A torch `Dataset` of sliding windows, as returned by :meth:`GraphSeries.windows`. It copies no data.

    A sample is a dictionary in original units and float64: `x` is `[T, N, F + C]` and `y` is `[horizon, N, F]`. A
    series with times adds `calendar`, `[T, 2]`, and one with a dynamic graph `graphs`, a list with one per input step.
    """

    def __init__(
        self,
        values: np.ndarray,
        covariates: np.ndarray | None,
        times: pd.DatetimeIndex | None,
        start: int,
        input_offsets: Sequence[int],
        horizon: int,
        graphs: GraphSequence | None = None,
    ) -> None:
        if len(input_offsets) == 0 or max(input_offsets) >= 0 or horizon < 0:
            raise ValueError(
                f"Expected input steps before the forecast and a horizon, got offsets {list(input_offsets)} "
                f"and horizon {horizon}."
            )
        self.values = values
        self.covariates = covariates
        self.graphs = graphs
        self.times = times
        self.calendar = None if times is None else timeline.calendar(times)
        self.steps_per_day = None if times is None else timeline.steps_per_day(times)
        self.start = start
        self.horizon = horizon
        self.offsets = np.array(input_offsets)
        lookback = -min(input_offsets)
        self.first_origin = max(start, lookback)
        if self.first_origin + horizon > len(values):
            earlier = f" and {start} before them" if start else ""
            raise ValueError(
                f"A sample needs {lookback} steps of history and {horizon} to forecast, but the series has "
                f"{len(values) - start} steps{earlier}."
            )

    def __len__(self) -> int:
        return len(self.values) - self.horizon - self.first_origin + 1

    def read_tensors(self, indices: Indices, nodes: np.ndarray | None = None) -> SampleTensors:
        origins = self.first_origin + np.array(indices)[:, None]
        steps = origins + self.offsets
        y = to_float64_tensor(_gather(self.values, origins + np.arange(self.horizon), nodes))
        calendar = None if self.calendar is None else torch.from_numpy(self.calendar[steps])
        return self._read_inputs(steps, nodes), y, calendar

    def get_graphs(self, indices: Indices) -> list[list[Graph]] | None:
        if self.graphs is None:
            return None
        steps = self.first_origin + np.array(indices)[:, None] + self.offsets
        return [[self.graphs[step] for step in sample] for sample in steps.tolist()]

    def iterate_scaling_blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        steps = np.arange(self.start, len(self.values))
        step_numel = self.values[0].size
        if len(steps) * step_numel > MAX_SCALING_NUMEL:
            # Contiguous ranges are faster to read than single steps. Random ones do not alias with the daily period.
            ranges = np.array_split(steps, min(len(steps), math.ceil(len(steps) * step_numel / CONTIGUOUS_NUMEL)))
            range_count = max(1, MAX_SCALING_NUMEL // (len(ranges[0]) * step_numel))
            selected = sorted(np.random.default_rng(0).permutation(len(ranges))[:range_count])
            steps = np.concatenate([ranges[index] for index in selected])
        size = max(1, BLOCK_NUMEL // step_numel)
        for first in range(0, len(steps), size):
            inputs = self._read_inputs(steps[first : first + size])
            yield inputs, inputs[..., : self.values.shape[2]]

    def iterate_contents(self) -> Iterator[Any]:
        earliest = self.first_origin + int(self.offsets.min())
        size = max(1, BLOCK_NUMEL // self.values[0].size)
        for array in (self.values, self.covariates, self.calendar):
            if array is not None:
                yield from (array[first : first + size] for first in range(earliest, len(array), size))
        yield None if self.times is None else self.times[earliest:].as_unit("us").asi8
        if self.graphs is not None:
            yield from self.graphs[earliest:].edges()

    def _read_inputs(self, steps: np.ndarray, nodes: np.ndarray | None = None) -> Tensor:
        values = _gather(self.values, steps, nodes)
        if self.covariates is None:
            return to_float64_tensor(values)
        is_per_node = self.covariates.ndim == 3
        covariates = _gather(self.covariates, steps, nodes) if is_per_node else self.covariates[steps][..., None, :]
        covariates = np.broadcast_to(covariates, (*values.shape[:-1], covariates.shape[-1]))
        return to_float64_tensor(np.concatenate([values, covariates], axis=-1))


def _gather(array: np.ndarray, steps: np.ndarray, nodes: np.ndarray | None) -> np.ndarray:
    """Index both axes at once, so that the other nodes of a memory map are not read."""
    return array[steps] if nodes is None else array[steps[..., None], nodes]


def _reduce_by_reference(dataset: WindowDataset) -> tuple[Any, ...]:
    return object.__new__, (WindowDataset,), {name: by_reference(value) for name, value in vars(dataset).items()}


# Only between processes: an ordinary pickle must outlast the file.
ForkingPickler.register(WindowDataset, _reduce_by_reference)
