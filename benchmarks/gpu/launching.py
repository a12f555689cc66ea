"""The workers' entry points. They import on call, so that the scheduler's process never loads torch."""

from multiprocessing.connection import Connection
from typing import Any


def describe_device(device: str) -> tuple[str, float]:
    """Return its name, and its free memory in GB."""
    import torch

    if device == "cpu":
        return f"CPU, torch {torch.__version__}", 1000
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}", torch.cuda.mem_get_info()[0] / 1e9


def serve_cases(connection: Connection, **options: Any) -> None:
    from benchmarks.gpu.worker import run_worker

    run_worker(connection, **options)
