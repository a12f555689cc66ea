"""Training under SLURM, which these tests simulate with its environment variables."""

import os
import socket
from contextlib import ExitStack

import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import rank_zero_only

from pyg_st_ext import Forecaster
from tests.training.distributed_run import (
    load_results,
    start_cases,
    start_python,
    summarize_run,
    wait_for_exit,
)
from tests.training.test_lightning_options import assert_same_run, fit_model, make_series


def make_slurm_environment(task_count, rank):
    variables = {"NTASKS": task_count, "PROCID": rank, "LOCALID": rank, "NODEID": 0, "NNODES": 1}
    variables |= {"JOB_ID": 1234, "JOB_NAME": "sweep", "NODELIST": "127.0.0.1"}
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


def write_hpc_checkpoint(directory):
    """Lightning would resume from this file, which is from a run on other data."""
    callback = ModelCheckpoint(directory, "hpc_ckpt_1")
    fit_model(train=make_series(make_series().values * 100), val=None, max_epochs=1, callbacks=[callback])
    assert (directory / "hpc_ckpt_1.ckpt").exists()


def assert_one_group_of_two(directory):
    first, second = (result["save"] for result in load_results(directory))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    expected = summarize_run(fit_model(max_epochs=2, precision="64-true"))
    torch.testing.assert_close(first, expected | {"world_size": 2}, rtol=1e-5, atol=1e-7)
    (path,) = directory.glob("*.safetensors")
    assert path.name == "rank_0.safetensors"
    torch.testing.assert_close(Forecaster.load(path).to_module().state_dict(), first["weights"], rtol=0, atol=0)


@pytest.fixture(scope="module")
def default_run():
    return fit_model(max_epochs=2)


@pytest.fixture
def enter_slurm_task(tmp_path, monkeypatch):
    def set_environment(task_count, rank):
        for name, value in make_slurm_environment(task_count, rank).items():
            monkeypatch.setenv(name, value)
        # Lightning sets this from `SLURM_PROCID` when it is imported.
        monkeypatch.setattr(rank_zero_only, "rank", rank)

    monkeypatch.chdir(tmp_path)
    return set_environment


@pytest.mark.parametrize(("task_count", "rank"), [(1, 0), (4, 0), (4, 1)])
def test_independent_task_trains_alone_and_writes_its_files(task_count, rank, default_run, enter_slurm_task, tmp_path):
    enter_slurm_task(task_count, rank)
    environment = {name: value for name, value in os.environ.items() if name.startswith("SLURM_")}
    world_sizes = []
    callbacks = [LambdaCallback(on_train_start=lambda trainer, _: world_sizes.append(trainer.world_size))]
    callbacks.append(ModelCheckpoint(tmp_path, "latest"))
    forecaster = fit_model(max_epochs=2, checkpoint="checkpoint", callbacks=callbacks, logger=CSVLogger(".", "", ""))
    forecaster.save("model")
    assert world_sizes == [1]
    assert_same_run(Forecaster.load("model"), default_run)
    assert len(Forecaster.load("latest.ckpt").history) == 2
    assert (tmp_path / "checkpoint").exists()
    assert pd.read_csv("metrics.csv")["train_loss_step"].count() == 8
    assert {name: value for name, value in os.environ.items() if name.startswith("SLURM_")} == environment
    assert rank_zero_only.rank == rank


def test_hpc_checkpoint_is_ignored(default_run, enter_slurm_task, tmp_path):
    write_hpc_checkpoint(tmp_path)
    enter_slurm_task(1, 0)
    assert_same_run(fit_model(max_epochs=2), default_run)


@pytest.mark.slow
def test_command_line_saves_model_in_task_with_nonzero_rank(tmp_path):
    make_series().to_frame().to_csv(tmp_path / "data.csv")
    arguments = ["-c", "from pyg_st_ext.cli.main import app; app()", "fit", "data.csv", "--model", "stid"]
    arguments += ["--window", 4, "--horizon", 2, "--max-epochs", 2]
    with start_python(tmp_path, arguments, make_slurm_environment(4, 1)) as process:
        assert "Saved model.safetensors" in wait_for_exit(process)
    assert {path.name for path in tmp_path.iterdir()} == {"data.csv", "model.safetensors"}
    assert len(Forecaster.load(tmp_path / "model.safetensors").history) == 2


@pytest.mark.slow
def test_single_task_with_two_devices_starts_two_processes(tmp_path):
    with start_cases(tmp_path, "save", {"devices": 2}, environment=make_slurm_environment(1, 0)) as process:
        wait_for_exit(process)
    assert_one_group_of_two(tmp_path)


@pytest.mark.slow
def test_two_tasks_with_two_devices_form_one_group(tmp_path):
    write_hpc_checkpoint(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ExitStack() as stack:
        environments = [make_slurm_environment(2, rank) | {"MASTER_PORT": str(port)} for rank in range(2)]
        processes = [
            stack.enter_context(start_cases(tmp_path, "save", {"devices": 2}, (), each)) for each in environments
        ]
        for process in processes:
            wait_for_exit(process)
    assert_one_group_of_two(tmp_path)
