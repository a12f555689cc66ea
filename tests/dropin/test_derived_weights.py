"""Stacked weights share one autograd node across snapshots. Their values and gradients must never be stale."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load, save
from torch import distributed
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import derived_weights, use_backend
from pyg_st_ext.ops.backends import cuda_emulation_setting
from tests.dropin.loops import SnapshotLoop
from tests.helpers import NODES, randomize_parameters

pytestmark = pytest.mark.parametrize(
    "name", ["GConvGRU", "GConvLSTM", "GCLSTM", "TGCN", "A3TGCN", "AGCRN", "EvolveGCNH"]
)


@pytest.fixture(autouse=True, params=[False, True], ids=["cpu", "cuda path"])
def is_taped(request):
    with cuda_emulation_setting.override(request.param):
        yield request.param


class _NoEntries(dict):
    def get(self, key):
        return None


@contextmanager
def disable_sharing():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(derived_weights, "_entries", _NoEntries())
        yield


def assert_sharing_has_no_effect(name, run):
    """`run(loop)` must return the same tensors as with ordinary autograd in every call."""
    torch.manual_seed(0)
    actual = run(SnapshotLoop(name))
    torch.manual_seed(0)
    with disable_sharing():
        torch.testing.assert_close(actual, run(SnapshotLoop(name)), rtol=1e-9, atol=1e-11)


def get_gradients(module):
    return [parameter.grad for parameter in module.parameters()]


def list_node_names(loss):
    nodes = [loss.grad_fn]
    for node in nodes:
        nodes += {child for child, _ in node.next_functions if child is not None and child not in nodes}
    return [node.name() for node in nodes]


def scale_through_data(loop):
    for parameter in loop.parameters():
        parameter.data.mul_(1.5)


def replace_data(loop):
    for parameter in loop.parameters():
        parameter.data = 1.5 * parameter.data


def step_fused_optimizer(loop):
    for parameter in loop.parameters():
        parameter.grad = torch.ones_like(parameter)
    torch.optim.Adam(loop.parameters(), lr=0.1, fused=True).step()


def load_other_weights(loop, assign=False):
    loop.load_state_dict(load(save(SnapshotLoop(loop.name).state_dict())), assign=assign)


def freeze_alternate_parameters(loop):
    for parameter in list(loop.parameters())[::2]:
        parameter.requires_grad_(False)


def find_weight(loop):
    return next((module, key) for module in loop.layer.modules() for key in module._parameters if "weight" in key)


UPDATES = {
    "data": scale_through_data,
    "replaced data": replace_data,
    "fused optimizer": step_fused_optimizer,
    "in place": randomize_parameters,
    "load": load_other_weights,
    "assign": lambda loop: load_other_weights(loop, assign=True),
    "dtype": lambda loop: loop.float(),
    "dtype and back": lambda loop: loop.float().double(),
    "freeze": freeze_alternate_parameters,
    "prune": lambda loop: prune.l1_unstructured(*find_weight(loop), 0.5),
    "parametrize": lambda loop: parametrize.register_parametrization(*find_weight(loop), torch.nn.Tanh()),
}


def test_snapshots_share_one_node_that_is_freed_with_the_loss(name, is_taped):
    loop = SnapshotLoop(name, 5)
    loss = loop()
    names = list_node_names(loss)
    # These three derive other weights for the first snapshot, which has no state.
    recompute_count = 2 if name in ("GConvGRU", "GCLSTM", "TGCN") else 3
    recompute_count *= not is_taped
    assert (names.count("_SharedNodeBackward"), names.count("_RecomputeBackward")) == (1, recompute_count)
    references = [weakref.ref(parameter) for parameter in loop.parameters()]
    gc.disable()
    try:
        del loss
        getattr(loop.layer, "reinitialize_weight", tuple)()
        assert not any(id(parameter) in key for key in derived_weights._entries for parameter in loop.parameters())
    finally:
        gc.enable()
    del loop
    gc.collect()
    assert not any(reference() is not None for reference in references)


def test_backward_pass_per_snapshot_uses_ordinary_autograd(name):
    loop = SnapshotLoop(name, 1)
    for _ in range(3):
        loss = loop()
        assert "_SharedNodeBackward" not in list_node_names(loss)
        loss.backward()


@pytest.mark.parametrize("update", UPDATES)
def test_update_is_seen_while_earlier_graph_is_alive(name, update):
    loop = SnapshotLoop(name)
    earlier_loss = loop()
    UPDATES[update](loop)
    actual = loop.compute_gradients()
    with disable_sharing():
        torch.testing.assert_close(actual, loop.compute_gradients())
    assert update in ("freeze", "dtype", "dtype and back") or actual[0] != earlier_loss


def test_unfrozen_parameters_get_gradients(name):
    def run(loop):
        freeze_alternate_parameters(loop)
        losses = [loop(), loop.requires_grad_(False)()]
        return losses, loop.requires_grad_().compute_gradients()

    assert_sharing_has_no_effect(name, run)


def test_weights_swapped_for_evaluation_do_not_affect_pending_backward_pass(name):
    def run(loop):
        loss = loop()
        originals = [parameter.data for parameter in loop.parameters()]
        replace_data(loop)
        with torch.no_grad():
            evaluation_loss = loop()
        for parameter, data in zip(loop.parameters(), originals, strict=True):
            parameter.data = data
        loss.backward()
        return evaluation_loss, get_gradients(loop)

    assert_sharing_has_no_effect(name, run)


def test_several_backward_passes_run_each_parameter_hook_once(name):
    def run(loop):
        for parameter in loop.parameters():
            parameter.register_hook(lambda grad: 2 * grad)
        first, second = loop(), loop()
        second.backward(retain_graph=True)
        first.backward()
        (second + loop()).backward()
        return get_gradients(loop)

    assert_sharing_has_no_effect(name, run)


def test_update_before_backward_pass_gives_old_gradient_or_raises(name):
    loop = SnapshotLoop(name)
    expected = loop.compute_gradients()[1:]
    loss = loop()
    randomize_parameters(loop)
    if name in ("GConvGRU", "GConvLSTM", "GCLSTM"):
        torch.testing.assert_close(list(torch.autograd.grad(loss, list(loop.parameters()))), expected)
    else:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_update_that_pygt_allows_before_backward_pass_gives_old_gradient(name):
    if name not in ("TGCN", "A3TGCN", "AGCRN"):
        pytest.skip("has no parameters that PyG-T's backward pass ignores and ours reads")
    loop = SnapshotLoop(name)
    if name == "AGCRN":
        loop.embedding.requires_grad_(False)
    earlier_loss = loop()
    scale_through_data(loop)
    loss = loop()
    with disable_sharing():
        expected = loop.compute_gradients()[1:]
    with torch.no_grad():
        for key, parameter in loop.layer.named_parameters():
            if any(part in key for part in ("conv_", "bias", "pool")):
                parameter.add_(1)
    trainable = [each for each in loop.parameters() if each.requires_grad]
    torch.testing.assert_close(list(torch.autograd.grad(loss, trainable)), expected)
    assert loss != earlier_loss


def test_second_derivative_and_batched_gradients(name):
    def run(loop):
        parameters = list(loop.parameters())
        grads = torch.autograd.grad(loop(), parameters, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
        directions = torch.arange(3.0).double()
        return get_gradients(loop), torch.autograd.grad(loop(), parameters, directions, is_grads_batched=True)

    assert_sharing_has_no_effect(name, run)


def test_functional_calls_use_their_own_weights(name):
    def run(loop):
        weights = dict(loop.named_parameters())
        scaled = {key: 2 * value for key, value in weights.items()}
        loss = loop() + torch.func.functional_call(loop, scaled)
        loss.backward(retain_graph=True)
        return get_gradients(loop), torch.func.grad(lambda values: torch.func.functional_call(loop, values))(scaled)

    assert_sharing_has_no_effect(name, run)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointed_and_ordinary_calls_mix(name, use_reentrant):
    def run(loop):
        loss = loop()
        for _ in range(2):
            loss = checkpoint(lambda value: value * loop(), loss, use_reentrant=use_reentrant)
        loss.backward()
        return get_gradients(loop)

    assert_sharing_has_no_effect(name, run)


def test_autocast_and_grad_mode_do_not_leak_into_later_calls(name):
    loop = SnapshotLoop(name).float()
    expected = loop.compute_gradients()
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16)):
        with context:
            loss = loop()
        torch.testing.assert_close(loop.compute_gradients(), expected)
    loss.backward()
    with disable_sharing(), torch.autocast("cpu", torch.bfloat16):
        loss = loop()
    torch.testing.assert_close(get_gradients(loop), list(torch.autograd.grad(loss, list(loop.parameters()))))


def test_copies_train_their_own_parameters(name):
    loop = SnapshotLoop(name)
    loss = loop()
    copies = copy.deepcopy(loop), pickle.loads(pickle.dumps(loop))
    for replica in copies:
        replica().backward()
    assert all(grad is None for grad in get_gradients(loop))
    loss.backward()
    for replica in copies:
        torch.testing.assert_close(get_gradients(replica), get_gradients(loop))


def test_threads_get_their_own_gradients(name, is_taped):
    if name == "EvolveGCNH":
        pytest.skip("keeps its evolving weight in the module")
    loop = SnapshotLoop(name)
    expected = loop.compute_gradients()

    def compute_gradients(_):
        with cuda_emulation_setting.override(is_taped):
            return loop.compute_gradients()

    with ThreadPoolExecutor(3) as executor:
        for actual in executor.map(compute_gradients, range(9)):
            torch.testing.assert_close(actual, expected)


def test_recorded_step_follows_later_weights(name):
    loop = SnapshotLoop(name)
    graph = Graph(loop.edge_index, loop.edge_weight, NODES)
    del loop.edge_index
    loop.edge_index = graph
    loop.edge_weight = None
    with use_backend("reference"):
        earlier_loss = loop()
        replay = make_fx(lambda: loop.compute_gradients())()
        scale_through_data(loop)
        torch.testing.assert_close(replay(), loop.compute_gradients())
    assert replay()[0] != earlier_loss


@pytest.mark.filterwarnings("ignore:.*find_unused_parameters")
@pytest.mark.parametrize("find_unused_parameters", [False, True])
def test_distributed_data_parallel_reduces_every_gradient(name, find_unused_parameters):
    def run(loop):
        model = torch.nn.parallel.DistributedDataParallel(loop, find_unused_parameters=find_unused_parameters)
        for _ in range(3):
            model().backward()
            scale_through_data(loop)
        return get_gradients(loop)

    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        assert_sharing_has_no_effect(name, run)
    finally:
        distributed.destroy_process_group()
