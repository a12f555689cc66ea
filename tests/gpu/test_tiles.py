"""The tiled and the stacked SpMM against dense float64 arithmetic, and when they are selected."""

import pytest
import torch

from pyg_st_ext import Forecaster
from pyg_st_ext.data import simulate_traffic
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_diffusion_basis
from pyg_st_ext.graph.batching import batch_graphs
from pyg_st_ext.graph.steps import as_graphs
from pyg_st_ext.ops import Pattern, SparseMatrix, config, record_kernels, use_backend, weighted_sum
from pyg_st_ext.ops.backends import cuda_emulation_setting
from pyg_st_ext.ops.polynomial_conv import polynomial_conv
from pyg_st_ext.ops.spmm import spmm
from pyg_st_ext.ops.spmm_tiles import build_spmm_tiles
from pyg_st_ext.ops.stacked_conv import get_stacked_basis, prefers_stacked_basis
from pyg_st_ext.ops.stacked_spmm import stacked_spmm
from tests.gpu.devices import DEVICE, needs_cuda
from tests.helpers import assert_same_function, make_ring, to_dense_matrix

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 3e-3}


@pytest.fixture(autouse=True)
def select_tiles_at_any_size(monkeypatch):
    monkeypatch.setattr(config, "MIN_TILED_COLUMNS", 1)
    monkeypatch.setattr(config, "MIN_TILED_NUMEL", 1)


def set_min_fill(monkeypatch, fill):
    monkeypatch.setattr(config, "MIN_TILE_FILL", fill)
    monkeypatch.setattr(config, "MIN_CACHED_TILE_FILL", fill)


def make_pattern(source_count, target_count):
    """Row 3 is a hub, and the rows from 40 to 79 are empty."""
    source = torch.cat([torch.randint(source_count, (3 * target_count,)), torch.arange(source_count)])
    target = torch.cat([torch.randint(target_count, (3 * target_count,)), torch.full((source_count,), 3)])
    is_selected = (target < 40) | (target >= 80)
    return Pattern.from_pairs(
        source[is_selected].to(DEVICE), target[is_selected].to(DEVICE), source_count, target_count
    )[0]


def make_grid(side):
    """With shuffled node indices."""
    nodes = torch.randperm(side**2).view(side, side)
    pairs = [(nodes[1:], nodes[:-1]), (nodes[:, 1:], nodes[:, :-1]), (nodes[1:, 1:], nodes[:-1, :-1])]
    edges = torch.cat([torch.stack(pair).flatten(1) for pair in pairs], dim=1)
    return Graph(torch.cat([edges, edges.flip(0)], dim=1).to(DEVICE))


def make_values(dtype, *shape):
    return torch.randn(shape, device=DEVICE).to(dtype).double().requires_grad_()


@pytest.mark.parametrize("is_tiled", [True, False])
@pytest.mark.parametrize(
    ("samples", "num_terms", "dtype"),
    [((), 3, torch.float32), ((2,), 2, torch.float32), ((), 1, torch.float16), ((), 2, torch.bfloat16)],
)
def test_stacked_spmm_matches_dense_product(samples, num_terms, dtype, is_tiled, monkeypatch):
    if is_tiled and dtype == torch.bfloat16 and DEVICE == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16 matrix product")
    set_min_fill(monkeypatch, 0 if is_tiled else 2)
    monkeypatch.setattr("pyg_st_ext.ops.kernels.triton.launching.MAX_TRITON_ROW", 16)
    pattern = make_pattern(45, num_terms * 45)
    weight = make_values(dtype, *samples, pattern.num_entries)
    x = make_values(dtype, *samples, 45, 3, 5)
    matrices = to_dense_matrix(pattern, weight).unflatten(-2, (num_terms, 45))
    expected = torch.einsum("...kij,...jbc->...ibkc", matrices, x).flatten(-2)
    with use_backend("triton"), record_kernels() as log:
        actual = stacked_spmm(SparseMatrix(pattern, weight.to(dtype)), x.to(dtype), False, num_terms)
    assert log == [("stacked_spmm", "triton.stacked_tiled" if is_tiled else "triton.stacked_csr")]
    assert_same_function(actual.double(), expected, [weight, x], TOLERANCES[dtype])


@pytest.mark.parametrize("transpose", [False, True])
def test_tiled_spmm_passes_non_finite_features_to_neighbors_only(transpose, monkeypatch):
    set_min_fill(monkeypatch, 0)
    pattern = make_pattern(35, 35)
    matrix = SparseMatrix(pattern, torch.rand(pattern.num_entries, device=DEVICE))
    x = torch.randn(35, 4, device=DEVICE)
    x[[1, 7, 20], [0, 1, 2]] = torch.tensor([torch.nan, torch.inf, -torch.inf], device=DEVICE)
    with use_backend("triton"), record_kernels() as log:
        actual = spmm(matrix, x, transpose)
    expected = spmm.native(matrix, x, transpose)
    assert log == [("spmm", "triton.tiled")]
    assert 0 < (~expected.isfinite()).sum() < 35 * 3
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_tiles_of_shuffled_grid_load_few_source_rows():
    pattern = make_grid(50).pattern
    tiles = build_spmm_tiles(pattern, False)
    assert tiles.entry_index[tiles.entry_index >= 0].sort().values.tolist() == list(range(pattern.num_entries))
    # Squares of 4 × 4 nodes would load 0.35 rows per entry, and a random order 1.
    assert (tiles.column_index >= 0).sum() < 0.5 * pattern.num_entries


