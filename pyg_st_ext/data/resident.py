"""Sliding windows over series that are stored on a device, so that a batch needs no work on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_st_ext.data.samples import (
    BLOCK_NUMEL,
    Batch,
    ConcatenatedDataset,
    SampleDataset,
    SampleTensors,
    to_float64_tensor,
)
from pyg_st_ext.data.windows import WindowDataset
from pyg_st_ext.graph import Graph

GATHERED_FIELDS = "x", "y", "calendar"


class ResidentWindows:
    """The samples of window data sets on `device`. `gather` returns the same tensors as their `read_tensors`."""

    def __init__(self, datasets: Sequence[WindowDataset], device: torch.device) -> None:
        self.values = _upload_arrays([each.values[_get_first_step(each) :] for each in datasets], device)
        self.covariates = self.calendar = None
        if arrays := [each.covariates[_get_first_step(each) :] for each in datasets if each.covariates is not None]:
            self.covariates = _upload_arrays([array if array.ndim == 3 else array[:, None] for array in arrays], device)
        if arrays := [each.calendar[_get_first_step(each) :] for each in datasets if each.calendar is not None]:
            self.calendar = torch.from_numpy(np.concatenate(arrays)).to(device)
        self.input_offsets = torch.tensor(datasets[0].offsets, device=device)
        self.target_offsets = torch.arange(datasets[0].horizon, device=device)
        starts = np.cumsum([0, *(len(each.values) - _get_first_step(each) for each in datasets[:-1])])
        origins = [
            start - each.offsets.min() + np.arange(len(each)) for start, each in zip(starts, datasets, strict=True)
        ]
        self.origins = np.concatenate(origins)

    def upload_indices(self, batches: Sequence[np.ndarray], valid_counts: Sequence[int]) -> Sequence[Tensor]:
        """Return for each batch of sample indices a tensor `[B, 2]`: each origin, and whether it is padding."""
        is_padding = [np.arange(len(batch)) >= count for batch, count in zip(batches, valid_counts, strict=True)]
        table = np.stack([self.origins[np.concatenate(batches)], np.concatenate(is_padding)], axis=1)
        return torch.from_numpy(table).to(self.values.device).split([len(batch) for batch in batches])

    def gather(self, indices: Tensor) -> SampleTensors:
        origins, is_padding = indices.split(1, dim=1)
        steps = origins + self.input_offsets
        x = self.values[steps].double()
        if self.covariates is not None:
            x = torch.cat([x, self.covariates[steps].double().expand(*x.shape[:3], -1)], dim=3)
        y = self.values[origins + self.target_offsets].double()
        y = y.masked_fill(is_padding[:, :, None, None] != 0, torch.nan)
        return x, y, None if self.calendar is None else self.calendar[steps]


class ResidentBatch(Batch):
    """A batch whose tensors are gathered when one of them is first read, which a captured step does not do."""

    def __init__(self, windows: ResidentWindows, indices: Tensor, graph: Graph | None, n_id: Tensor | None) -> None:
        self.windows = windows
        self.indices = indices
        self.graphs = None
        self.graph = graph
        self.n_id = n_id

    @property
    def is_gathered(self) -> bool:
        return not vars(self).keys().isdisjoint(GATHERED_FIELDS)

    def __getattr__(self, name: str) -> Any:
        if name not in GATHERED_FIELDS:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        for field, tensor in zip(GATHERED_FIELDS, self.windows.gather(self.indices), strict=True):
            vars(self).setdefault(field, tensor)
        return vars(self)[name]

    def replace(self, **fields: Any) -> Batch:
        return Batch(self.x, self.y, self.calendar, self.graphs, self.graph, self.n_id).replace(**fields)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        return self if device == self.indices.device else self.replace().to(device, non_blocking)


def upload_windows(dataset: SampleDataset, device: torch.device, max_bytes: float) -> ResidentWindows | None:
    """Return None unless `dataset` consists of windows on a static graph, whose series fit in `max_bytes`."""
    datasets = dataset.datasets if isinstance(dataset, ConcatenatedDataset) else [dataset]
    windows = [each for each in datasets if isinstance(each, WindowDataset) and each.graphs is None]
    # Sequences may mix covariates per node with shared ones.
    if (
        len(windows) < len(datasets)
        or len({each.covariates.ndim for each in windows if each.covariates is not None}) > 1
    ):
        return None
    byte_count = 0
    for name in ("values", "covariates"):
        arrays = [array[_get_first_step(each) :] for each in windows if (array := getattr(each, name)) is not None]
        byte_count += sum(array.size for array in arrays) * _get_storage_dtype(arrays).itemsize
    return ResidentWindows(windows, device) if byte_count <= max_bytes else None


def _get_first_step(dataset: WindowDataset) -> int:
    return dataset.first_origin + int(dataset.offsets.min())


def _get_storage_dtype(arrays: Sequence[np.ndarray]) -> torch.dtype:
    return torch.float32 if all(np.can_cast(array.dtype, np.float32) for array in arrays) else torch.float64


def _upload_arrays(arrays: Sequence[np.ndarray], device: torch.device) -> Tensor:
    """Concatenate in blocks, so that the host never holds a copy of a memory map."""
    lengths = [len(array) for array in arrays]
    result = torch.empty(sum(lengths), *arrays[0].shape[1:], dtype=_get_storage_dtype(arrays), device=device)
    size = max(1, BLOCK_NUMEL // max(1, arrays[0][0].size))
    for array, destination in zip(arrays, result.split(lengths), strict=True):
        for first in range(0, len(array), size):
            destination[first : first + size] = to_float64_tensor(array[first : first + size])
    return result
