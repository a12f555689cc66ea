"""Each Triton kernel against dense float64 arithmetic, in values and gradients."""

from functools import partial

import pytest
import torch

from pyg_st_ext.ops import Pattern, SparseMatrix, edge_dot, edge_softmax, record_kernels, use_backend, weighted_sum
from pyg_st_ext.ops.attention import dense_attention, sparse_attention
from pyg_st_ext.ops.config import MAX_CUSPARSE_NUMEL, MAX_TRITON_ROW
from pyg_st_ext.ops.dispatch import OPERATORS
from tests.gpu.devices import DEVICE, needs_cuda
from tests.helpers import OpRecorder, assert_same_function, to_dense_matrix

TOLERANCES = {torch.float64: 1e-11, torch.float32: 2e-5, torch.bfloat16: 3e-2, torch.float16: 3e-3}
# Sources, targets and listed pairs. The first has empty rows; the fourth is reduced in stages.
SHAPES = {
    "sparse": (13, 11, 17),
    "one entry": (1, 1, 1),
    "empty": (3, 2, 0),
    "hubs": (MAX_TRITON_ROW + 3, MAX_TRITON_ROW + 5, 30),
    "tall": (5, 300, 90),
}


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name == "hubs")) for name in SHAPES])
def pattern(request):
    sources, targets, count = SHAPES[request.param]
    source, target = torch.randint(sources, (count,)), torch.randint(targets, (count,))
    if request.param == "hubs":
        source = torch.cat([source, torch.arange(sources), torch.full((targets - 2,), 2)])
        target = torch.cat([target, torch.full((sources,), 5), torch.arange(targets - 2)])
    return Pattern.from_pairs(source.to(DEVICE), target.to(DEVICE), sources, targets)[0]


def list_cases(*others):
    """Each set of sizes in float64, and the first also in the other types."""
    return [*((*sizes, torch.float64) for sizes in others), *((*others[0], dtype) for dtype in list(TOLERANCES)[1:])]


def make_values(dtype, *shape):
    """Exact in `dtype`, and not contiguous."""
    return (
        torch.randn(shape[::-1], device=DEVICE)
        .to(dtype)
        .double()
        .permute(*reversed(range(len(shape))))
        .requires_grad_()
    )


def assert_matches(function, expected, inputs, dtype, backend="triton"):
    with use_backend(backend):
        out = function(*(tensor.to(dtype) for tensor in inputs))
    assert_same_function(out.double(), expected, inputs, TOLERANCES[dtype])


def attend(pattern, *inputs):
    return sparse_attention(SparseMatrix(pattern, torch.zeros(pattern.num_entries, device=DEVICE)), *inputs)


def compute_masked_softmax(pattern, scores):
    absent = to_dense_matrix(pattern, torch.ones(pattern.num_entries, device=DEVICE)) == 0
    return scores.masked_fill(absent, -1e9).softmax(-1) * ~absent


@pytest.mark.parametrize(("samples", "columns", "dtype"), list_cases(((3,), 7), ((), 1), ((), 131), ((1,), 64)))
def test_weighted_sum(pattern, samples, columns, dtype):
    weight, x = (
        make_values(dtype, *samples, pattern.num_entries),
        make_values(dtype, *samples, pattern.num_sources, columns),
    )
    assert_matches(
        lambda w, x: weighted_sum(SparseMatrix(pattern, w), x), to_dense_matrix(pattern, weight) @ x, [weight, x], dtype
    )


def test_csr_kernel_caches_its_sparse_tensors(square):
    spmm, x = OPERATORS["spmm"], make_values(torch.float64, 6, 5)
    kernel = next(kernel for kernel in spmm.kernels if str(kernel) == "torch.csr")
    matrix = SparseMatrix(square, make_values(torch.float64, square.num_entries).detach())
    for transpose in (False, True):
        spmm.run_kernel(kernel, matrix, x, transpose)
        with OpRecorder() as recorder:
            spmm.run_kernel(kernel, matrix, x, transpose)
        assert not any("csr" in name or "compressed" in name for name in recorder.op_names)


