"""`capture_step` in a user's own loop, with the CPU recorder."""

import random
import subprocess
import sys
import weakref
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.ops.cache import MAX_RESULTS
from pyg_st_ext.training import CudaGraphWarning, capture_step
from tests.training.fx_recorder import FxRecorder, emulate_capture

pytestmark = pytest.mark.filterwarnings("error::pyg_st_ext.training.capture.step.CudaGraphWarning")


class Loop:
    """A model with dropout and batch statistics, its optimizer and its schedule."""

    def __init__(self, optimizer=torch.optim.AdamW, transform=lambda loop, loss: loss):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 6, False), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1)).double()
        self.optimizer = optimizer(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.transform = transform

    def run_step(self, x):
        self.optimizer.zero_grad()
        loss = self.transform(self, self.model(x).square().mean())
        loss.backward()
        self.optimizer.step()
        return loss

    def train(self, step, sizes, intervene):
        random.seed(0)
        np.random.seed(0)
        losses = []
        for index, size in enumerate(sizes):
            intervene(self, index)
            losses.append(step(torch.randn(size, 3, dtype=torch.float64)))
            self.scheduler.step()
        return losses


def compare_with_eager_loop(sizes=(4,) * 8, intervene=lambda loop, index: None, recorder=FxRecorder, **options):
    eager = Loop(**options)
    expected = eager.train(eager.run_step, sizes, intervene)
    loop = Loop(**options)
    step = capture_step(loop.run_step, loop.model, loop.optimizer)
    with emulate_capture(recorder):
        losses = loop.train(step, sizes, intervene)
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(loop.model.state_dict(), eager.model.state_dict())
    torch.testing.assert_close(loop.optimizer.state_dict()["state"], eager.optimizer.state_dict()["state"])
    assert isinstance(loop.optimizer.param_groups[0]["lr"], float)
    return step


def assert_falls_back(reason, **options):
    with pytest.warns(CudaGraphWarning, match=reason) as caught:
        step = compare_with_eager_loop(**options)
    assert [warning.category for warning in caught].count(CudaGraphWarning) == 1
    assert not step.is_captured


@pytest.mark.parametrize(
    "optimizer", [torch.optim.Adam, torch.optim.AdamW, lambda *args, lr: torch.optim.SGD(*args, lr=lr, momentum=0.9)]
)
def test_replays_match_eager_steps(optimizer):
    assert compare_with_eager_loop(optimizer=optimizer).replay_count == 6


def test_other_shapes_run_eagerly_between_replays():
    assert compare_with_eager_loop([2, 4, 4, 4, 3, 4, 3, 4]).replay_count == 3


def test_persistent_new_shape_is_captured_instead():
    assert compare_with_eager_loop([4] * 3 + [5] * 12).replay_count == 3


CHANGES = {
    "weight decay": lambda loop: loop.optimizer.param_groups[0].update(weight_decay=0.5),
    "requires_grad": lambda loop: loop.model[0].requires_grad_(False),
    "eval mode": lambda loop: loop.model[2].eval(),
    "dropout probability": lambda loop: setattr(loop.model[2], "p", 0.6),
    "submodule": lambda loop: loop.model.__setitem__(2, nn.Tanh()),
    "parameter data": lambda loop: setattr(loop.model[3].weight, "data", loop.model[3].weight.data * 2),
    "batch statistics": lambda loop: setattr(loop.model[1], "running_mean", torch.ones(6).double()),
    "optimizer state": lambda loop: loop.optimizer.load_state_dict(deepcopy(loop.optimizer.state_dict())),
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_of_frozen_state_causes_new_capture(change):
    step = compare_with_eager_loop(intervene=lambda loop, index: index == 4 and CHANGES[change](loop))
    assert step.replay_count == 4


def test_loaded_weights_are_read_without_new_capture():
    def load_weights(loop, index):
        loop.model.load_state_dict({name: value * 0.9 for name, value in loop.model.state_dict().items()})

    assert compare_with_eager_loop(intervene=load_weights).replay_count == 6


def test_attribute_that_changes_at_every_step_falls_back():
    assert_falls_back("change too often", sizes=[4] * 36, intervene=lambda loop, i: setattr(loop.model[2], "p", i / 99))


@pytest.mark.parametrize(
    "owner", [lambda model: model[0].register_forward_hook, lambda model: model[0].weight.register_hook]
)
def test_hook_that_is_added_after_capture_runs(owner):
    calls = []
    assert_falls_back("hook", intervene=lambda loop, i: i == 4 and owner(loop.model)(lambda *_: calls.append(i)))
    assert len(calls) == 2 * 4


def count_in_attribute(loop, loss):
    loop.model.count = getattr(loop.model, "count", 0) + 1
    return loss * loop.model.count


def set_learning_rate(loop, loss):
    loop.optimizer.param_groups[0]["lr"] = 0.01
    return loss


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda loop, loss: loss * loss.item(), "synchronizing"),
        (lambda loop, loss: loss * random.random(), "random numbers on the host"),
        (lambda loop, loss: loss * np.random.rand(), "random numbers on the host"),
        (count_in_attribute, "assigns an attribute"),
        (set_learning_rate, "sets the learning rate"),
    ],
)
def test_step_with_host_effects_falls_back(transform, reason):
    assert_falls_back(reason, transform=transform)


