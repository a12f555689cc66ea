"""Kernel selection, its scoped settings, and the fallbacks where a compiler is unavailable."""

import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from pyg_st_ext import dropin
from pyg_st_ext.graph import Graph
from pyg_st_ext.nn import DiffusionConv, GraphGRUCell
from pyg_st_ext.ops import Pattern, SparseMatrix, record_kernels, use_backend, use_recompute, weighted_sum
from pyg_st_ext.ops.dispatch import OPERATORS
from pyg_st_ext.ops.recompute import recompute_setting
from tests.helpers import OpRecorder, make_ring
from tests.pages import ROOT

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="numba's kernels run on Linux only")


def make_matrix(nodes):
    return SparseMatrix(Pattern.from_pairs(*make_ring(nodes), nodes, nodes)[0], torch.ones(2 * nodes))


def select_spmm_kernel(nodes=6):
    with record_kernels() as log:
        weighted_sum(make_matrix(nodes), torch.ones(nodes, 2))
    return dict(log)["spmm"]


def test_auto_backend_selects_kernel_by_graph_size():
    assert [select_spmm_kernel(nodes) for nodes in (6, 500)] == ["dense.dense", "torch.embedding_bag"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("torch", "torch.embedding_bag"),
        ("numba", "torch.embedding_bag"),
        ("dense", "dense.dense"),
        ("reference", "native"),
    ],
)
def test_forced_backend_applies_at_every_size(name, expected):
    with use_backend(name):
        assert [select_spmm_kernel(nodes) for nodes in (6, 500)] == [expected] * 2
    assert select_spmm_kernel() == "dense.dense"


def test_manual_lists_every_kernel_in_order():
    rows = re.findall(r"^\| `(\w+)` \|.*\| (.*) \|$", (ROOT / "docs" / "architecture.md").read_text("utf-8"), re.M)
    listed = {name: re.findall(r"`(\w+\.\w+)`", kernels) for name, kernels in rows if name in OPERATORS}
    assert listed == {name: list(map(str, operator.kernels)) for name, operator in OPERATORS.items()}


def test_use_backend_rejects_unknown_name():
    with pytest.raises(ValueError, match=r"'reference'; got 'cuda'"):
        use_backend("cuda")


def test_cell_runs_as_one_operator():
    cell = GraphGRUCell(2, 4, partial(DiffusionConv, K=3))
    with record_kernels() as log:
        out = cell(torch.ones(6, 2), make_ring(6), None, torch.ones(6, 4))
    assert log[0] == ("graph_gru", "dense.dense")
    assert all(node is None or "AccumulateGrad" in node.name() for node, _ in out.grad_fn.next_functions)


def test_backward_on_another_thread_uses_backend_of_forward():
    x = torch.ones(6, 2, requires_grad=True)
    with use_backend("torch"):
        out = weighted_sum(make_matrix(6), x).sum()

    def run_backward():
        with OpRecorder() as recorder:
            out.backward()
        return recorder.op_names

    with ThreadPoolExecutor() as pool:
        assert "_embedding_bag_forward_only" in pool.submit(run_backward).result()


SETTINGS = {
    "backend": (use_backend, select_spmm_kernel, {"torch": "torch.embedding_bag", "reference": "native"}),
    "recompute": (use_recompute, recompute_setting.get, {True: True, False: False}),
}


@pytest.mark.parametrize(("override", "observe", "expected"), SETTINGS.values(), ids=SETTINGS)
def test_overlapping_blocks_in_threads_are_independent(override, observe, expected):
    default, barrier = observe(), threading.Barrier(2, timeout=60)

    def run_block(value):
        with override(value):
            barrier.wait()
            observed = observe()
            barrier.wait()
        return observed

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_block, expected)) == list(expected.values())
    assert observe() == default


@pytest.mark.parametrize(("override", "observe", "expected"), SETTINGS.values(), ids=SETTINGS)
def test_blocks_that_exit_out_of_order_restore_default(override, observe, expected):
    default, (first, second) = observe(), map(override, expected)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert observe() == list(expected.values())[1]
    second.__exit__(None, None, None)
    assert observe() == default


def test_matrix_whose_weights_change_in_place_is_not_stale():
    matrix, x = make_matrix(6), torch.ones(6, 2, requires_grad=True)
    for expected in (2, 6):
        out = weighted_sum(matrix, x)
        assert (out == expected).all()
        assert (torch.autograd.grad(out.sum(), x)[0] == expected).all()
        matrix.weight.mul_(3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("trace", ["jit", "export"])
@pytest.mark.parametrize("name", ["TGCN", "GConvLSTM"])
def test_traced_layer_matches_eager_on_other_input(name, trace):
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.graph = getattr(dropin, name)(3, 64, *[2] * (name != "TGCN")), Graph(make_ring(600))

        def forward(self, x, h):
            return self.layer(x, self.graph, None, h)

    module = Wrapper()
    example, other = ((torch.randn(600, 3), torch.randn(600, 64)) for _ in range(2))
    traced = (
        torch.jit.trace(module, example, check_trace=False)
        if trace == "jit"
        else torch.export.export(module, example).module()
    )
    torch.testing.assert_close(traced(*other), module(*other))


def run_script(script, **environment):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr


@needs_linux
def test_short_jobs_compile_nothing_and_long_ones_need_no_c_compiler_and_may_fork():
    script = """
import os, sys, numpy as np, torch
from pyg_st_ext import Forecaster, GraphSeries
from pyg_st_ext.ops.graph_gru import gru_update
from tests.helpers import make_ring

torch.set_num_threads(1)
small, large = (GraphSeries(np.random.randn(30, nodes), make_ring(nodes)) for nodes in (20, 2000))
Forecaster("gconvlstm").fit(small, max_epochs=1, batch_size=2, enable_progress_bar=False).predict(large)
assert "pyg_st_ext.ops.kernels.numba" not in sys.modules, "a short job waited for numba"

x = torch.randn(2000, 64)
expected = gru_update(x, x, x)
assert "pyg_st_ext.ops.kernels.numba" in sys.modules and torch.get_num_threads() == 1
if os.fork() == 0:
    os._exit(0 if torch.allclose(gru_update(x, x, x), expected, atol=1e-6) else 1)
assert os.wait()[1] == 0, "a forked process failed"
"""
    run_script(script, PATH="")


@needs_linux
@pytest.mark.parametrize("cause", ["import error", "NUMBA_DISABLE_JIT"])
def test_torch_kernels_run_when_numba_is_unusable(cause, tmp_path):
    script = """
import torch
from pyg_st_ext.nn import ChebConv, GraphLSTMCell
from pyg_st_ext.ops import record_kernels, use_backend

cell, x = GraphLSTMCell(3, 64, lambda *widths: ChebConv(*widths, 2)), torch.randn(2000, 3)
edge_index = torch.randint(2000, (2, 6000))
with record_kernels() as log:
    out = cell(x, edge_index, None, cell(x, edge_index))
assert not any("numba" in kernel for _, kernel in log), log
with use_backend("reference"):
    torch.testing.assert_close(out, cell(x, edge_index, None, cell(x, edge_index)))
"""
    (tmp_path / "numba.py").write_text("raise ImportError('Numba needs NumPy 2.5 or less.')")
    environment = {"PYTHONPATH": str(tmp_path)} if cause == "import error" else {cause: "1"}
    run_script(script, **os.environ | environment)
