"""Upgrading the files of formats 1 and 2."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from pyg_st_ext.data.samples import SampleDataset
from pyg_st_ext.training import storage
from pyg_st_ext.training.callbacks import BestWeights, RunEarlyStopping, RunTimer
from pyg_st_ext.training.module import ForecastModule


def migrate(file: storage.StoredFile, module: ForecastModule | None = None) -> dict[str, Any]:
    """Return a file's content in the current format. A checkpoint needs the `module` that it is for."""
    content = file.content
    if file.version >= 3:
        return content
    if module is not None:
        return _convert_checkpoint(content, module)
    about = content["about"]
    # In format 1, the command line kept the reading options among the notes.
    conventions = about["notes"].get("reading", {}) if "data" in about["notes"] else {}
    about = {"context": False, "conventions": conventions, "loss": "mae"} | about
    return {"stage": {}, "stage_weights": {}, "partitioner": None} | content | {"about": about}


def find_legacy_batch_size(
    content: dict[str, Any],
    description: dict[str, Any],
    datasets: list[SampleDataset | None],
    batch_sizes: Iterable[int],
    lr: float,
    seed: int | None,
) -> int | None:
    """Return the batch size with which a run has the identity that such a checkpoint stores as one digest, if any."""
    description = {key: value for key, value in description.items() if key != "partitioner"}
    if not any(description["stage"].values()):
        del description["stage"]
    # The last bits of the statistics depend on the machine.
    for role, scaler in zip(("input", "target"), description["scalers"], strict=True):
        for name, value in scaler.items():
            saved = content["weights"][f"{role}_scaler.{name}_bits"].view(torch.float64)
            scaler[name] = saved if saved.shape == value.shape and saved.allclose(value, 1e-12, 1e-14) else value
    samples = [dataset and [len(dataset), dataset.get_batch([0, len(dataset) - 1]).y] for dataset in datasets]
    for size in batch_sizes:
        run = {"batch_size": size, "lr": lr, "seed": seed, "samples": samples}
        if storage.compute_digest(description | run) == content["identity"]:
            return size
    return None


def _convert_checkpoint(content: dict[str, Any], module: ForecastModule) -> dict[str, Any]:
    progress = content["progress"]
    weights, best_weights = (
        {key.removeprefix("stage."): value for key, value in state.items()}
        for state in (content["weights"], progress["best_weights"])
    )
    # The optimizer's state is indexed by the order of the parameters, which the saved weights record.
    names = [name for name, _ in module.pipeline.named_parameters()]
    saved_names = [name for name in weights if name in names]
    optimizer = module.create_optimizer().state_dict()
    optimizer["state"] = {names.index(saved_names[index]): state for index, state in progress["optimizer"].items()}
    optimizer["param_groups"][0]["initial_lr"] = lr = optimizer["param_groups"][0]["lr"]
    scores = [row.get("val_mae", math.inf) for row in progress["history"]]
    best_score = min(scores)
    early_stopping = RunEarlyStopping(None)
    early_stopping.best_score = torch.tensor(best_score)
    early_stopping.wait_count = len(scores) - 1 - scores.index(best_score) if best_score < math.inf else 0
    extra_state = module.get_extra_state() | {"history": progress["history"]}
    callbacks = {
        BestWeights().state_key: {"weights": best_weights, "score": best_score},
        RunTimer().state_key: {"time_elapsed": {"train": progress["seconds"]}},
    }
    return {
        "run": {"epoch_count": len(scores), "batch_count": progress["steps"]},
        "global_step": progress["steps"],
        "pytorch-lightning_version": "2.5.0",
        "state_dict": {f"pipeline.{key}": value for key, value in weights.items()} | {"_extra_state": extra_state},
        "optimizer_states": [optimizer],
        "lr_schedulers": [{"assigned_lrs": [lr]}],
        "callbacks": callbacks | {early_stopping.state_key: early_stopping.state_dict()},
    }