def test_tiles_are_selected_by_fill_and_block_count():
    node_count = 5000
    nodes = torch.arange(node_count)
    graphs = {
        "ring": Graph(torch.randperm(node_count)[make_ring(node_count, 16)].to(DEVICE)),
        "random": Graph(torch.randint(node_count, (2, 6 * node_count), device=DEVICE), num_nodes=node_count),
        "hub": Graph(torch.cat([make_ring(node_count, 16), torch.stack([nodes, 0 * nodes])], dim=1).to(DEVICE)),
    }
    x = torch.zeros(node_count, 256, device=DEVICE)
    with cuda_emulation_setting.override(True):
        kernels = {
            name: spmm.select_kernel(SparseMatrix(graph.pattern, x.new_ones(graph.pattern.num_entries)), x, False)
            for name, graph in graphs.items()
        }
    assert {name: kernel.name for name, kernel in kernels.items()} == {"ring": "tiled", "random": "csr", "hub": "csr"}


def test_powers_around_hub_are_not_precomputed():
    nodes = torch.arange(2000)
    spokes = torch.stack([nodes, 0 * nodes])
    star = Graph(torch.cat([spokes, spokes.flip(0)], dim=1).to(DEVICE))
    assert get_stacked_basis(star.derive(build_diffusion_basis, 3)) is None
    assert get_stacked_basis(star.derive(build_diffusion_basis, 2)) is not None


@needs_cuda
@pytest.mark.parametrize(("precision", "min_error", "max_error"), [("ieee", 0, 2e-6), ("tf32", 1e-5, 2e-3)])
def test_tiled_spmm_follows_matmul_precision(precision, min_error, max_error, monkeypatch):
    set_min_fill(monkeypatch, 0)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", precision == "tf32")
    pattern = make_grid(40).pattern
    weight = torch.rand(pattern.num_entries, device="cuda")
    x = torch.randn(1600, 1000, device="cuda")
    expected = to_dense_matrix(pattern, weight).double() @ x.double()
    with use_backend("triton"):
        first, second = (weighted_sum(SparseMatrix(pattern, weight), x) for _ in range(2))
    assert torch.equal(first, second)
    assert min_error <= (first - expected).norm() / expected.norm() < max_error


@needs_cuda
@pytest.mark.parametrize("channels", [13, 80])
def test_stacked_conv_matches_reference_on_large_graph(channels, monkeypatch):
    set_min_fill(monkeypatch, 0.1)
    basis = make_grid(60).derive(build_diffusion_basis, 3)
    inputs = [make_values(torch.float32, *shape) for shape in [(3600, 24, channels), (3, channels, 64), (64,)]]
    with record_kernels() as log:
        actual = polynomial_conv(basis, *(tensor.float() for tensor in inputs))
    assert ("stacked_spmm", "triton.stacked_tiled") in log
    with use_backend("reference"):
        assert_same_function(actual.double(), polynomial_conv(basis, *inputs), inputs, 1e-4)


@needs_cuda
def test_stacked_tiles_address_tensors_past_two_billion_elements(monkeypatch):
    if torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB on the GPU")
    set_min_fill(monkeypatch, 0)
    node_count = 2**20 + 9
    rows = torch.arange(2 * node_count, device="cuda")
    pattern = Pattern((rows + rows // node_count) % node_count, rows, node_count, 2 * node_count)
    x = torch.randn(node_count, 16, 64, dtype=torch.bfloat16, device="cuda")
    matrix = SparseMatrix(pattern, torch.ones(len(rows), device="cuda"))
    terms = stacked_spmm(matrix, x, False, 2)
    assert torch.equal(terms[..., :64], x)
    assert torch.equal(terms[..., 64:], x.roll(-1, 0))
    assert torch.equal(stacked_spmm(matrix, terms, True, 2), 2 * x)


def test_terms_are_precomputed_only_for_static_graph():
    edge_index = make_ring(50).to(DEVICE)
    weights = torch.rand(2, 100, device=DEVICE)
    graphs = {
        "static": Graph(edge_index),
        "learned": Graph(edge_index, weights[0].clone().requires_grad_()),
        "reweighted": Graph(edge_index).with_weight(weights[0]),
        "step": as_graphs([Graph(edge_index, weight) for weight in weights], None, 2, 50)[0],
        "union": batch_graphs([Graph(edge_index, weight) for weight in weights]),
    }
    with torch.no_grad(), cuda_emulation_setting.override(True):
        x = torch.zeros(50, 4, device=DEVICE)
        stacked = [
            name for name, each in graphs.items() if prefers_stacked_basis(each.derive(build_diffusion_basis, 3), x)
        ]
    assert stacked == ["static"]


def test_graph_of_series_and_of_loaded_forecaster_is_static(tmp_path):
    pytest.importorskip("pydantic")  # GPU images lack it.
    data = simulate_traffic(side=3, days=1)
    forecaster = Forecaster("gconvgru", 2, 2).initialize(data)
    forecaster.save(tmp_path / "model")
    batch_graph = forecaster.to_module().matcher.match([data.split()[0]]).graph
    graphs = [data.graph, batch_graph or data.graph, Forecaster.load(tmp_path / "model").model.graph]
    assert all(graph.to(DEVICE, torch.float64).is_static for graph in graphs)
