"""Batches of samples or of partitions, sharded over the processes."""

import sys
from collections.abc import Iterator, Sequence
from math import ceil, inf
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, Dataset

from pyg_st_ext.data.resident import ResidentBatch, ResidentWindows, upload_windows
from pyg_st_ext.data.samples import Batch, SampleDataset, SampleTensors
from pyg_st_ext.graph.partitioning import Partition
from pyg_st_ext.ops.config import MAX_RESIDENT_MEMORY_FRACTION
from pyg_st_ext.training.config import get_inference_batch_size
from pyg_st_ext.training.matching import MatchedData
from pyg_st_ext.training.partitioner import restrict_graphs


class BatchSpec(NamedTuple):
    """The samples after `valid_count` are padding. With NaN targets, they count in no loss and no score."""

    indices: np.ndarray
    valid_count: int
    partition: int | None = None


class BatchLoader:
    """One process's batches. Each target occurs once per epoch, and all processes get equally many batches.

    Without partitions, the processes split each batch, so the batches do not depend on their number. With partitions,
    each process takes a contiguous range of the partitions. With `windows`, the samples are gathered on their device.
    """

    def __init__(
        self,
        data: MatchedData,
        batch_size: int,
        rank: int = 0,
        world_size: int = 1,
        *,
        shuffle: bool = False,
        pad: bool = False,
        partitions: Sequence[Partition] = (),
        windows: ResidentWindows | None = None,
        **loader_options: Any,
    ) -> None:
        self.data = data
        self.batch_size = min(batch_size, len(data.dataset))
        self.local_batch_size = ceil(self.batch_size / world_size)
        self.rank = rank
        self.world_size = world_size
        self.shuffle = shuffle
        self.pad = pad
        self.partitions = partitions
        self.windows = windows
        self.seed = 0
        self._specs: list[BatchSpec] = []
        if loader_options.get("num_workers"):
            # Other start methods copy the series, and need a main guard in the user's script.
            # Forked workers start quickly, so they end with each epoch and none outlives `fit`.
            is_forked = sys.platform == "linux"
            loader_options |= {"multiprocessing_context": "fork"} if is_forked else {"persistent_workers": True}
        reader = _BatchReader(data.dataset, [(each.n_id.numpy(), each.is_core) for each in partitions])
        # With its own generator, iterating leaves the global one unchanged.
        self._loader = DataLoader(reader, None, sampler=self._specs, generator=torch.Generator(), **loader_options)

    def __len__(self) -> int:
        sample_count = len(self.data.dataset)
        if not self.partitions:
            return ceil(sample_count / self.batch_size)
        return ceil(len(self.partitions) * ceil(sample_count / self.local_batch_size) / self.world_size)

    def __iter__(self) -> Iterator[Batch]:
        generator = np.random.default_rng(self.seed)
        self._specs[:] = self._plan_partitions(generator) if self.partitions else self._plan_samples(generator)
        if self.windows is not None:
            yield from self._iterate_resident_batches(self.windows)
            return
        # Graphs are attached in this process, where their prepared forms are cached.
        for spec, (x, y, calendar) in zip(self._specs, self._loader, strict=True):
            batch = Batch(x, y, calendar, self.data.dataset.get_graphs(spec.indices), self.data.graph, self.data.n_id)
            yield batch if spec.partition is None else restrict_graphs(batch, self.partitions[spec.partition])

    def _iterate_resident_batches(self, windows: ResidentWindows) -> Iterator[Batch]:
        n_id = None if self.data.n_id is None else self.data.n_id.to(windows.values.device)
        valid_counts = [spec.valid_count for spec in self._specs]
        for indices in windows.upload_indices([spec.indices for spec in self._specs], valid_counts):
            yield ResidentBatch(windows, indices, self.data.graph, n_id)

    def _plan_samples(self, generator: np.random.Generator) -> list[BatchSpec]:
        batches = self._split_samples(self.batch_size, generator)
        return [self._make_spec(indices[self.rank :: self.world_size]) for indices in batches]

    def _plan_partitions(self, generator: np.random.Generator) -> list[BatchSpec]:
        specs = [
            (indices, partition)
            for partition in range(len(self.partitions))
            for indices in self._split_samples(self.local_batch_size, generator)
        ]
        specs += [(np.empty(0, int), len(self.partitions) - 1)] * (len(self) * self.world_size - len(specs))
        order = generator.permutation(len(self)) if self.shuffle else range(len(self))
        return [self._make_spec(*specs[self.rank * len(self) + index]) for index in order]

    def _split_samples(self, size: int, generator: np.random.Generator) -> list[np.ndarray]:
        count = len(self.data.dataset)
        order = generator.permutation(count) if self.shuffle else np.arange(count)
        return [order[first : first + size] for first in range(0, count, size)]

    def _make_spec(self, indices: np.ndarray, partition: int | None = None) -> BatchSpec:
        # Every process must take every step. Resizing repeats the indices, or fills an empty array with 0.
        size = self.local_batch_size if self.pad else max(1, len(indices))
        return BatchSpec(np.resize(indices, size), len(indices), partition)