@needs_cuda
def test_spmm_kernel_depends_on_size():
    nodes = torch.arange(4096, device="cuda")
    matrix = SparseMatrix(Pattern(nodes, nodes, 4096, 4096), nodes.float())
    with record_kernels() as log:
        for numel in (MAX_CUSPARSE_NUMEL, 2 * MAX_CUSPARSE_NUMEL):
            weighted_sum(matrix, torch.ones(4096, numel // 4096, device="cuda"))
    assert [kernel for _, kernel in log] == ["torch.csr", "triton.csr"]


@pytest.mark.parametrize(("samples", "columns", "dtype"), list_cases(((3,), 7), ((), 1), ((2,), 131)))
def test_edge_dot(pattern, samples, columns, dtype):
    sides = [make_values(dtype, *samples, nodes, columns) for nodes in (pattern.num_sources, pattern.num_targets)]
    expected = (sides[1] @ sides[0].mT)[..., pattern.target, pattern.source]
    assert_matches(lambda *sides: edge_dot(pattern, *sides), expected, sides, dtype)


@pytest.mark.parametrize(("samples", "shift", "dtype"), list_cases(((3,), 0), ((), -1e4), ((2, 2), 1e4)))
def test_edge_softmax(pattern, samples, shift, dtype):
    scores = make_values(dtype, *samples, pattern.num_entries)
    expected = compute_masked_softmax(pattern, to_dense_matrix(pattern, scores))[..., pattern.target, pattern.source]
    assert_matches(lambda scores: edge_softmax(pattern, scores + shift), expected, [scores], dtype)


def test_edge_softmax_of_long_row_with_masked_scores():
    entries = torch.arange(700, device=DEVICE)
    scores = make_values(torch.float64, 700)
    masked = scores.masked_fill(entries < 300, -torch.inf)
    with use_backend("triton"):
        assert_same_function(edge_softmax(Pattern(entries, 0 * entries, 700, 1), masked), masked.softmax(0), [scores])


@pytest.mark.parametrize(("heads", "width", "dtype"), list_cases(((2, 3), 5), ((1, 1), 1), ((3, 3), 38)))
def test_fused_attention(pattern, heads, width, dtype):
    if pattern.num_targets > 100 and (DEVICE, width) != ("cuda", 5):
        pattern = Pattern.from_pairs(pattern.source, pattern.target % 9, pattern.num_sources, 9)[0]
    if pattern.num_entries == 1 and dtype != torch.float64:
        pytest.skip("the true gradient of a lone score is 0, which leaves no scale for a rounding error")
    q, k, v = sides = [make_values(dtype, n, *heads, width) for n in (pattern.num_targets, *[pattern.num_sources] * 2)]
    bias = torch.randn(pattern.num_entries, device=DEVICE)
    scores = torch.einsum("ishd,jshd->shij", q, k) / width**0.5 + to_dense_matrix(pattern, bias)
    expected = torch.einsum("shij,jshd->ishd", compute_masked_softmax(pattern, scores), v)
    assert_matches(partial(sparse_attention, SparseMatrix(pattern, bias)), expected, sides, dtype)


def test_fused_attention_stores_no_scores():
    source, target = torch.ones(12, 12, device=DEVICE).nonzero().T
    pattern, x = Pattern.from_pairs(source, target, 12, 12)[0], make_values(torch.float32, 12, 5, 7, 2)
    with use_backend("triton"), OpRecorder() as recorder:
        attend(pattern, x, x, x).sum().backward()
    assert recorder.max_numel <= x.numel() < 12 * 12 * 5 * 7


@pytest.mark.parametrize("biased", [False, True])
def test_aligned_attention_pads_heads_and_splits_large_batch(biased):
    kernel = next(kernel for kernel in dense_attention.kernels if kernel.name == "aligned_sdpa")
    q, k, v = sides = [make_values(torch.float32, 2, 2**16 + 3, 1, 3) for _ in range(3)]
    bias = torch.randn(2**16 + 3, 2, 2, device=DEVICE) if biased else None
    scores = torch.einsum("ishd,jshd->shij", q, k) / 3**0.5 + (bias[:, None] if biased else 0)
    expected = torch.einsum("shij,jshd->ishd", scores.softmax(-1), v)
    assert_matches(lambda *sides: dense_attention.run_kernel(kernel, *sides, bias), expected, sides, torch.float32)


def test_row_stages_sum_rows_of_any_length():
    from pyg_st_ext.ops.kernels.triton.launching import build_row_stages
    from pyg_st_ext.ops.kernels.triton.spmm import sum_segments

    target = torch.tensor([0] * 3 + [2] * 37, device=DEVICE)
    rowptrs = build_row_stages(Pattern(torch.arange(40, device=DEVICE), target, 40, 4), 4)
    x = make_values(torch.float64, 40, 2).detach().contiguous()
    assert len(rowptrs) == 3
    torch.testing.assert_close(sum_segments(rowptrs, x, x.dtype), x.new_zeros(4, 2).index_add(0, target, x))


def test_half_precision_accumulates_in_float32():
    entries = torch.arange(600, device=DEVICE)
    matrix = SparseMatrix(Pattern(entries, 0 * entries, 600, 1), torch.ones(600, device=DEVICE))
    with use_backend("triton"):
        out = weighted_sum(matrix, torch.ones(600, 2, dtype=torch.bfloat16, device=DEVICE))
    assert (out.dtype, out.tolist()) == (torch.bfloat16, [[600, 600]])


def run_primitives(pattern, x):
    return weighted_sum(SparseMatrix(pattern, edge_softmax(pattern, edge_dot(pattern, x, x.cos()))), x)


@pytest.fixture
def square():
    return Pattern.from_pairs(*torch.randint(6, (2, 14), device=DEVICE), 6, 6)[0]


def test_second_derivatives(square):
    x, results = make_values(torch.float64, 2, 6, 3), []
    for backend in ("triton", "reference"):
        with use_backend(backend):
            results += torch.autograd.grad(run_primitives(square, x).square().sum(), x, create_graph=True)
    assert_same_function(*results, [x])


def test_compiled_function_matches_eager(square):
    x = make_values(torch.float64, 2, 6, 4)

    def function(x):
        heads = run_primitives(square, x).transpose(0, 1).unflatten(2, (2, 2))
        return attend(square, heads, heads.sin(), heads.cos())

    torch.compiler.reset()
    with use_backend("triton"):
        assert_same_function(torch.compile(function, fullgraph=True, backend="aot_eager")(x), function(x), [x])


@needs_cuda
def test_results_repeat_on_a_side_stream_and_on_every_device():
    pairs, x = torch.randint(5000, (2, 200_000)) // torch.tensor([[1], [50]]), torch.randn(3, 5000, 33)
    results = []
    for device in [0, *range(torch.cuda.device_count())]:
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
            given = x.to(device).requires_grad_()
            out = run_primitives(Pattern.from_pairs(*pairs.to(device), 5000, 5000)[0], given)
            results.append(torch.cat([out, *torch.autograd.grad(out.square().sum(), given)]).cpu())
    assert all(torch.equal(result, results[0]) for result in results)


@needs_cuda
def test_tensors_past_two_billion_elements():
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB on the GPU")
    nodes = torch.arange(2**21 + 9, device="cuda")
    pattern = Pattern(nodes.flip(0), nodes, len(nodes), len(nodes))
    x = torch.randn(len(nodes), 1024, dtype=torch.bfloat16, device="cuda")
    with use_backend("triton"):
        assert torch.equal(weighted_sum(SparseMatrix(pattern, torch.ones_like(nodes).float()), x), x.flip(0))
        torch.testing.assert_close(
            edge_dot(pattern, x, x)[-5:], (x[:5].flip(0).float() * x[-5:]).sum(1), rtol=1e-4, atol=1e-3
        )
        heads = x.view(len(nodes), 8, 4, 32)
        assert torch.equal(attend(pattern, heads, heads, heads), heads.flip(0))
