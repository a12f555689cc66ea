"""A step function that warms up, is recorded and verified, and is then replayed."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import cache
from pyg_st_ext.training.capture.guard import SCALAR_TYPES, StateGuard, find_observer, get_host_random_state
from pyg_st_ext.training.capture.optimizer import CAPTURABLE_TYPES, DeviceLearningRates, is_capturable
from pyg_st_ext.training.capture.recorder import Recorder, can_record, create_recorder
from pyg_st_ext.training.capture.verification import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, StateSnapshot, check_close

# The first step fills caches, compiles and creates the optimizer's state. The second shows what every step changes.
WARMUP_STEPS = 2
# A recording is released when none of this many consecutive calls has matched its arguments.
RECENT_CALLS = 8
# Each call without a recording costs 1 and each replay earns 1. Without credit, recording is not worth its cost.
MAX_CREDIT = 32
RECORDING_COST = 4


class CudaGraphWarning(RuntimeWarning):
    """A step runs eagerly, because it could not be captured as a CUDA graph."""


@dataclass
class _Recording:
    signature: list[Any]
    inputs: list[Any]
    outputs: list[Any]
    output_spec: TreeSpec
    gradients: list[tuple[Tensor, Tensor | None]]
    written: list[Tensor]
    # The graph reads these by address, and their caches may evict them.
    cached_results: list[Any]


class CapturedStep:
    """The result of :func:`capture_step`.

    Attributes:
        fallback_reason: Why all further calls run eagerly, or None.
        replay_count: How many calls were replays.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        get_other_state: Callable[[], Sequence[Tensor]] = tuple,
        warn_if_unsupported: bool = True,
    ) -> None:
        self.function = function
        self.model = model
        self.optimizer = optimizer
        self.get_other_state = get_other_state
        self.warn_if_unsupported = warn_if_unsupported
        self.fallback_reason: str | None = None
        self.replay_count = 0
        self._credit = MAX_CREDIT
        self._signatures: deque[list[Any]] = deque(maxlen=RECENT_CALLS)
        self._guard: StateGuard | None = None
        self._recorder: Recorder | None = None
        self._recording: _Recording | None = None
        self._learning_rates: DeviceLearningRates | None = None

    @property
    def is_captured(self) -> bool:
        return self._recording is not None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, spec = tree_flatten((args, kwargs))
        if self.fallback_reason is not None:
            return self._run_eagerly(leaves, spec)
        if self._guard is not None and not self._guard.is_valid():
            self.release()
        signature = _compute_signature(leaves, spec)
        if self._recording is not None and signature == self._recording.signature:
            self._signatures.append(signature)
            return self._replay(self._recording, leaves)
        if not can_record(self._get_device()):
            return self._run_eagerly(leaves, spec)
        if self._recording is not None and self._recording.signature not in self._signatures:
            self.release()
        call_count = self._signatures.count(signature)
        self._signatures.append(signature)
        if self._recording is not None:
            return self._run_eagerly(leaves, spec)
        self._credit -= 1 if call_count < WARMUP_STEPS else RECORDING_COST
        if reason := self._find_unsupported_input(leaves):
            self._fall_back(reason, self.warn_if_unsupported)
        elif call_count < WARMUP_STEPS:
            return self._warm_up(leaves, spec, is_first=call_count == 0)
        elif self._try_recording(leaves, spec, signature):
            return self._copy_outputs()
        return self._run_eagerly(leaves, spec)

    def release(self) -> None:
        """Free the graph and its memory. Later calls warm up and capture again."""
        self._signatures.clear()
        self._guard = self._recording = self._learning_rates = None
        if self._recorder is not None:
            self._recorder.release()

    def _get_device(self) -> torch.device:
        return next((tensor.device for tensor in self.model.parameters()), torch.device("cpu"))

    def _list_state(self) -> list[Tensor]:
        """Return the tensors that a step may write, apart from the optimizer's state."""
        groups = [] if self.optimizer is None else self.optimizer.param_groups
        optimized = [parameter for group in groups for parameter in group["params"]]
        tensors = [*self.model.parameters(), *self.model.buffers(), *optimized, *self.get_other_state()]
        return [tensor for tensor in dict.fromkeys(tensors) if tensor.layout == torch.strided]

    def _list_parameters(self) -> list[Tensor]:
        return [tensor for tensor in self._list_state() if tensor.is_leaf and tensor.is_floating_point()]

    def _list_optimizer_state(self) -> list[Tensor]:
        states = [] if self.optimizer is None else self.optimizer.state.values()
        return [value for state in states for value in state.values() if isinstance(value, Tensor)]

    def _find_unsupported_input(self, leaves: list[Any]) -> str | None:
        if self._credit < 0:
            return "the arguments' shapes, or attributes of the model or the optimizer, change too often"
        for leaf in leaves:
            if isinstance(leaf, Tensor) and (leaf.requires_grad or leaf.layout != torch.strided):
                return "a tensor argument is sparse or requires a gradient"
            if not isinstance(leaf, (Tensor, Graph, *SCALAR_TYPES)):
                return f"an argument is a {type(leaf).__name__}, instead of a tensor, a Graph, a number or a string"
        if self.optimizer is not None and not is_capturable(self.optimizer):
            names = ", ".join(cls.__name__ for cls in CAPTURABLE_TYPES)
            return f"only {names} without hooks can be captured; step this optimizer outside the function"
        if any(parameter.device != self._get_device() for parameter in self.model.parameters()):
            return "the parameters are on several devices"
        return find_observer(self.model, self._list_state())

    def _fall_back(self, reason: str, warn: bool = True) -> None:
        self.fallback_reason = reason
        self.release()
        if warn:
            message = f"The step runs eagerly instead of as a CUDA graph: {reason}."
            warnings.warn(message, CudaGraphWarning, stacklevel=3)

    def _call_function(self, leaves: list[Any], spec: TreeSpec) -> Any:
        if torch.is_grad_enabled():
            for parameter in self._list_parameters():
                parameter.grad = None
        args, kwargs = tree_unflatten(leaves, spec)
        try:
            # A live autograd graph would tie the next backward pass to this step's stream.
            return tree_map_only(Tensor, Tensor.detach, self.function(*args, **kwargs))
        finally:
            # Under the caller's autocast, a recording would read the weights that an earlier step has cast.
            torch.clear_autocast_cache()

    def _run_eagerly(self, leaves: list[Any], spec: TreeSpec) -> Any:
        device = self._get_device()
        return self._call_function([leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves], spec)

    def _use_device_learning_rates(self, is_recording: bool = False) -> AbstractContextManager[None]:
        if self.optimizer is None:
            return nullcontext()
        self._learning_rates = self._learning_rates or DeviceLearningRates(self.optimizer, self._get_device())
        self._learning_rates.update_tensors()
        return self._learning_rates.substitute_tensors(is_recording)

    def _warm_up(self, leaves: list[Any], spec: TreeSpec, is_first: bool) -> Any:
        """Take an ordinary step, and check it for effects on the host, which a replay would skip."""
        device = self._get_device()
        self._recorder = self._recorder or create_recorder(device)
        random_state = get_host_random_state(device)
        with self._use_device_learning_rates(), self._recorder.warm_up(), _record_optimizer_steps() as optimizers:
            outputs = self._run_eagerly(leaves, spec)
        reason = None
        if any(optimizer is not self.optimizer for optimizer in optimizers):
            reason = "the function steps an optimizer that was not passed to capture_step"
        elif self._learning_rates is not None and self._learning_rates.is_written:
            reason = "the function sets the learning rate; step the scheduler outside of it"
        elif not all(isinstance(leaf, Tensor | None) for leaf in tree_flatten(outputs)[0]):
            reason = "the function returns a value that is not a tensor"
        elif not is_first and self._guard is not None and not self._guard.is_valid():
            reason = "the step assigns an attribute of a module or of the optimizer"
        elif not is_first and get_host_random_state(device) != random_state:
            reason = "the step draws random numbers on the host"
        if reason is None:
            self._guard = self._create_guard()
        else:
            self._fall_back(reason, self.warn_if_unsupported)
        return outputs

    def _create_guard(self) -> StateGuard:
        return StateGuard(self.model, self.optimizer, self._list_state())

    def _try_recording(self, leaves: list[Any], spec: TreeSpec, signature: list[Any]) -> bool:
        """Take this step as the first replay. On failure, leave the state as it was before the step."""
        assert self._recorder is not None
        if not self._recorder.fits_in_memory():
            self._fall_back("a graph would hold too much of the device's free memory", self.warn_if_unsupported)
            return False
        snapshot = reason = None
        try:
            snapshot = StateSnapshot([*self._list_state(), *self._list_optimizer_state()], self._get_device())
            self._record_and_verify(self._recorder, snapshot, leaves, spec, signature)
        except Exception as error:  # An error of the function itself recurs in the eager step.
            reason = _describe_error(error)
        if reason is None:
            return True
        if snapshot is not None:
            snapshot.restore()
        # A value that the recording has cached was never computed.
        increment_version(list(self.model.parameters()))
        self._fall_back(reason)
        return False

    def _record_and_verify(
        self, recorder: Recorder, snapshot: StateSnapshot, leaves: list[Any], spec: TreeSpec, signature: list[Any]
    ) -> None:
        device = self._get_device()
        inputs = [leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        parameters = self._list_parameters() if torch.is_grad_enabled() else []
        weights = [*self.model.parameters()]
        # A value that is cached by a weight's version must be computed within the recording.
        increment_version(weights)
        # A synchronization is an ordinary error here, but would invalidate a capture.
        with self._use_device_learning_rates(), recorder.warm_up(), recorder.forbid_synchronization():
            expected_outputs = tree_flatten(self._call_function(inputs, spec))[0]
        expected_outputs = [output.clone() for output in _select_tensors(expected_outputs)]
        expected_gradients = _select_tensors([parameter.grad for parameter in parameters])
        snapshot.restore()
        increment_version(weights)
        versions = {buffer: buffer._version for buffer in self.model.buffers()}
        results: list[Any] = []

        def run_step() -> list[Tensor]:
            results.extend(tree_flatten(self._call_function(inputs, spec)))
            return _select_tensors([*results[0], *(parameter.grad for parameter in parameters)])

        with self._use_device_learning_rates(is_recording=True):
            recorder.record(run_step)
        snapshot.restore()
        outputs, output_spec = results
        gradients = [(parameter, parameter.grad) for parameter in parameters]
        written = [*weights, *(buffer for buffer, version in versions.items() if buffer._version != version)]
        cached_results = [list(instance._results.values()) for instance in list(cache._instances.values())]
        recording = _Recording(signature, inputs, outputs, output_spec, gradients, written, cached_results)
        self._launch(recording, leaves)
        check_close("outputs", _select_tensors(outputs), expected_outputs, OUTPUT_TOLERANCE)
        actual_gradients = _select_tensors([gradient for _, gradient in gradients])
        check_close("gradients", actual_gradients, expected_gradients, GRADIENT_TOLERANCE)
        self._recording = recording
        self._guard = self._create_guard()

    def _replay(self, recording: _Recording, leaves: list[Any]) -> Any:
        self._credit = min(MAX_CREDIT, self._credit + 1)
        self._launch(recording, leaves)
        return self._copy_outputs()

    def _launch(self, recording: _Recording, leaves: list[Any]) -> None:
        assert self._recorder is not None
        for static, leaf in zip(recording.inputs, leaves, strict=True):
            if isinstance(static, Tensor):
                # The caller may overwrite a pinned tensor as soon as the call returns.
                static.copy_(leaf, non_blocking=not leaf.is_cpu)
        if self._learning_rates is not None:
            self._learning_rates.update_tensors()
        self._recorder.replay()
        increment_version(recording.written)
        for parameter, gradient in recording.gradients:
            if parameter.grad is not gradient:
                parameter.grad = gradient

    def _copy_outputs(self) -> Any:
        assert self._recording is not None
        self.replay_count += 1
        outputs = [None if output is None else output.clone() for output in self._recording.outputs]
        return tree_unflatten(outputs, self._recording.output_spec)


def capture_step(function: Callable[..., Any], model: nn.Module, optimizer: Optimizer | None = None) -> CapturedStep:
    """Return a callable that runs `function` as one CUDA graph, or eagerly if `model` is not on a CUDA device.

    The third call with the same shapes is captured, and compared with an eager step from the same state. Later calls
    copy their tensors to static buffers and replay the graph; those with other shapes run eagerly. If the step cannot
    be captured or its replay differs, it warns once with :class:`CudaGraphWarning`, and all calls run eagerly.

    Each call starts without gradients, moves its tensors to the model's device, and returns detached tensors. A change
    of an attribute of `model` or `optimizer` causes a new capture. Other Python values that `function` reads are
    frozen, so pass them as tensors. It must write only to `model` and `optimizer`, since the comparison runs it twice.

    Args:
        function: A whole step: the forward pass, and optionally the backward pass, clipping and `optimizer.step()`.
            It takes tensors, graphs and constants, and returns tensors.
        model: A module with all parameters and buffers that `function` uses.
        optimizer: The `Adam`, `AdamW` or `SGD` that `function` steps. It is switched to its fused kernel, and its
            learning rate may change between calls. Step any other optimizer after the call.
    """
    if not callable(function):
        raise TypeError(f"Expected function to be callable, got {type(function).__name__}.")
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected model to be a torch Module, got {type(model).__name__}.")
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"Expected optimizer to be a torch Optimizer or None, got {type(optimizer).__name__}.")
    return CapturedStep(function, model, optimizer)