class _BatchReader(Dataset[SampleTensors]):
    def __init__(self, dataset: SampleDataset, partition_nodes: list[tuple[np.ndarray, torch.Tensor]]) -> None:
        self.dataset = dataset
        self.partition_nodes = partition_nodes

    def __getitem__(self, spec: BatchSpec) -> SampleTensors:
        nodes, is_core = (None, None) if spec.partition is None else self.partition_nodes[spec.partition]
        x, y, calendar = self.dataset.read_tensors(spec.indices, nodes)
        y[spec.valid_count * len(y) // len(spec.indices) :] = torch.nan
        return x, y if is_core is None else y.masked_fill(~is_core[:, None], torch.nan), calendar


class ForecastDataModule(LightningDataModule):
    """Holds the data outside the `LightningModule`, which weight averaging copies."""

    def __init__(
        self,
        train: MatchedData,
        val: MatchedData | None,
        batch_size: int,
        partitions: Sequence[Partition],
        shuffle: bool,
        pad: bool,
        num_workers: int,
    ) -> None:
        super().__init__()
        self.train_data = train
        self.val_data = val
        self.batch_size = batch_size
        self.partitions = partitions
        self.shuffle = shuffle
        self.pad = pad
        self.num_workers = num_workers
        # A captured run stores the series on the device, and pads its validation batches.
        self.is_captured = False
        self._windows: dict[SampleDataset, ResidentWindows | None] = {}

    def train_dataloader(self) -> BatchLoader:
        options = {"shuffle": self.shuffle, "pad": self.pad, "partitions": self.partitions}
        return self._create_loader(self.train_data, self.batch_size, **options)

    def val_dataloader(self) -> BatchLoader:
        assert self.val_data is not None
        assert self.trainer is not None
        batch_size = get_inference_batch_size(self.batch_size, len(self.partitions) or 1)
        return self._create_loader(self.val_data, max(batch_size, self.trainer.world_size), pad=self.is_captured)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # Lightning's copy would wait for the previous step. The loader pins a new tensor for each batch.
        return batch.to(device, non_blocking=device.type == "cuda")

    def _create_loader(self, data: MatchedData, batch_size: int, **options: Any) -> BatchLoader:
        trainer = self.trainer
        assert trainer is not None
        options |= {"num_workers": self.num_workers, "pin_memory": trainer.strategy.root_device.type == "cuda"}
        if self.is_captured:
            options["windows"] = self._get_windows(data.dataset, trainer.strategy.root_device)
        return BatchLoader(data, batch_size, trainer.global_rank, trainer.world_size, **options)

    def _get_windows(self, dataset: SampleDataset, device: torch.device) -> ResidentWindows | None:
        """Upload once: a graph reads the series by address, also after Lightning has reloaded the loaders."""
        if dataset not in self._windows:
            free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else inf
            self._windows[dataset] = upload_windows(dataset, device, MAX_RESIDENT_MEMORY_FRACTION * free_bytes)
        return self._windows[dataset]
