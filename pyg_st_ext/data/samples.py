"""Batches, and the data set interface that series and signals share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from pyg_st_ext.graph import Graph

BLOCK_NUMEL = 2**22

type Indices = Sequence[int] | np.ndarray
type SampleTensors = tuple[Tensor, Tensor, Tensor | None]


class Batch:
    """Samples in original units.

    Args:
        x: The inputs, `[B, T, N, F + C]`.
        y: The targets, `[B, horizon, N, F]`, with NaN for missing ones.
        calendar: The inputs' fraction of the day and weekday, `[B, T, 2]`.
        graphs: For a dynamic graph, each sample's one graph, or its graph of each input step.
        graph: The graph of all samples, or a list with one per step. By default the model's own.
        n_id: Each node's index in the training graph, or −1 for an unseen node. By default `0..N−1`.
    """

    # Neither a tuple nor a dataclass: Lightning would round their raw values to the model's precision.
    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        calendar: Tensor | None = None,
        graphs: list[list[Graph]] | None = None,
        graph: Graph | list[Graph] | None = None,
        n_id: Tensor | None = None,
    ) -> None:
        self.x = x
        self.y = y
        self.calendar = calendar
        self.graphs = graphs
        self.graph = graph
        self.n_id = n_id

    @classmethod
    def collate(cls, samples: Sequence[Mapping[str, Any]]) -> Batch:
        """The `collate_fn` for a `DataLoader`. Only a data set with a dynamic graph needs it."""
        fields: dict[str, Any] = {name: [sample[name] for sample in samples] for name in samples[0]}
        graphs = fields.pop("graphs", None)
        tensors = {name: torch.stack(items) for name, items in fields.items()}
        return cls(tensors["x"], tensors["y"], tensors.get("calendar"), graphs)

    def replace(self, **fields: Any) -> Batch:
        return Batch(**vars(self) | fields)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Batch:
        """Move the tensors. The model moves the graphs, and caches the result."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return self.replace(**{name: value.to(device, non_blocking=non_blocking) for name, value in tensors.items()})


class SampleDataset(Dataset[dict[str, Any]]):
    """Samples that are read on access."""

    def __len__(self) -> int:
        raise NotImplementedError

    def read_tensors(self, indices: Indices, nodes: np.ndarray | None = None) -> SampleTensors:
        """Return `x`, `y` and `calendar` of a :class:`Batch`, for all nodes or for those in `nodes`."""
        raise NotImplementedError

    def get_graphs(self, indices: Indices) -> list[list[Graph]] | None:
        raise NotImplementedError

    def iterate_scaling_blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the inputs and targets that scalers are fitted on, in blocks of bounded size, channels last."""
        raise NotImplementedError

    def iterate_contents(self) -> Iterator[Any]:
        """Yield arrays of bounded size, or None, that together determine all samples."""
        raise NotImplementedError

    def get_batch(self, indices: Indices) -> Batch:
        return Batch(*self.read_tensors(indices), self.get_graphs(indices))

    def __getitem__(self, index: int) -> dict[str, Any]:
        batch = self.get_batch([range(len(self))[index]])
        return {name: value[0] for name, value in vars(batch).items() if value is not None}


class ConcatenatedDataset(SampleDataset):
    """The samples of several sequences on the same nodes, in order."""

    def __init__(self, datasets: Sequence[SampleDataset]) -> None:
        self.datasets = datasets
        self.offsets = np.cumsum([0, *map(len, datasets)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def read_tensors(self, indices: Indices, nodes: np.ndarray | None = None) -> SampleTensors:
        samples = [dataset.read_tensors([index], nodes) for dataset, index in self._locate(indices)]
        columns: list[Any] = list(zip(*samples, strict=True))
        calendar = None if columns[2][0] is None else torch.cat(columns[2])
        return torch.cat(columns[0]), torch.cat(columns[1]), calendar

    def get_graphs(self, indices: Indices) -> list[list[Graph]] | None:
        samples = [dataset.get_graphs([index]) for dataset, index in self._locate(indices)]
        return [graphs[0] for graphs in samples if graphs is not None] or None

    def iterate_scaling_blocks(self) -> Iterator[tuple[Tensor, Tensor]]:
        for dataset in self.datasets:
            yield from dataset.iterate_scaling_blocks()

    def iterate_contents(self) -> Iterator[Any]:
        for dataset in self.datasets:
            yield from dataset.iterate_contents()

    def _locate(self, indices: Indices) -> Iterator[tuple[SampleDataset, int]]:
        for index, sequence in zip(indices, self.offsets.searchsorted(indices, "right") - 1, strict=True):
            yield self.datasets[sequence], int(index - self.offsets[sequence])


def concatenate_datasets(datasets: Sequence[SampleDataset]) -> SampleDataset:
    return datasets[0] if len(datasets) == 1 else ConcatenatedDataset(datasets)


def to_float64_tensor(values: np.ndarray) -> Tensor:
    """float64, so that scaling loses no digits."""
    array = np.asarray(values, dtype=np.float64)
    if np.isinf(array).any():
        raise ValueError("Expected finite readings, with NaN for missing ones; got an infinite value.")
    return torch.from_numpy(np.require(array, requirements=("C", "W")))
