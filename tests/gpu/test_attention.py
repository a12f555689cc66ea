"""The fused attention kernels against their native forms, and the transformers' CUDA path against their CPU path."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch

from pyg_st_ext.graph import Graph
from pyg_st_ext.models import PDFormer, STAEformer
from pyg_st_ext.ops import Pattern, SparseMatrix, compilation, record_kernels, use_backend, use_recompute
from pyg_st_ext.ops.attention import dense_attention, packed_attention, sparse_attention
from pyg_st_ext.ops.backends import cuda_emulation_setting
from pyg_st_ext.ops.library import flatten_args
from tests.gpu.devices import DEVICE, needs_cuda
from tests.helpers import OpRecorder, assert_same_function, make_ring, randomize_parameters

TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
# The interpreter cannot multiply bfloat16 matrices.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=needs_cuda)]
MODELS = {
    "exact staeformer": (STAEformer, {"mode": "exact"}, {"packed"}),
    "sparse staeformer": (STAEformer, {"mode": "sparse", "num_groups": 0}, {"packed", "sparse"}),
    "pdformer": (PDFormer, {}, {"packed", "dense", "sparse"}),
}


def make_input(*shape):
    return torch.randn(shape, device=DEVICE).half().double().requires_grad_()


def make_sparse_bias(node_count):
    pattern = Pattern.from_pairs(*make_ring(node_count).to(DEVICE), node_count, node_count)[0]
    return SparseMatrix(pattern, torch.randn(pattern.num_entries, device=DEVICE))


def assert_matches_native(operator, make_args, leaves, dtype=torch.float32, tolerance=None):
    with use_backend("triton"), record_kernels() as log:
        actual = operator(*make_args(*(leaf.to(dtype) for leaf in leaves)))
    assert log[0][1].startswith("triton.")
    assert_same_function(actual.double(), operator.native(*make_args(*leaves)), leaves, tolerance or TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("length", "width"), [(12, 38), (16, 8), (17, 26), (67, 38), (3, 1)])
def test_packed_attention_matches_native_form(length, width, dtype):
    outer_count, inner_count = (2, 2) if length <= 16 else (1, 1)
    qkv = make_input(outer_count, length, inner_count, 4, 2, width)
    assert_matches_native(packed_attention, lambda qkv: [qkv[:, :, :, 1:]], [qkv], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("query_count", "key_count", "bias_count"), [(5, 11, 2), (67, 37, 1), (3, 70, 2)])
def test_dense_attention_matches_native_form_with_masked_first_block(query_count, key_count, bias_count, dtype):
    leaves = [make_input(query_count, 2, 2, 8), make_input(key_count, 2, 4, 8), make_input(8, 2, 2, key_count)]
    bias = torch.randn(bias_count, query_count, key_count, device=DEVICE).half().float()
    bias[:, ::2, :-3] = -torch.inf

    def make_args(query, key, value):
        return query, key[:, :, 2:], value.permute(3, 1, 2, 0), bias

    assert_matches_native(dense_attention, make_args, leaves, dtype)


@pytest.mark.parametrize("length", [5, 19])
def test_dense_attention_ignores_padding_when_all_scores_are_very_negative(length):
    bias = torch.full((1, length, length), -200.0, device=DEVICE)
    leaves = [make_input(length, 1, 1, 4) for _ in range(3)]
    assert_matches_native(dense_attention, lambda *sides: (*sides, bias), leaves, tolerance=1e-4)


@needs_cuda
@pytest.mark.parametrize(("allow_tf32", "tolerance"), [(False, 2e-5), (True, 1e-2)])
@pytest.mark.parametrize(("length", "width"), [(12, 38), (207, 38), (207, 8), (3000, 26)])
def test_packed_attention_follows_matmul_precision(length, width, allow_tf32, tolerance, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allow_tf32)
    qkv = torch.randn(1, length, 2, 3, 2, width, device=DEVICE).double().requires_grad_()
    assert_matches_native(packed_attention, lambda qkv: [qkv], [qkv], tolerance=tolerance)


def test_sparse_attention_reads_slices_of_one_projection_without_copies():
    bias = make_sparse_bias(5)
    qkv = make_input(5, 3, 3, 2, 4)
    assert_matches_native(sparse_attention, lambda qkv: (bias, *qkv.unbind(2)), [qkv])
    with use_backend("triton"), OpRecorder() as recorder:
        sparse_attention(bias, *qkv.unbind(2))
    assert "clone" not in recorder.op_names


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dense", "packed", "sparse"])
def test_custom_operator_passes_opcheck(name):
    qkv = torch.randn(1, 3, 2, 3, 1, 4, device=DEVICE)
    sides = [side.requires_grad_() for side in qkv[0].clone().unbind(2)]
    args = {"dense": [*sides, None], "packed": [qkv.requires_grad_()], "sparse": [make_sparse_bias(3), *sides]}[name]
    torch.library.opcheck(getattr(torch.ops.pyg_st_ext, f"fused_{name}_attention").default, flatten_args(args))


def build_transformer(name, node_count=13):
    cls, options, _ = MODELS[name]
    if cls is STAEformer:
        sizes = {"embedding_channels": 2, "adaptive_channels": 4, "feed_forward_channels": 5, "heads": 2}
    else:
        sizes = {"hidden_channels": 12, "skip_channels": 5, "heads": (1, 1, 1), "patterns": torch.randn(4, 3, 1)}
        sizes["similar"] = torch.randint(node_count, (node_count, 2))
    model = cls(1, 1, 2, 2, Graph(make_ring(node_count)), num_layers=1, **sizes, **options)
    return randomize_parameters(model, 0.3).eval()


def compute_flat_gradient(model, x):
    grads = torch.autograd.grad(model(x).sin().sum(), list(model.parameters()))
    return torch.cat([grad.flatten() for grad in grads]).double().cpu()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.* runs without compilation")
@pytest.mark.parametrize("variant", ["eager", "compiled", "compiled with recomputation"])
@pytest.mark.parametrize("name", MODELS)
def test_cuda_path_of_transformer_matches_cpu_path(name, variant, monkeypatch):
    operators = set()

    def record_operators(graph, inputs):
        modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        operators.update(str(node.target) for module in modules for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("inductor" if DEVICE == "cuda" else "aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(compilation, "BACKEND", record_operators)
    model = build_transformer(name)
    x = torch.randn(1, 2, 13, 1, dtype=torch.float64)
    expected = compute_flat_gradient(model, x)
    with (
        nullcontext() if DEVICE == "cuda" else cuda_emulation_setting.override(True),
        compilation.use_compilation(variant != "eager"),
        use_recompute("recomputation" in variant),
    ):
        actual = compute_flat_gradient(deepcopy(model).float().to(DEVICE), x.float().to(DEVICE))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4 * expected.abs().max().item())
    fused = {
        kind for kind in ("dense", "packed", "sparse") if f"pyg_st_ext.fused_{kind}_attention.default" in operators
    }
    assert fused == (set() if variant == "eager" else MODELS[name][2])


def test_hook_on_projection_runs_on_cuda_path():
    model = build_transformer("exact staeformer", 3).float().to(DEVICE)
    calls = []
    model.temporal[0].key.register_forward_hook(lambda *_: calls.append("key"))
    with cuda_emulation_setting.override(True):
        model(torch.randn(1, 2, 3, 1, device=DEVICE))
    assert calls == ["key"]
