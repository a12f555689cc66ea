"""The kernels and bytes of a training step on the CUDA dispatch path, and the counter that measures them."""

from pathlib import Path

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from benchmarks.graphs import nearest_neighbour_graph
from benchmarks.kernel_counter import compile_region, count_kernels
from benchmarks.kernel_counts import MODEL_WORKS, count_step, get_variants, read_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import use_backend
from pyg_st_ext.ops.sparse import SparseMatrix
from pyg_st_ext.ops.spmm import weighted_sum

MAX_KERNELS = {"dcrnn": 1200, "stsgcn": 400, "ccrnn": 2500, "agcrn": 600, "gconvgru": 300, "astgcn": 200}
MODELS_WITH_BASELINE = [name for name in MODEL_WORKS if "dense" in get_variants(name)]
RECORDED_COUNTS = Path(__file__).parents[1] / "benchmarks/results/kernel_counts.csv"
MARGIN = 1.03


def record_launches(function, *inputs):
    """Return the launches of the second call."""
    with count_kernels() as counter:
        function(*inputs)
        counter.reset_counts()
        function(*inputs)
    return counter.launches


def record_names(function, *inputs):
    return [launch.name for launch in record_launches(function, *inputs)]


def compile_function(function):
    return torch.compile(function, backend=compile_region, dynamic=False, fullgraph=True)


@pytest.mark.parametrize("size", [8, 1024], ids=["executed", "skipped"])
def test_counter_counts_operands_and_results_but_no_views_or_allocations(size):
    def compute(x, row):
        product = (x.T + row.expand(size, size)) @ x[:, :2]
        return torch.empty_like(product).copy_(product).relu_()

    assert record_launches(compute, torch.ones(size, size), torch.ones(size)) == [
        ("aten.add", 4 * (2 * size**2 + size)),
        ("aten.mm", 4 * (size**2 + 4 * size)),
        ("aten.copy_", 4 * 4 * size),
        ("aten.relu_", 4 * 4 * size),
    ]


def test_counter_splits_foreach_call_on_unequal_strides():
    first, second = torch.ones(2, 4, 4)
    assert len(record_launches(torch._foreach_add, [first, second], [second, first])) == 1
    assert len(record_launches(torch._foreach_add, [first, second], [second.T, first])) == 2


def test_counter_selects_cuda_dropout_and_attention():
    def attend(x):
        return functional.scaled_dot_product_attention(functional.dropout(x), x, x, dropout_p=0.1)

    expected = ["aten.native_dropout", "aten._scaled_dot_product_efficient_attention"]
    assert record_names(attend, torch.ones(2, 2, 8, 8)) == expected


@pytest.mark.slow
def test_counter_fuses_pointwise_chain():
    function = compile_function(lambda x, weight: (x @ weight).sin().cos() + x)
    launches = record_launches(function, torch.ones(64, 64), torch.ones(64, 64))
    assert launches == [("extern.mm", 3 * 4 * 64**2), ("pointwise(sin, cos, add)", 3 * 4 * 64**2)]


@pytest.mark.slow
def test_counter_splits_long_reduction():
    assert len(record_launches(compile_function(lambda x: x.sum()), torch.ones(2**22))) == 2


@pytest.mark.slow
def test_counter_counts_each_call_of_region_and_gradient_accumulation():
    step = compile_function(lambda x, weight: (x * weight).tanh())
    x, weight = (torch.ones(64, requires_grad=True) for _ in range(2))

    def train(grad_output):
        x.grad = weight.grad = None
        step(step(step(x, weight), weight), weight).backward(grad_output)

    names = [name.partition("(")[0] for name in record_names(train, torch.ones(64))]
    assert sorted(names) == ["aten.add"] * 2 + ["pointwise"] * 6


@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_counter_counts_triton_launch_of_operator(is_compiled):
    pattern = Graph(*nearest_neighbour_graph(20)).pattern
    matrix = SparseMatrix(pattern, torch.ones(pattern.num_entries))
    with use_backend("triton"):
        names = record_names(compile_function(weighted_sum) if is_compiled else weighted_sum, matrix, torch.ones(20, 8))
    assert [name.partition(".")[0] for name in names] == ["triton"]


def count_totals(model_name, variant):
    count = count_step(model_name, variant)
    return count.kernel_count, count.byte_count


@pytest.mark.slow
@pytest.mark.parametrize("model_name", sorted({*MAX_KERNELS, *MODELS_WITH_BASELINE}))
def test_compiled_step_stays_within_limit_baseline_and_recorded_counts(model_name):
    """One test per model, so that only one worker compiles it."""
    kernel_count, byte_count = count_totals(model_name, "compiled")
    if model_name in MAX_KERNELS:
        assert kernel_count <= MAX_KERNELS[model_name]
    if model_name in MODELS_WITH_BASELINE:
        assert kernel_count <= count_totals(model_name, "dense")[0]
    recorded_kernels, recorded_bytes = read_counts(RECORDED_COUNTS)[model_name, "compiled"]
    assert kernel_count <= MARGIN * recorded_kernels
    assert byte_count <= MARGIN * recorded_bytes


@pytest.mark.slow
@pytest.mark.parametrize("model_name", MODEL_WORKS)
def test_eager_step_stays_within_recorded_counts(model_name):
    kernel_count, byte_count = count_totals(model_name, "eager")
    recorded_kernels, recorded_bytes = read_counts(RECORDED_COUNTS)[model_name, "eager"]
    assert kernel_count <= MARGIN * recorded_kernels
    assert byte_count <= MARGIN * recorded_bytes
