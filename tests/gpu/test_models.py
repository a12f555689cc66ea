"""Full training steps on the GPU kernels: results, host synchronization and device placement."""

import copy
import re
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from pyg_st_ext import Forecaster, GraphSeries, build_model
from pyg_st_ext.graph import Graph, clear_cache
from pyg_st_ext.ops import use_backend
from tests.gpu.devices import DEVICE, needs_cuda
from tests.helpers import (
    NODES,
    OpRecorder,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_ring,
    randomize_parameters,
)
from tests.models.registered import (
    HORIZON,
    WINDOW,
    build_default_model,
    build_random_model,
    build_variant,
    make_series,
    parametrize_models,
)

# Small sizes, because Triton's interpreter runs each program in Python.
SMALL_OPTIONS = {
    "astgcn": {"hidden_channels": 5},
    "dgcn": {"hidden_channels": 4},
    "pdformer": {"hidden_channels": 8, "skip_channels": 8, "num_layers": 2, "hops": 2},
    "staeformer sparse": {"embedding_channels": 4, "adaptive_channels": 4, "feed_forward_channels": 8},
    "dcrnn": {"hidden_channels": 16, "num_layers": 1},
    "stsgcn": {"hidden_channels": 4},
}
# Each copies data to the host, or has a data-dependent output shape.
SYNCHRONIZING_OPS = {
    "_local_scalar_dense",
    "item",
    "is_nonzero",
    "equal",
    "allclose",
    "nonzero",
    "masked_select",
    "bincount",
}
SYNCHRONIZING_OPS |= {"_unique2", "unique_consecutive", "lift_fresh"}


def run_training_step(model, x, *graph, **kwargs):
    out = model(x, *graph, **kwargs)
    return [out, *torch.autograd.grad(out.square().mean(), list(model.parameters()))]


@pytest.mark.parametrize("name", SMALL_OPTIONS)
def test_triton_training_step_matches_reference(name):
    model = (
        randomize_parameters(build_variant(build_model, name, make_series(), 3, 2, **SMALL_OPTIONS[name]), 0.2)
        .eval()
        .to(DEVICE)
    )
    x, results = make_leaf(2, 3, NODES, 3).to(DEVICE), []
    for backend in ("triton", "reference"):
        with use_backend(backend):
            out = model(x)
            with OpRecorder() as recorder:
                results.append([out, *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])])
        assert not any("bag" in op_name or "sampled" in op_name for op_name in recorder.op_names)
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)


@parametrize_models(is_trainable=True)
@use_backend("auto" if DEVICE == "cuda" else "torch")  # On the CPU, "auto" may read values.
def test_training_step_on_prepared_graph_has_no_host_synchronization(name):
    model, graph = build_default_model(name).to(DEVICE).train(), Graph(*make_edge_case_graph(), NODES)
    x, y = torch.randn(2, WINDOW, NODES, 3, device=DEVICE), torch.randn(2, HORIZON, NODES, 2, device=DEVICE)
    run_training_step(model, x, graph, y=y)
    with OpRecorder() as recorder:
        run_training_step(model, x, graph, y=y)
    assert not recorder.op_names & SYNCHRONIZING_OPS
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_training_step(model, x, graph, y=y)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@parametrize_models(is_trainable=True)
def test_new_tensors_use_input_device(name):
    """A tensor created on the default device would be on `meta`, and would raise or give a `meta` result."""
    model, x, (edge_index, weight) = (
        build_random_model(name).train(),
        make_leaf(2, WINDOW, NODES, 3),
        make_edge_case_graph(),
    )
    clear_cache()
    with torch.device("meta"):
        results = run_training_step(model, x, edge_index.flip(1), weight.flip(0), y=x[:, :HORIZON, :, :2].detach())
    assert all(result.is_cpu and result.isfinite().all() for result in results)


class CudaAutocast(TorchFunctionMode):
    """Emulates CUDA autocast, which upcasts more ops to float32 than CPU autocast. The list is from torch's header."""

    def __init__(self):
        super().__init__()
        header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text(encoding="utf-8")
        op_lists = re.findall(r"#define AT_FORALL_(?:FP32|DIFFERENT)\w*\(_\)((?:.*\\\n)+.*)", header)
        self.float32_ops = set(re.findall(r"_\((?:ADD_NS\()?(\w+)", "".join(op_lists)))
        assert {"softmax", "sum", "exp", "layer_norm"} <= self.float32_ops

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.float32_ops and torch.is_autocast_enabled("cpu"):
            args = tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == torch.bfloat16 else x, args)
        return function(*args, **(kwargs or {}))


@parametrize_models(is_trainable=True)
def test_cuda_autocast_is_close_to_float32(name):
    model, x = (
        build_random_model(name).float().to(DEVICE),
        torch.randn(3, WINDOW, NODES, 3, device=DEVICE, requires_grad=True),
    )
    expected = model(x)
    with torch.autocast(DEVICE, torch.bfloat16), CudaAutocast():
        bfloat16_out = model(x)
    torch.testing.assert_close(bfloat16_out.float(), expected, rtol=0, atol=0.05 * expected.abs().max().item())
    actual_grad, expected_grad = (
        torch.autograd.grad(out.sum(), [x, *model.parameters()])[0].flatten() for out in (bfloat16_out, expected)
    )
    assert torch.cosine_similarity(actual_grad, expected_grad, dim=0, eps=0) > 0.9


@needs_cuda
@pytest.mark.parametrize("backend", ["auto", "torch", "triton"])
@parametrize_models(is_trainable=True)
def test_gpu_matches_cpu(name, backend):
    model, x = build_random_model(name), make_leaf(2, WINDOW, NODES, 3)
    expected = model(x)
    with use_backend(backend):
        actual = copy.deepcopy(model).cuda()(x.cuda()).cpu()
    assert_same_function(actual, expected, [x], tolerance=1e-7)


@needs_cuda
@pytest.mark.parametrize("name", ["dcrnn", "gconvlstm", "tgcn", "astgcn"])
def test_cuda_graph_and_compiled_step_match_eager(name):
    model = build_model(name, GraphSeries(torch.zeros(9, 300), make_ring(300)), 2, 2).cuda()
    x, cuda_graph = torch.randn(4, 2, 300, 1, device="cuda"), torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_training_step(model, x)
    with torch.cuda.graph(cuda_graph, stream=stream):
        replayed = run_training_step(model, x)
    x.normal_()
    cuda_graph.replay()
    torch.testing.assert_close(replayed, run_training_step(model, x), rtol=1e-3, atol=1e-5)
    if name == "dcrnn":
        torch.compiler.reset()
        torch.testing.assert_close(
            run_training_step(torch.compile(model, fullgraph=True), x), replayed, rtol=1e-3, atol=1e-5
        )


@needs_cuda
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_forecaster_trains_on_gpu(precision):
    data = GraphSeries((torch.arange(200.0)[:, None] + torch.arange(NODES)).sin(), *make_edge_case_graph())
    forecaster = Forecaster("dcrnn", 4, 2).fit(data, data, max_epochs=5, precision=precision, enable_progress_bar=False)
    assert next(forecaster.model.parameters()).is_cuda
    assert forecaster.evaluate(data).loc["all", "mae"] < 0.3