class FailingRecorder(FxRecorder):
    def record(self, function):
        function()
        raise RuntimeError("capture failed")


class WrongGradientRecorder(FxRecorder):
    def replay(self):
        super().replay()
        for gradient in self.outputs[1:]:
            gradient.mul_(1.1)


class WrongLossRecorder(FxRecorder):
    def replay(self):
        super().replay()
        self.outputs[0].fill_(torch.nan)


class LargeStepRecorder(FxRecorder):
    def fits_in_memory(self):
        return False


@pytest.mark.parametrize(
    ("recorder", "reason"),
    [
        (FailingRecorder, "capture failed"),
        (WrongGradientRecorder, "in its gradients"),
        (WrongLossRecorder, "in its outputs"),
        (LargeStepRecorder, "memory"),
    ],
)
def test_failed_recording_leaves_state_intact(recorder, reason):
    assert_falls_back(reason, recorder=recorder)


def test_optimizer_that_is_not_capturable_falls_back():
    assert_falls_back("step this optimizer outside", optimizer=torch.optim.RMSprop)


def test_optimizer_that_was_not_passed_falls_back():
    loop = Loop(torch.optim.SGD)
    with emulate_capture(), pytest.warns(CudaGraphWarning, match="not passed"):
        capture_step(loop.run_step, loop.model)(torch.randn(4, 3).double())


def test_any_optimizer_can_step_after_captured_backward_pass():
    eager = Loop(torch.optim.RMSprop)
    eager.train(eager.run_step, [4] * 6, lambda *_: None)
    loop = Loop(torch.optim.RMSprop)
    backward = capture_step(lambda x: loop.model(x).square().mean().backward(), loop.model)

    def run_step(x):
        backward(x)
        loop.optimizer.step()
        loop.optimizer.zero_grad()

    with emulate_capture():
        loop.train(run_step, [4] * 6, lambda *_: None)
    assert backward.replay_count == 4
    torch.testing.assert_close(loop.model.state_dict(), eager.model.state_dict())


def test_nested_arguments_constants_and_outputs():
    model = nn.Linear(3, 1)

    def predict(batch, *, scale):
        return {"forecast": model(batch["x"]) * scale, "other": None}

    step = capture_step(predict, model)
    batches = [{"x": torch.randn(4, 3)} for _ in range(6)]
    scales = [2, 2, 2, 2, 3, 2]
    with emulate_capture(), torch.no_grad():
        outputs = [step(batch, scale=scale) for batch, scale in zip(batches, scales, strict=True)]
        expected = [predict(batch, scale=scale) for batch, scale in zip(batches, scales, strict=True)]
    assert step.replay_count == 3
    torch.testing.assert_close(outputs, expected)


@pytest.mark.parametrize(
    ("argument", "output", "reason"),
    [
        (object(), None, "argument is a object"),
        (torch.ones(1, requires_grad=True), None, "gradient"),
        (1, 1.5, "returns"),
    ],
)
def test_unsupported_argument_or_output_falls_back(argument, output, reason):
    with emulate_capture(), pytest.warns(CudaGraphWarning, match=reason):
        assert capture_step(lambda _: output, nn.Linear(1, 1))(argument) == output


def test_replay_increments_versions_of_weights():
    step = compare_with_eager_loop()
    version = step.model[0].weight._version
    step._recorder.replay = lambda: None
    step(torch.randn(4, 3).double())
    assert step.model[0].weight._version > version


def test_recording_keeps_evicted_results_alive():
    def make_scale(graph, value):
        return torch.full((3,), value)

    model = nn.Linear(3, 1)
    graph = Graph(torch.tensor([[0], [1]]))
    step = capture_step(lambda x, graph: model(x * graph.derive(make_scale, 0.5)), model)
    with emulate_capture():
        for _ in range(3):
            step(torch.randn(4, 3), graph)
    reference = weakref.ref(graph.derive(make_scale, 0.5))
    for value in range(MAX_RESULTS):
        graph.derive(make_scale, value)
    assert any(result is reference() for results in step._recording.cached_results for result in results)


def test_cpu_steps_are_eager_and_leave_optimizer_unchanged():
    eager = Loop()
    expected = eager.train(eager.run_step, [4] * 4, lambda *_: None)
    loop = Loop()
    step = capture_step(loop.run_step, loop.model, loop.optimizer)
    torch.testing.assert_close(loop.train(step, [4] * 4, lambda *_: None), expected, rtol=0, atol=0)
    assert not step.is_captured
    assert not loop.optimizer.param_groups[0]["fused"]


def test_capture_step_rejects_swapped_arguments():
    loop = Loop()
    with pytest.raises(TypeError, match="Expected model"):
        capture_step(loop.run_step, loop.optimizer, loop.model)


@pytest.mark.slow
def test_capture_step_does_not_import_lightning():
    code = "import sys; from pyg_st_ext.training import capture_step; assert 'lightning' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
