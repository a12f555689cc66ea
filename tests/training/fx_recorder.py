"""A recorder for the CPU. Like a CUDA graph, it freezes Python state and reads tensors by address."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch.fx.experimental.proxy_tensor import make_fx, set_meta
from torch.utils._python_dispatch import TorchDispatchMode

from pyg_st_ext.ops import use_backend
from pyg_st_ext.ops.backends import cuda_emulation_setting
from pyg_st_ext.training.capture.recorder import recorder_setting

aten = torch.ops.aten
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class SynchronizationDetector(TorchDispatchMode):
    """Rejects the operations that read a value on the host, or copy an array from it."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.index.Tensor:
            synchronizes = any(index is not None and index.dtype == torch.bool for index in args[1])
        elif func is aten.lift_fresh.default:
            synchronizes = args[0].dim() > 0
        else:
            synchronizes = not SYNCHRONIZING_TAGS.isdisjoint(func.tags)
        if synchronizes:
            raise RuntimeError(f"called a synchronizing operation, {func}")
        return func(*args, **kwargs or {})


def set_meta_except_for_tensors(proxy, value):
    """Their metadata is unused here, and takes most of the time of a trace."""
    return proxy if isinstance(value, torch.Tensor) else set_meta(proxy, value)


class FxRecorder:
    def warm_up(self):
        return nullcontext()

    def fits_in_memory(self):
        return True

    def forbid_synchronization(self):
        return SynchronizationDetector()

    def record(self, function):
        def run_function():
            self.outputs = function()
            return self.outputs

        with patch("torch.fx.experimental.proxy_tensor.set_meta", set_meta_except_for_tensors):
            self.graph = make_fx(run_function)()
        # Replacing a parameter's `data` must not reach the recording.
        for node in self.graph.graph.find_nodes(op="get_attr"):
            store = next(
                (s for s in (self.graph._parameters, self.graph._buffers) if node.target in s), vars(self.graph)
            )
            store[node.target] = store[node.target].data

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for output, value in zip(self.outputs, self.graph(), strict=True):
                output.copy_(value)

    def release(self):
        self.graph = self.outputs = None


@contextmanager
def emulate_capture(recorder=FxRecorder):
    # `make_fx` cannot see sparse tensors, or the launches of Triton or numba.
    with cuda_emulation_setting.override(True), use_backend("dense"), recorder_setting.override(recorder):
        yield
