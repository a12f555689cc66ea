"""The CUDA path of the drop-in layers on CPU tensors: host synchronization, and detection of changed graphs."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_st_ext import dropin
from pyg_st_ext.graph import Graph, as_graph, cache, clear_cache
from pyg_st_ext.ops import identity, record_kernels
from pyg_st_ext.ops.backends import cuda_emulation_setting
from tests.dropin.loops import SnapshotLoop, parametrize_layers
from tests.helpers import NODES, make_edge_case_graph

# Each copies data to or from the host, or has a data-dependent output shape.
SYNCHRONIZING_OPS = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
SYNCHRONIZING_OPS |= {"bincount", "_unique2", "unique_consecutive", "lift_fresh", "_coalesce"}


class SynchronizationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.overloadpacket.__name__
        has_mask = name.startswith("index") and isinstance(args[1], list)
        if name in SYNCHRONIZING_OPS or (has_mask and any(getattr(x, "dtype", None) == torch.bool for x in args[1])):
            self.counts[name] += 1
        return op(*args, **(kwargs or {}))


@pytest.fixture(autouse=True)
def emulate_cuda():
    clear_cache()
    with cuda_emulation_setting.override(True):
        yield


def count_synchronizations(function):
    with pytest.MonkeyPatch.context() as monkeypatch, SynchronizationCounter() as counter:
        # These read a tensor without an ATen call.
        for name in ("tolist", "numpy"):
            monkeypatch.setattr(torch.Tensor, name, lambda *_, name=name, **__: pytest.fail(f"Called {name}."))
        function()
    return counter.counts


def assert_holds_edges(graph, edge_index, edge_weight):
    assert torch.equal(graph.edge_index, edge_index)
    assert torch.equal(graph.edge_weight, edge_weight)


@parametrize_layers
def test_loop_on_same_tensors_matches_cpu_without_synchronization(name):
    loop = SnapshotLoop(name, 3)
    results = loop.compute_gradients()
    assert not count_synchronizations(loop.compute_gradients)
    with cuda_emulation_setting.override(False):
        torch.testing.assert_close(results, loop.compute_gradients())


@pytest.mark.parametrize("name", [name for name in dropin.__all__ if name != "ASTGCN"])
def test_small_inference_matches_cpu_without_triton(name):
    loop = SnapshotLoop(name, 2)
    with torch.no_grad():
        with record_kernels() as log:
            loss = loop()
        with cuda_emulation_setting.override(False):
            torch.testing.assert_close(loss, loop())
    assert not [kernel for _, kernel in log if kernel.startswith("triton")]


def test_single_lstm_layer_matches_cpu():
    loop = SnapshotLoop("DyGrEncoder", 3)
    loop.layer = dropin.DyGrEncoder(3, 1, "add", 5, 1).double()
    results = loop.compute_gradients()
    with cuda_emulation_setting.override(False):
        torch.testing.assert_close(results, loop.compute_gradients())


def test_attention_outside_pairs_is_ignored():
    loop = SnapshotLoop("ChebConvAttention", 1)
    expected = loop.compute_gradients()
    pairs = loop.layer.conv.pairs(loop.edge_index, NODES)
    values = loop.attention[:, pairs.source, pairs.target]
    loop.attention.fill_(torch.nan)[:, pairs.source, pairs.target] = values
    torch.testing.assert_close(loop.compute_gradients(), expected)


@pytest.mark.parametrize("name", ["GConvGRU", "TGCN", "DyGrEncoder"])
def test_new_copies_synchronize_once_per_snapshot(name):
    loop = SnapshotLoop(name, 3)
    loop.compute_gradients()
    assert count_synchronizations(lambda: loop.compute_gradients(copy_edges=True)).total() == 3


def test_max_aggregation_needs_no_synchronization():
    loop = SnapshotLoop("DyGrEncoder", 2)
    loop.layer = dropin.DyGrEncoder(4, 2, "max", 5, 1).double()
    loop.compute_gradients()
    assert not count_synchronizations(loop.compute_gradients)


@pytest.mark.parametrize("name", ["GConvGRU", "TGCN", "DCRNN", "DyGrEncoder", "EvolveGCNO"])
def test_learned_weights_need_no_synchronization(name):
    loop = SnapshotLoop(name, 2)
    loop.edge_weight.requires_grad_()
    before = loop.compute_gradients()[0]
    loop.edge_weight.data[0] = 3
    assert not count_synchronizations(loop.compute_gradients)
    assert loop.compute_gradients()[0] != before


@pytest.mark.parametrize(
    ("name", "option", "values", "other_values"),
    [("GConvLSTM", "lambda_max", 2.5, 3.5), ("ChebConvAttention", "batch", [0] * 7 + [1], [0] + [1] * 7)],
)
def test_tensor_options_are_read_once_and_changes_are_detected(name, option, values, other_values):
    loop = SnapshotLoop(name, 2)
    tensor = torch.tensor(values)
    before = loop.compute_gradients(**{option: tensor})[0]
    assert not count_synchronizations(lambda: loop.compute_gradients(**{option: tensor}))
    tensor.copy_(torch.tensor(other_values))
    assert loop(**{option: tensor}) == loop(**{option: tensor.clone()}) != before
    tensor.data.copy_(torch.tensor(values))
    with pytest.raises(RuntimeError, match=f"{option} was modified without updating its version counter"):
        loop(**{option: tensor})


def test_views_and_several_copies_are_recognized():
    edge_index, edge_weight = make_edge_case_graph()
    edges = torch.stack([edge_index, edge_index, edge_index.flip(0)])
    weights = torch.stack([edge_weight, edge_weight, 2 * edge_weight])

    def get_graphs():
        return [as_graph(edges[step], weights[step, :, None], NODES) for step in range(3)]

    get_graphs()
    assert not count_synchronizations(get_graphs)
    for step, graph in enumerate(get_graphs()):
        assert_holds_edges(graph, edges[step], weights[step])
    assert as_graph(edges[0], weights[0, :, None], NODES + 1).num_nodes == NODES + 1
    assert as_graph(edges[0], None, NODES).edge_weight.eq(1).all()


@pytest.mark.parametrize("is_inference", [False, True])
def test_tracked_changes_give_new_graph(is_inference):
    with torch.inference_mode(is_inference):
        edge_index, edge_weight = make_edge_case_graph()
        changes = [
            lambda: None,
            lambda: edge_weight.mul_(2),
            lambda: edge_index[1, :1].fill_(7),
            lambda: edge_weight.detach().add_(1),
            *[lambda: setattr(edge_weight, "data", edge_weight + 1)] * 6,
        ]
        for change in changes:
            change()
            assert_holds_edges(as_graph(edge_index, edge_weight, NODES), edge_index, edge_weight)


def test_new_aliases_with_own_version_counters_are_compared():
    edge_index, edge_weight = make_edge_case_graph()
    for _ in range(4):
        assert_holds_edges(as_graph(edge_index, edge_weight.mul_(2).data, NODES), edge_index, edge_weight)


def test_frozen_parameter_is_compared():
    edge_index, values = make_edge_case_graph()
    edge_weight = torch.nn.Parameter(values, requires_grad=False)
    for _ in range(2):
        edge_weight.data.mul_(2)
        assert_holds_edges(as_graph(edge_index, edge_weight, NODES), edge_index, edge_weight)


def test_imported_memory_is_compared():
    edge_index, owner = make_edge_case_graph()
    edge_weight = torch.from_dlpack(owner)
    for _ in range(2):
        owner.mul_(2)
        assert_holds_edges(as_graph(edge_index, edge_weight, NODES), edge_index, owner)


@pytest.mark.parametrize("index", [0, 1])
def test_untracked_write_fails_assertion_unless_version_is_incremented(index):
    edges = make_edge_case_graph()
    as_graph(*edges, NODES)
    torch.from_dlpack(edges[index]).view(-1)[0] = 2
    with pytest.raises(RuntimeError, match="edge_index or edge_weight was modified without updating its version"):
        as_graph(*edges, NODES)
    assert len(cache.STALE_GRAPH_MESSAGE) < 255
    torch.autograd.graph.increment_version(edges[index])
    assert_holds_edges(as_graph(*edges, NODES), *edges)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda edges, weight: (edges.T, weight), "Transpose"),
        (lambda edges, weight: (edges, weight[:1]), "one weight for each"),
        (lambda edges, weight: (edges, weight.fill_(torch.nan)), "finite edge weights"),
    ],
)
def test_invalid_edges_raise_after_valid_ones(change, message):
    edge_index = make_edge_case_graph()[0]
    edge_weight = torch.ones(edge_index.size(1))
    as_graph(edge_index, edge_weight, NODES)
    with pytest.raises(ValueError, match=message):
        as_graph(*change(edge_index, edge_weight), NODES)


def test_identity_cache_keeps_neither_tensors_nor_graphs_alive():
    edge_index, edge_weight = make_edge_case_graph()
    entry_count = len(cache._graphs_by_identity._entries)
    for _ in range(3):
        as_graph(edge_index.clone(), edge_weight.clone(), NODES)
    assert len(cache._graphs_by_identity._entries) <= entry_count
    reference = weakref.ref(as_graph(edge_index, edge_weight, NODES))
    clear_cache()
    gc.collect()
    assert reference() is None


def test_capture_keeps_known_graph_alive_and_rejects_new_tensors(monkeypatch):
    edges = make_edge_case_graph()
    with torch.inference_mode():
        inference_edges = make_edge_case_graph()
    reference = weakref.ref(as_graph(*edges, NODES))
    as_graph(*inference_edges, NODES)
    monkeypatch.setattr(cache, "_captured_graphs", set())
    for module in (cache, identity):
        monkeypatch.setattr(module, "is_capturing", lambda: True)
    assert as_graph(*edges, NODES) is as_graph(*inference_edges, NODES) is reference()
    with pytest.raises(RuntimeError, match="during a CUDA graph capture"):
        as_graph(*make_edge_case_graph(), NODES)
    clear_cache()
    gc.collect()
    assert isinstance(reference(), Graph)
