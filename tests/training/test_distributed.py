"""Training in two processes, on the CPU."""

import os
import pickle
import shutil
import signal
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch

from pyg_st_ext import GraphSeries
from pyg_st_ext.training import storage
from tests.training.distributed_run import load_results, run_cases, start_cases, wait_for_exit, wait_until, write_values

TORCHRUN = ["-m", "torch.distributed.run", "--nnodes=1", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def launch_cases(directory, cases, options, launcher=()):
    write_values(directory)
    with start_cases(directory, cases, options, launcher) as process:
        wait_for_exit(process)
    return load_results(directory)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_matches_single_process(results, directory, case):
    first, *others = (result[case] for result in results)
    torch.testing.assert_close(first, run_cases(directory, case)[case], rtol=1e-5, atol=1e-7)
    for other in others:
        assert_identical(other, first | {"scores": None})


@pytest.fixture(scope="module")
def ddp_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ddp")


@pytest.fixture(scope="module")
def ddp_results(ddp_directory):
    """The results of each rank. One launch serves several tests."""
    cases = "static,dynamic,all_models,batch_norm,partitions,uninterrupted,resumed"
    results = launch_cases(ddp_directory, cases, {"devices": 2})
    assert len(results) == 2
    return results


@pytest.mark.slow
@pytest.mark.parametrize("case", ["static", "dynamic"])
def test_ddp_matches_single_process(case, ddp_results, ddp_directory):
    assert_matches_single_process(ddp_results, ddp_directory, case)
    assert {path.suffix for path in ddp_directory.iterdir()} == {".npy", ".pt", ".checkpoint"}


@pytest.mark.slow
def test_ddp_returns_same_parameters_on_all_ranks_for_every_model(ddp_results):
    assert_identical(*(result["all_models"] for result in ddp_results))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["ema", "swa", "accumulation"])
def test_ddp_returns_validated_batch_statistics(case, ddp_results):
    for result in ddp_results:
        mae, best_val_mae = result["batch_norm"][case]
        assert mae == pytest.approx(best_val_mae, rel=1e-6)


@pytest.mark.slow
def test_each_rank_reads_only_its_partitions(ddp_results):
    first, second = (result["partitions"] for result in ddp_results)
    # Each partition has 7 batches per epoch. The ranks share the middle one, and rank 1 gets a padding batch.
    assert sorted(first["partitions"]) == [[0]] * 14 + [[1]] * 8
    assert sorted(second["partitions"]) == [[1]] * 6 + [[2]] * 16
    assert_identical(first["weights"], second["weights"])
    mae, best_val_mae = first["scores"]
    assert mae == pytest.approx(best_val_mae, rel=1e-6)


@pytest.mark.slow
def test_ddp_resume_is_bit_identical(ddp_results):
    for result in ddp_results:
        assert_identical(result["resumed"], ddp_results[0]["uninterrupted"])


@pytest.mark.slow
def test_torchrun_matches_single_process(tmp_path):
    results = launch_cases(tmp_path, "static", {}, TORCHRUN)
    assert len(results) == 2
    assert_matches_single_process(results, tmp_path, "static")


@pytest.mark.slow
def test_ddp_spawn_resume_is_bit_identical_to_ddp(ddp_results, ddp_directory, tmp_path):
    shutil.copy(ddp_directory / "interrupted.checkpoint", tmp_path)
    (result,) = launch_cases(tmp_path, "resumed", {"devices": 2, "strategy": "ddp_spawn"})
    assert_identical(result["resumed"], ddp_results[0]["uninterrupted"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "send_signal", "num_workers"),
    [("ddp", os.kill, 0), ("ddp", os.killpg, 1), ("ddp_spawn", os.kill, 0), ("ddp_spawn", os.killpg, 0)],
)
def test_sigterm_ends_all_processes_with_status_143(strategy, send_signal, num_workers, tmp_path):
    path = tmp_path / "checkpoint"
    with start_cases(tmp_path, "endless", {"devices": 2, "strategy": strategy, "num_workers": num_workers}) as process:
        wait_until(lambda: path.exists() or process.poll() is not None)
        if process.returncode is None:
            send_signal(process.pid, signal.SIGTERM)
        wait_for_exit(process, 143)
    assert storage.read(path, "checkpoint").content["run"]["epoch_count"] >= 1


def test_read_only_memory_map_is_sent_by_path(tmp_path):
    np.save(tmp_path / "values.npy", np.random.default_rng(0).normal(size=(5000, 20, 2)))
    for mode, is_sent_by_path in (("r", True), ("c", False)):
        values = np.load(tmp_path / "values.npy", mmap_mode=mode)[7:, ::-2, 1]
        windows = GraphSeries(values).split()[2].windows([-3, -1], 2)
        payload = ForkingPickler.dumps(windows)
        assert (len(payload) < 2000) == is_sent_by_path
        assert len(pickle.dumps(windows)) > values.nbytes
        assert_identical(pickle.loads(payload).read_tensors([0, 99])[:2], windows.read_tensors([0, 99])[:2])
