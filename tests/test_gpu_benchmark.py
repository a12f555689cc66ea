"""The GPU benchmark is seldom run on a GPU, so its program is checked on the CPU."""

import csv
import multiprocessing
import os
import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import cases, steps, tables, worker
from benchmarks.gpu.cases import Case, Job
from benchmarks.gpu.results import ResultFile
from benchmarks.gpu.scheduler import Scheduler
from benchmarks.gpu.timing import Measurement
from pyg_st_ext.models import list_models, model_class

ROOT = Path(__file__).parent.parent
# Python warns of a fork beside torch's threads, which the scripted workers do not use.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def list_eager_cases():
    """One eager case of each peer, drop-in layer and SpMM, under autocast."""
    selected = {}
    for case, *_ in cases.list_jobs(["bfloat16"], "cpu"):
        is_skipped = case.implementation.startswith((cases.FORECASTER, cases.MODULE, "triton"))
        if not (is_skipped or case.implementation.endswith(cases.CAPTURED)):
            selected.setdefault(f"{case.name}-{case.implementation}", case)
    return [pytest.param(case, id=name) for name, case in selected.items()]


def test_cases_are_unique_and_cover_every_trainable_model():
    built_in = {name for name in list_models() if model_class(name).__module__.startswith("pyg_st_ext.")}
    assert set(cases.MODELS) == built_in - {"last", "average"}
    for device in "cuda", "cpu":
        jobs = cases.list_jobs(cases.PRECISIONS, device)
        assert len({job.case for job in jobs}) == len(jobs)


@pytest.mark.slow
@pytest.mark.parametrize("case", list_eager_cases())
def test_step_runs(case):
    # These lack bfloat16 kernels on the CPU.
    if case.implementation == "PyG-T, CSR" or case.name in ("dygrae", "DyGrEncoder"):
        case = case._replace(precision="float32")
    steps.build_step(case, "cpu")()


@pytest.mark.parametrize("name", [name for name, model in cases.MODELS.items() if "dense" in model.peers])
def test_dense_baseline_allocates_on_the_device_of_its_inputs(name):
    module, forward = steps.build_peer(Case(name, 12, 1, "float32", "dense"), "cpu")
    with torch.device("meta"):
        out = forward()
    gradients = torch.autograd.grad(out.sum(), list(module.parameters()), materialize_grads=True)
    assert all(tensor.is_cpu for tensor in (out, *gradients))


@pytest.mark.parametrize("name", ["tgcn", "a3tgcn", "gconvgru", "gconvlstm", "gclstm", "dygrae"])
def test_forms_of_a_pygt_peer_have_equal_outputs(name):
    outputs = []
    for form in cases.MODELS[name].peers:
        torch.manual_seed(0)
        outputs.append(steps.build_peer(Case(name, 12, 2, "float32", form), "cpu")[1]().reshape(24, -1))
    for out in outputs[1:]:
        torch.testing.assert_close(out, outputs[0])


def run_scripted_worker(connection, counter):
    """Behaves as its case's name says. A row's `ms` is how often other workers advanced `counter` during its lock."""
    measurement = Measurement(connection, "cpu", False, False)
    while True:
        name = measurement.request("idle").name
        measurement.request("reserve")
        while name == "hang":
            counter.value += 1
        if name == "crash":
            os._exit(1)
        if name == "oom":
            measurement.request("retry")
        time.sleep(0.1)
        measurement.request("lock")
        time.sleep(0.1)
        initial_count = counter.value
        time.sleep(0.05)
        difference = counter.value - initial_count
        measurement.request("unlock")
        measurement.request("row", {"ms": difference, "note": "", "time": time.monotonic()})


def run_scheduler(names, seconds=60):
    context = multiprocessing.get_context("fork")
    jobs = [Job(Case(name, 1, 1, "float32", "module"), 0, 1, 2) for name in names]
    target = partial(run_scripted_worker, counter=context.RawValue("q"))
    rows = {}
    scheduler = Scheduler(jobs, context, target, 3, 10, lambda case, row: rows.update({case.name: row}))
    scheduler.run(time.monotonic() + seconds)
    assert not any(each.process.is_alive() for each in scheduler.workers)
    return rows


