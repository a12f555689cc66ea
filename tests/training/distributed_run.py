"""Run cases, and save this process's results: `python -m tests.training.distributed_run DIRECTORY CASES OPTIONS`.

`CASES` is a comma-separated list of keys of `CASES`. `OPTIONS` is a JSON object of options for `Forecaster.fit`.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from lightning import Callback

from pyg_st_ext import Forecaster, GraphSeries, list_models
from pyg_st_ext.data import WindowDataset
from pyg_st_ext.graph import GraphSequence
from tests.training.test_lightning_options import compute_mae, create_ema, create_swa, fit_model
from tests.training.test_resume import interrupt_run

NODE_COUNT = 6
ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 300
MODULE_ARGUMENTS = ["-m", "tests.training.distributed_run"]


@contextmanager
def start_python(directory, arguments, environment=()):
    """Yield the leader of a new process group, which is killed on exit."""
    defaults = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1"}
    defaults |= {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=directory,
        env=os.environ | defaults | dict(environment),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def start_cases(directory, cases, options, launcher=(), environment=()):
    return start_python(directory, [*launcher, *MODULE_ARGUMENTS, directory, cases, json.dumps(options)], environment)


def wait_for_exit(process, expected_status=0):
    """Return the output, once the process and all its children have closed it."""
    output, _ = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, output[-5000:]
    return output


def load_results(directory):
    return [torch.load(path) for path in sorted(directory.glob("rank_*.pt"))]


def get_rank():
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else 0


def write_values(directory):
    values = np.random.default_rng(0).normal(size=(40, NODE_COUNT))
    values[values > 1] = np.nan
    values[10:14] = np.nan
    np.save(directory / "values.npy", values)


def load_splits(directory, is_dynamic=False):
    """23 training and 5 validation samples, so that one process gets an empty last batch at batch sizes 11 and 4."""
    values = np.load(directory / "values.npy", mmap_mode="r")
    edges = [np.random.default_rng(step).integers(NODE_COUNT, size=(2, 12)) for step in range(len(values))]
    graph = GraphSequence.from_graphs(edges, None, NODE_COUNT) if is_dynamic else edges[0]
    return GraphSeries(values, graph).split(0.7, 0.15)


def summarize_run(forecaster):
    return {"weights": forecaster.to_module().state_dict(), "history": forecaster.history.to_numpy().tolist()}


def train_on_static_graph(directory, name="astgcn", batch_size=11, is_dynamic=False, **options):
    train, val, test = load_splits(directory, is_dynamic)
    forecaster = Forecaster(name, 4, 2, hidden_channels=4)
    forecaster.fit(train, val, max_epochs=3, batch_size=batch_size, seed=0, precision="64-true", **options)
    # In one process only, which must not wait for the others.
    scores = torch.tensor(forecaster.evaluate(test).to_numpy()) if get_rank() == 0 else None
    return summarize_run(forecaster) | {"scores": scores}


def train_on_dynamic_graph(directory, **options):
    return train_on_static_graph(directory, "gclstm", 4, is_dynamic=True, **options)


def train_all_models(directory, **options):
    parameters = {}
    for name in list_models():
        for window in (1, 5):
            # Without a seed, the processes start from different weights.
            forecaster = Forecaster(name, window, 2).fit(load_splits(directory)[0][:9], max_epochs=2, **options)
            parameters[f"{name} {window}"] = dict(forecaster.model.named_parameters())
    return parameters


class BufferChecker(Callback):
    def on_validation_batch_end(self, trainer, module, *_):
        buffers = list(module.buffers())
        torch.testing.assert_close(buffers, trainer.strategy.broadcast(buffers), rtol=0, atol=0)


def train_with_batch_norm(directory, **options):
    """Return the MAE of the returned weights, and the best one in the history."""
    cases = {
        "ema": {"callbacks": [create_ema(), BufferChecker()]},
        "swa": {"callbacks": [create_swa(), BufferChecker()]},
        # DDP does not synchronize buffers between the batches of one optimizer step.
        "accumulation": {"accumulate_grad_batches": 4, "val_check_interval": 3, "callbacks": [BufferChecker()]},
    }
    forecasters = {case: fit_model("dgcn", max_epochs=2, **extra | options) for case, extra in cases.items()}
    return {
        case: (float(compute_mae(forecaster)), float(forecaster.history["val_mae"].min()))
        for case, forecaster in forecasters.items()
    }


def train_on_partitions(directory, **options):
    """Also return the nodes of each read of training samples."""
    read_nodes = []
    read_tensors = WindowDataset.read_tensors

    def record_read(dataset, indices, nodes=None):
        if is_training:
            read_nodes.append(None if nodes is None else nodes.tolist())
        return read_tensors(dataset, indices, nodes)

    class StageTracker(Callback):
        def on_train_epoch_start(self, *_):
            nonlocal is_training
            is_training = True

        def on_validation_start(self, *_):
            nonlocal is_training
            is_training = False

    is_training = False
    with patch.object(WindowDataset, "read_tensors", record_read):
        forecaster = fit_model(max_epochs=2, num_partitions=3, halo_hops=0, callbacks=[StageTracker()], **options)
    assignment = forecaster.to_module().partitioner.assignment
    partitions = [None if nodes is None else assignment[nodes].unique().tolist() for nodes in read_nodes]
    scores = float(compute_mae(forecaster)), float(forecaster.history["val_mae"].min())
    return summarize_run(forecaster) | {"partitions": partitions, "scores": scores}


def write_checkpoint(directory, **options):
    """Write `interrupted.checkpoint`, and return the result of the uninterrupted run."""
    interrupt_run(directory / "interrupted.checkpoint", name="dcrnn", **options)
    return summarize_run(fit_model("dcrnn", **options))


def resume_from_checkpoint(directory, **options):
    path = directory / "resumed.checkpoint"
    if get_rank() == 0:
        shutil.copyfile(directory / "interrupted.checkpoint", path)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    return summarize_run(fit_model("dcrnn", checkpoint=path, **options))


def save_model(directory, **options):
    forecaster = fit_model(max_epochs=2, precision="64-true", **options)
    forecaster.save(directory / f"rank_{get_rank()}.safetensors")
    return summarize_run(forecaster) | {"world_size": torch.distributed.get_world_size()}


def train_until_terminated(directory, **options):
    fit_model(max_epochs=10**6, patience=None, checkpoint=directory / "checkpoint", **options)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


CASES = {
    "static": train_on_static_graph,
    "dynamic": train_on_dynamic_graph,
    "all_models": train_all_models,
    "batch_norm": train_with_batch_norm,
    "partitions": train_on_partitions,
    "uninterrupted": write_checkpoint,
    "resumed": resume_from_checkpoint,
    "save": save_model,
    "endless": train_until_terminated,
}


def run_cases(directory, cases, **options):
    options |= {"accelerator": "cpu", "enable_progress_bar": False}
    return {case: CASES[case](directory, **options) for case in cases.split(",")}


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    results = run_cases(output_directory, sys.argv[2], **json.loads(sys.argv[3]))
    torch.save(results, output_directory / f"rank_{get_rank()}.pt")
