"""Checking that a checkpoint belongs to a run."""

import hashlib
import re
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from pyg_st_ext.training import storage
from pyg_st_ext.training.config import BATCH_SIZE, TrainConfig
from pyg_st_ext.training.matching import MatchedData
from pyg_st_ext.training.migration import find_legacy_batch_size, migrate
from pyg_st_ext.training.module import ForecastModule
from pyg_st_ext.training.record import ForecasterRecord
from pyg_st_ext.training.serialization import describe_pipeline


def compute_identity(
    record: ForecasterRecord, config: TrainConfig, train: MatchedData, val: MatchedData | None
) -> dict[str, Any]:
    """Return what must be equal between a run and its continuation. The limits of its length may differ."""
    # The scalers follow from the data, and their last bits depend on the machine.
    description = describe_pipeline(record.name, record.pipeline).model_dump(exclude={"scalers"})
    return {
        "training data": _hash_data(train),
        "validation data": val and _hash_data(val),
        "num_partitions or halo_hops": storage.compute_digest({"": description.pop("partitioner")}),
        "model, options or graph": storage.compute_digest(description),
        "warm_start": config.warm_start and storage.compute_digest(record.pipeline.state_dict()),
        "batch_size": config.batch_size,
        "lr": config.lr or (None if config.optimizer else record.pipeline.model.learning_rate),
        "seed": config.seed,
        "loss": re.sub(r" at 0x[0-9a-fA-F]+", "", repr(config.loss)),
    }


def read_checkpoint(
    path: Path,
    identity: dict[str, Any],
    record: ForecasterRecord,
    module: ForecastModule,
    data: tuple[MatchedData, MatchedData | None],
) -> dict[str, Any]:
    """Return the checkpoint in the current format. Without a `batch_size` in `identity`, any matches."""
    file = storage.read(path, "checkpoint")
    batch_size = identity["batch_size"]
    if file.version >= 3:
        saved = file.content["run"]["identity"]
        expected = identity | {"batch_size": batch_size or saved["batch_size"]}
        differences = [name for name, value in expected.items() if saved.get(name) != value]
    else:
        description = describe_pipeline(record.name, record.pipeline).model_dump()
        datasets = [each and each.dataset for each in data]
        sizes = [batch_size] if batch_size else range(BATCH_SIZE, 0, -1)
        size = find_legacy_batch_size(file.content, description, datasets, sizes, identity["lr"], identity["seed"])
        saved = identity | {"batch_size": size}
        has_new_options = identity["warm_start"] or module.optimizer_factory or module.scheduler_factory
        is_same_run = size and not has_new_options and record.loss == "mae" and not description["partitioner"]
        differences = [] if is_same_run else ["data, model, batch_size, lr or seed"]
    if differences:
        raise ValueError(
            f"{path} is from a run with other data or options ({'; '.join(differences)}). "
            "Repeat that run, or delete the file."
        )
    checkpoint = migrate(file, module)
    checkpoint["run"]["identity"] = saved
    return checkpoint


def _hash_data(data: MatchedData) -> str:
    digest = hashlib.sha256(str(len(data.dataset)).encode())
    edges = [] if data.graph is None else [data.graph.edge_index, data.graph.edge_weight]
    for item in chain(data.dataset.iterate_contents(), edges, [data.n_id]):
        if item is not None:
            array = np.ascontiguousarray(item.numpy(force=True) if isinstance(item, Tensor) else item)
            digest.update(f"{array.dtype} {array.shape}".encode())
            digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