def _compute_signature(leaves: list[Any], spec: TreeSpec) -> list[Any]:
    """Return what must be equal between a recorded call and a replay."""
    autocast = [torch.is_autocast_enabled(name) and torch.get_autocast_dtype(name) for name in ("cuda", "cpu")]
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_anomaly_enabled()
    return [spec, autocast, modes, *map(_describe_argument, leaves)]


def _describe_argument(leaf: Any) -> tuple[Any, ...]:
    if isinstance(leaf, Tensor):
        return Tensor, leaf.shape, leaf.dtype, leaf.layout, leaf.requires_grad
    return type(leaf), leaf if isinstance(leaf, (Graph, *SCALAR_TYPES)) else None


def _select_tensors(values: Sequence[Any]) -> list[Tensor]:
    return [value for value in values if isinstance(value, Tensor)]


def _describe_error(error: BaseException) -> str:
    """A capture that cannot end raises a second error, which hides the cause."""
    errors = [error] if error.__context__ is None else [error.__context__, error]
    return "; then ".join(str(each).strip().partition("\n")[0].rstrip(".") or type(each).__name__ for each in errors)


@contextmanager
def _record_optimizer_steps() -> Iterator[list[Optimizer]]:
    optimizers: list[Optimizer] = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: optimizers.append(optimizer)):
        yield optimizers
