"""The drop-in layers on a GPU: results, host synchronization and CUDA graph capture."""

import copy
import gc
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

from pyg_st_ext.graph import as_graph, clear_cache
from tests.dropin.loops import SnapshotLoop, parametrize_layers
from tests.gpu.devices import needs_cuda
from tests.helpers import NODES, make_edge_case_graph

pytestmark = needs_cuda

# A failed assertion ends the process's use of CUDA.
UNTRACKED_WRITE_SCRIPT = """
import torch
from pyg_st_ext.graph import as_graph

edge_index = torch.tensor([[0, 1], [1, 2]], device="cuda")
edge_weight = torch.ones(2, device="cuda")
as_graph(edge_index, edge_weight, 3)
edge_weight.data.mul_(2)
print("stale", as_graph(edge_index, edge_weight, 3).edge_weight.tolist())
"""


@contextmanager
def forbid_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_same_results(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8, check_device=False)


@parametrize_layers
def test_loop_matches_cpu_without_synchronization(name):
    on_cpu = SnapshotLoop(name)
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_gpu.compute_gradients()
    with forbid_synchronization():
        results = on_gpu.compute_gradients()
    assert_same_results(results, on_cpu.compute_gradients())
    for loop in (on_cpu, on_gpu):
        loop.edge_weight[0] = 3
    assert_same_results(on_gpu.compute_gradients(), on_cpu.compute_gradients())
    assert_same_results(on_gpu.compute_gradients(copy_edges=True), on_cpu.compute_gradients())


def test_cpu_edges_and_cuda_lambda_max_need_no_synchronization():
    on_cpu = SnapshotLoop("GConvGRU")
    on_gpu = copy.deepcopy(on_cpu).cuda()
    on_gpu.edge_index, on_gpu.edge_weight = make_edge_case_graph()
    lambda_max = torch.tensor(2.5, device="cuda")
    on_gpu.compute_gradients(lambda_max=lambda_max)
    with forbid_synchronization():
        results = on_gpu.compute_gradients(lambda_max=lambda_max)
    assert_same_results(results, on_cpu.compute_gradients(lambda_max=2.5))


@pytest.mark.parametrize("name", ["GConvGRU", "GConvLSTM", "TGCN", "AGCRN", "DyGrEncoder", "EvolveGCNH", "DCRNN"])
def test_captured_loop_trains_like_eager_loop(name):
    def train_step(loop):
        gradients = loop.compute_gradients()[1:]
        with torch.no_grad():
            torch._foreach_add_(list(loop.parameters()), gradients, alpha=-0.1)

    eager = SnapshotLoop(name)
    captured = copy.deepcopy(eager).cuda()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train_step(captured)
    cuda_graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(cuda_graph, stream=stream):
        train_step(captured)
    clear_cache()
    gc.collect()
    torch.cuda.empty_cache()
    for _ in range(3):
        cuda_graph.replay()
    for _ in range(4):
        train_step(eager)
    assert_same_results(list(captured.parameters()), list(eager.parameters()))
    assert_same_results(captured.compute_gradients(), eager.compute_gradients())


def test_inference_tensors_and_replaced_storage_are_compared():
    edge_index, edge_weight = (tensor.cuda() for tensor in make_edge_case_graph())
    with torch.inference_mode():
        inference_weight = edge_weight.clone()
        for _ in range(2):
            assert torch.equal(as_graph(edge_index, inference_weight.mul_(2), NODES).edge_weight, inference_weight)
    for _ in range(6):
        edge_weight.data = edge_weight + 1
        assert torch.equal(as_graph(edge_index, edge_weight, NODES).edge_weight, edge_weight)


def test_untracked_write_fails_device_assertion():
    result = subprocess.run([sys.executable, "-c", UNTRACKED_WRITE_SCRIPT], capture_output=True, text=True, timeout=120)
    assert result.returncode != 0
    assert "stale" not in result.stdout
    assert "without updating its version counter" in result.stdout + result.stderr