def test_scheduler_suspends_other_workers_and_survives_failures():
    rows = run_scheduler(["hang", "first", "crash", "oom", "second"])
    assert [rows[name]["ms"] for name in ("first", "oom", "second")] == [0, 0, 0]
    assert rows["hang"] == {"note": "failed: timeout after 2 s"}
    assert rows["crash"] == {"note": "failed: its process ended"}
    # The retry reserves the whole device, so it waits for the timeout.
    assert rows["oom"]["time"] > rows["first"]["time"] + 0.5


def test_scheduler_writes_no_row_for_a_case_that_the_deadline_interrupts():
    assert run_scheduler(["hang"], seconds=0.3) == {}


class RecordingConnection:
    def __init__(self):
        self.messages = []

    def send(self, message):
        self.messages.append(message)

    def recv(self):
        return None


@pytest.mark.parametrize(
    ("action", "note", "kinds"),
    [
        (partial(warnings.warn, "The CUDA graph capture failed."), "warning: The CUDA graph capture failed.", ["row"]),
        (torch.OutOfMemoryError("CUDA out of memory."), "out of memory", ["retry", "row"]),
        (ValueError("bad\nshape"), "failed: ValueError: bad shape", ["row"]),
    ],
)
def test_worker_notes_fallbacks_and_errors(action, note, kinds, monkeypatch):
    def measure_step(*_):
        if isinstance(action, Exception):
            raise action
        action()

    monkeypatch.setattr(worker, "measure_step", measure_step)
    monkeypatch.setattr(worker, "set_precision", lambda _: None)
    connection = RecordingConnection()
    assert not worker.measure_case(Case("tgcn", 12, 1, "float32", "module"), Measurement(connection, "cpu", 0, 0))
    assert [kind for kind, _ in connection.messages] == kinds
    assert connection.messages[-1][1]["note"] == note


def test_ratios_use_the_fastest_peer_of_the_same_device_and_precision(tmp_path):
    results = ResultFile(tmp_path / "gpu.csv")
    for implementation, ms in {"Forecaster": 2, "dense": 12, "PyG-T": 8, "dense, captured": 3}.items():
        results.save_row(Case("dcrnn", 207, 64, "tf32", implementation), "A", {"ms": ms})
    results.save_row(Case("dcrnn", 207, 64, "tf32", "PyG-T, captured"), "A", {"note": "cannot be captured"})
    results.save_row(Case("dcrnn", 207, 64, "tf32", "dense"), "B", {"ms": 1})
    results.save_row(Case("dcrnn", 207, 64, "bfloat16", "dense"), "A", {"ms": 1})
    _, targets = tables.STEP_TABLES["gpu_targets"](tmp_path)
    assert [line.partition(" (Forecaster, tf32) ")[2] for line in targets.splitlines()[2:]] == [
        "| 0 of 1 | 4.0× | dcrnn 4.00× |",
        "| 1 of 1 | 1.5× |  |",
    ]
    table = tables.STEP_TABLES["gpu_steps"](tmp_path)[1]
    assert table.splitlines()[2] == "| dcrnn, batch 64, tf32 | 2 | 8 (PyG-T: 4.0×) | 3 (dense: 1.5×) |"


@pytest.mark.slow
def test_program_resumes_on_the_cpu(tmp_path):
    out = tmp_path / "gpu.csv"

    def run_program(*implementations):
        command = [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu", "--out", out, "--workers", "2"]
        command += ["--cases", "tgcn", "TGCN", cases.EPOCH, "--nodes", "12", "36", "--precisions", "float32"]
        subprocess.run([*command, "--implementations", *implementations], cwd=ROOT, check=True)
        return list(csv.DictReader(out.read_text().splitlines()))

    first = run_program("Forecaster", "PyG-T")
    second = run_program("Forecaster", "PyG-T", "module", "drop-in")
    assert (len(first), len(second)) == (4, 6)
    assert all(row in second for row in first)
    assert all(float(row["ms"]) > 0 for row in second)
