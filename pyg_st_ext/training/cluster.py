"""Which processes belong to one training run."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch.plugins.environments import ClusterEnvironment, SLURMEnvironment, TorchElasticEnvironment


def get_default_hardware() -> dict[str, Any]:
    return {
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        # One for each process that torchrun started on this machine.
        "devices": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "num_nodes": int(os.environ.get("GROUP_WORLD_SIZE", 1)),
    }


@contextmanager
def use_cluster_environment(options: dict[str, Any]) -> Iterator[list[ClusterEnvironment]]:
    """Yield the plugins for a `Trainer` with these options, and disable Lightning's own detection of SLURM.

    That detection takes independent tasks for one group, and resumes from any `hpc_ckpt_*.ckpt` that it finds.
    """
    if "SLURM_NTASKS" not in os.environ:
        yield []
        return
    task_count = int(os.environ["SLURM_NTASKS"])
    is_group = (
        task_count > 1
        and task_count == _count_devices(options) * options["num_nodes"]
        and SLURMEnvironment.detect()
        and not TorchElasticEnvironment.detect()
        and not any(isinstance(plugin, ClusterEnvironment) for plugin in options["plugins"])
    )
    # This job name is Lightning's documented switch.
    overrides = {"SLURM_JOB_NAME": "interactive"}
    if is_group:
        overrides["SLURM_NTASKS_PER_NODE"] = str(task_count // options["num_nodes"])
    previous = {name: os.environ.get(name) for name in overrides}
    os.environ.update(overrides)
    try:
        yield [SLURMEnvironment(auto_requeue=False)] if is_group else []
    finally:
        for name, value in previous.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


def _count_devices(options: dict[str, Any]) -> int:
    devices = options["devices"]
    if isinstance(devices, str) and "," in devices:
        return len(devices.strip(", ").split(","))
    if devices in ("auto", -1, "-1"):
        return 1 if options["accelerator"] == "cpu" else max(1, torch.cuda.device_count())
    return len(devices) if isinstance(devices, list | tuple) else int(devices)
