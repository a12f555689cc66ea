"""Models within `use_compilation`. Without a GPU, the CUDA dispatch path is traced and its graphs run on the CPU."""

import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from pyg_st_ext import build_model
from pyg_st_ext.ops import compilation, use_backend, use_compilation, use_recompute
from pyg_st_ext.ops.backends import cuda_emulation_setting
from tests.gpu.devices import DEVICE, needs_cuda
from tests.helpers import NODES, assert_same_function, make_ring, randomize_parameters
from tests.models.registered import EXAMPLES, build_variant, make_series

pytestmark = pytest.mark.filterwarnings("error:.* runs without compilation")

# One for each kind of cell and block. `test_attention.py` has the transformers.
MODEL_NAMES = [
    *("astgcn", "stsgcn", "stgcn", "dgcn"),
    *("ccrnn", "agcrn", "agcrn sparse", "gconvlstm", "tgcn", "tgcn coupled"),
]


@pytest.fixture
def counter(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(compilation, "BACKEND", counter)
    monkeypatch.setattr(compilation, "_failed_keys", set())
    monkeypatch.setattr("pyg_st_ext.ops.linear.MIN_SPLIT_ROWS", 1)
    torch.compiler.reset()
    # The interpreter is too slow for whole models, so the operators run torch's kernels.
    with cuda_emulation_setting.override(True), use_backend("torch"):
        yield counter


def compute_gradients(model, x, **inputs):
    torch.manual_seed(1)
    out = model(x, **inputs)
    return [out, *torch.autograd.grad(out.float().sin().sum(), list(model.parameters()))]


def build_small_model(name, **options):
    if " " not in name and "num_layers" in EXAMPLES[name].get_option_names():
        options = {"num_layers": 1} | options
    return randomize_parameters(build_variant(build_model, name, make_series(), 3, 3, **options), 0.1).to(DEVICE).eval()


def assert_compiled_matches_reference(model, x, **inputs):
    with use_backend("reference"), cuda_emulation_setting.override(False):
        expected = compute_gradients(model, x, **inputs)
    with use_compilation():
        torch.testing.assert_close(compute_gradients(model, x, **inputs), expected, rtol=1e-7, atol=1e-9)


def make_inputs(channels=3):
    return torch.randn(2, 3, NODES, channels, dtype=torch.float64, device=DEVICE)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU runs the real compiler")
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_compiled_regions_match_reference(name, counter):
    assert_compiled_matches_reference(build_small_model(name), make_inputs())
    assert counter.frame_count > 0


@pytest.mark.slow
@pytest.mark.parametrize("recompute", [False, True])
def test_cell_is_compiled_once_for_all_steps_and_passes(recompute, counter):
    model = build_small_model("dcrnn", num_layers=2, hidden_channels=4).train()
    frame_counts = []
    for _ in range(2):
        with use_recompute(recompute):
            assert_compiled_matches_reference(model, make_inputs(), y=make_inputs(2))
        frame_counts.append(counter.frame_count)
    # Two first steps, two input widths, and the decoder's input with and without a gradient.
    assert frame_counts == [6, 6]


def test_hooks_and_inference_are_not_compiled(counter):
    model = build_small_model("mstgcn")
    with use_compilation():
        with torch.no_grad():
            model(make_inputs())
        calls = []
        model.branches[0].head.register_forward_hook(lambda *_: calls.append(True))
        model(make_inputs())
    assert (counter.frame_count, calls) == (0, [True])


@pytest.mark.usefixtures("counter")
def test_failed_compilation_warns_once_and_runs_eagerly(monkeypatch):
    def raise_error(*_):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(compilation, "BACKEND", raise_error)
    model = build_small_model("gconvgru", hidden_channels=4)
    with pytest.warns(UserWarning, match="GraphGRUCell runs without compilation, which failed") as warnings:
        assert_compiled_matches_reference(model, make_inputs())
    assert sum("without compilation" in str(each.message) for each in warnings) == 1


def test_use_compilation_rejects_other_values():
    with pytest.raises(TypeError, match="True or False, got 'auto'"):
        use_compilation("auto")


@needs_cuda
@pytest.mark.parametrize(
    ("name", "is_autocast"),
    [*((name, False) for name in ("dcrnn", "astgcn", "stsgcn", "agcrn", "ccrnn", "gconvlstm")), ("gconvgru", True)],
)
def test_inductor_on_gpu_matches_float64_reference(name, is_autocast):
    options = {"num_layers": 1} if "num_layers" in EXAMPLES[name].get_option_names() else {"num_blocks": 1}
    series = make_series((make_ring(200, 6), torch.rand(1200)), 200)
    model = build_model(name, series, 3, 2, **options).cuda().eval()
    x = torch.randn(32, 3, 200, 3, device="cuda")
    with use_backend("reference"):
        expected = compute_gradients(copy.deepcopy(model).double(), x.double())
    with use_compilation(), torch.autocast("cuda", torch.bfloat16, enabled=is_autocast):
        actual = compute_gradients(model, x)
    for part in (slice(1), slice(1, None)):
        values, reference = (torch.cat([each.flatten() for each in side[part]]) for side in (actual, expected))
        assert (values - reference).norm() < (5e-2 if is_autocast else 2e-3) * reference.norm()


def test_cell_within_callers_checkpoint_is_not_compiled(counter):
    model = build_small_model("gconvgru", hidden_channels=4)
    x = make_inputs()
    with use_compilation():
        out = checkpoint(model, x, use_reentrant=False)
    assert_same_function(out, model(x), list(model.parameters()))
    assert counter.frame_count == 0
