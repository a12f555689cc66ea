"""Each model against its dense reference, in values and in every gradient, and against figures from its paper."""

import math

import pytest
import torch

from pyg_st_ext.graph import Graph
from pyg_st_ext.models import AGCRN, ASTGCN, CCRNN, DCRNN, DGCN, MSTGCN, STGCN, STSGCN, PDFormer, STAEformer
from tests import translate
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_random_model,
    make_ring,
    make_undirected_graph,
    parametrize_backends,
    randomize_parameters,
    to_dense_adjacency,
)
from tests.reference import astgcn, dcrnn, mstgcn, stgcn, stsgcn
from tests.reference.chebyshev import laplacian

pytestmark = parametrize_backends


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("graph", [make_edge_case_graph, make_undirected_graph])
@pytest.mark.parametrize("learned", [False, True])
def test_dcrnn_matches_reference(graph, learned):
    model, x, (edge_index, weight) = (
        make_random_model(DCRNN, 4, 3, graph, hidden_channels=16),
        make_leaf(2, 4, NODES, 3),
        graph(),
    )
    expected = dcrnn.dcrnn(
        x, to_dense_adjacency(edge_index, weight.requires_grad_(learned)), translate.convert_dcrnn(model), 3
    )
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()])


def test_dcrnn_samples_teacher_forcing_once_per_step():
    model, x, y = (
        make_random_model(DCRNN, 2, 6, hidden_channels=4, num_layers=1),
        make_leaf(2, 2, NODES, 3),
        make_leaf(2, 6, NODES, 2),
    )
    model.sampling_step.fill_(round(2000 * math.log(2000)))
    torch.manual_seed(0)
    teacher_forcing = (torch.rand(6) < 0.5).tolist()
    assert len(set(teacher_forcing[:-1])) == 2
    torch.manual_seed(0)
    expected = dcrnn.dcrnn(
        x, to_dense_adjacency(*make_edge_case_graph()), translate.convert_dcrnn(model), 6, y, teacher_forcing
    )
    assert_same_function(model(x, y=y), expected, [x, y, *model.parameters()])


def test_dcrnn_skips_teacher_forcing_for_nan_targets():
    model, x = make_random_model(DCRNN, 2, 3, hidden_channels=4), make_leaf(2, 2, NODES, 3)
    assert_same_function(model(x, y=torch.full((2, 3, NODES, 2), torch.nan)), model(x), list(model.parameters()))


def test_dcrnn_teacher_forcing_ratio_follows_schedule():
    model = DCRNN(1, 1, 2, 2, Graph(make_ring(4)), hidden_channels=2, sampling_decay=10)
    for _ in range(3):
        model(torch.ones(1, 2, 4, 1), y=torch.ones(1, 2, 4, 1))
    assert model.get_teacher_forcing_ratio().item() == pytest.approx(10 / (10 + math.exp(3 / 10)))
    model.set_progress(10**9, 0.0)
    assert model.get_teacher_forcing_ratio() == 0
    default_decay_model = DCRNN(1, 1, hidden_channels=2)
    default_decay_model.set_progress(5, 1.0)
    assert default_decay_model.get_teacher_forcing_ratio() < 1e-4


def test_parameter_counts_match_papers():
    assert count_parameters(DCRNN(2, 1)) == 372_352
    assert count_parameters(STSGCN(1, 1, graph=Graph(make_ring(307)), mask=False)) == 1_176_204
    assert count_parameters(STGCN(1, 1, 12, 1, Graph(make_ring(228)))) == 333_604
    assert count_parameters(AGCRN(1, 1, num_nodes=307)) == 748_810
    assert count_parameters(STAEformer(1, 1, num_nodes=207, steps_per_day=288)) == 1_258_980


@pytest.mark.parametrize(
    ("recursion", "rank", "extra_pairs"), [("matrix", 3, False), ("elementwise", 0, False), ("matrix", 2, True)]
)
def test_astgcn_with_sparse_support_matches_masked_reference(recursion, rank, extra_pairs):
    pairs = torch.tensor([[7, 6, 0], [0, 7, 1]]) if extra_pairs else None
    model = make_random_model(ASTGCN, 4, 2, hidden_channels=16, recursion=recursion, rank=rank, support=pairs)
    x, (edge_index, weight) = make_leaf(2, 4, NODES, 3), make_edge_case_graph()
    W, elementwise = to_dense_adjacency(edge_index, weight.requires_grad_()), recursion == "elementwise"
    support = astgcn.polynomial_pattern(W, 3, elementwise)
    if extra_pairs:
        support[tuple(pairs)] = 1
    expected = astgcn.astgcn([x], W, translate.convert_astgcn(model), [2], support, elementwise)
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()])


def test_astgcn_with_all_pairs_and_full_rank_matches_paper():
    all_pairs = torch.ones(NODES, NODES).nonzero().T
    options = {"daily": 2, "weekly": 1, "steps_per_day": 5, "support": all_pairs, "rank": NODES}
    model, x = make_random_model(ASTGCN, 6, 3, hidden_channels=5, **options), make_leaf(2, 15, NODES, 3)
    for branch in model.branches:
        for block in branch.blocks:
            torch.nn.init.zeros_(block.spatial_attention.v)
            torch.nn.init.eye_(block.spatial_attention.W)
    parameters = translate.convert_astgcn(model, dense_attention=True)
    expected = astgcn.astgcn(
        x.split([3, 6, 6], dim=1), to_dense_adjacency(*make_edge_case_graph()), parameters, [1, 2, 2]
    )
    assert_same_function(model(x), expected, [x, *model.parameters()])
    assert model.input_offsets == [-35, -34, -33, -10, -9, -8, -5, -4, -3, -6, -5, -4, -3, -2, -1]


def test_astgcn_above_300_nodes_matches_reference():
    edge_index = torch.randint(320, (2, 900))
    model, x = (
        randomize_parameters(ASTGCN(1, 1, 3, 3, Graph(edge_index, num_nodes=320), hidden_channels=4), 0.1),
        make_leaf(1, 3, 320, 1),
    )
    W = to_dense_adjacency(edge_index, torch.ones(900).double(), 320)
    expected = astgcn.astgcn([x], W, translate.convert_astgcn(model), [1], astgcn.polynomial_pattern(W, 3))
    assert_same_function(model(x), expected, [x, *model.parameters()], 1e-7)


@pytest.mark.parametrize(
    "options",
    [{}, {"activation": "relu", "weighted": True}, {"individual": False, "embeddings": False, "mask": False}],
    ids=str,
)
def test_stsgcn_matches_reference(options):
    model = make_random_model(STSGCN, 10, 3, hidden_channels=4, head_channels=5, **options)
    x, (edge_index, weight), weighted = (
        make_leaf(2, 10, NODES, 3),
        make_edge_case_graph(),
        options.get("weighted", False),
    )
    W = to_dense_adjacency(edge_index, weight.requires_grad_(weighted))
    expected = stsgcn.stsgcn(x, W, translate.convert_stsgcn(model), options.get("activation", "glu"), weighted)
    assert len(model.layers) == 4
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()])


@pytest.mark.parametrize("periodic", [{}, {"daily": 2, "weekly": 1, "steps_per_day": 5}])
def test_mstgcn_matches_reference(periodic):
    model, (edge_index, weight) = (
        make_random_model(MSTGCN, 6, 3, hidden_channels=16, **periodic),
        make_edge_case_graph(),
    )
    x, W = make_leaf(2, len(model.input_offsets), NODES, 3), to_dense_adjacency(edge_index, weight.requires_grad_())
    expected = mstgcn.mstgcn(x, W, translate.convert_astgcn(model), [3, 6, 6] if periodic else None)
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()])
    assert model.inductive != bool(periodic)


@pytest.mark.parametrize("options", [{}, {"second_gate": True, "rollout": True}, {"norm": "channels"}], ids=str)
def test_stgcn_matches_reference(options):
    model = make_random_model(STGCN, 10, 3, hidden_channels=4, **options)
    x, (edge_index, weight) = make_leaf(2, 10, NODES, 3), make_edge_case_graph()
    W = to_dense_adjacency(edge_index, weight.requires_grad_())
    lambda_max = torch.linalg.eigvals(laplacian(W)).real.max()
    reference_args = options.get("second_gate", False), options.get("rollout", False), "norm" not in options
    expected = stgcn.stgcn(x, W, translate.convert_stgcn(model), 3, lambda_max, *reference_args)
    assert_same_function(model(x, edge_index, weight), expected, [x, weight, *model.parameters()], 1e-8)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (STGCN, {"kernel_size": 3}, "window of 5 steps or more, got 4"),
        (STGCN, {"block_channels": 8}, "a width for each block, got 8"),
        (DGCN, {"hidden_channels": 6}, "channels .6. must be divisible by heads .4."),
        (CCRNN, {"num_nodes": 9}, "the graph's 8, got 9"),
        (AGCRN, {"mode": "exact", "nearest": 3}, "nearest picks"),
        (STAEformer, {"mode": "dense"}, "'auto', 'exact', 'sparse'; got 'dense'"),
        (PDFormer, {"heads": 8}, "three counts"),
        (PDFormer, {"similar": torch.zeros(3, 2)}, r"similar of shape \[8, k\], got \[3, 2\]"),
        (PDFormer, {"similar": torch.full((8, 2), 8)}, "nodes 0 to 7"),
        (STSGCN, {"num_layers": 4}, "window of 9 steps or more, got 4. Use num_layers=1"),
        (STSGCN, {"activation": "tanh"}, "'glu', 'relu'; got 'tanh'"),
        (ASTGCN, {"daily": 1}, "pass steps_per_day"),
        (ASTGCN, {"daily": 1, "steps_per_day": 2}, "at most one period, 2 steps; got 3"),
        (ASTGCN, {"stride": 3}, "divides the window of 4, got 3"),
        (DCRNN, {"num_layers": 0}, "num_layers to be a whole number of 1 or more, got 0"),
    ],
)
def test_constructor_rejects_invalid_options(model, options, message):
    with pytest.raises(ValueError, match=message):
        make_random_model(model, 4, 3, **options)
