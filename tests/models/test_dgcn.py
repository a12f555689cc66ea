"""DGCN against its dense reference, in values and in every gradient."""

import pytest
import torch

from pyg_st_ext.models import DGCN
from tests.helpers import (
    NODES,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    make_random_model,
    parametrize_backends,
    to_dense_adjacency,
    to_dense_matrix,
)
from tests.reference import dgcn

pytestmark = parametrize_backends

CHANNELS, HEADS = 8, 4


def get_running_stats(norm):
    return {"mean": norm.running_mean.clone(), "var": norm.running_var.clone()}


def convert_frame_attention(layer):
    """Convert contiguous heads to the paper's interleaved ones, and step-major past frames to channel-major."""
    weight = (
        layer.weight.view(2, HEADS, CHANNELS // HEADS, -1, CHANNELS).permute(0, 2, 1, 4, 3).reshape(2, CHANNELS, -1)
    )
    return {"Wq": weight[0], "Wk": weight[1]}


def convert_block(block):
    conv, temporal = block.graph_conv.time_conv, block.temporal
    gain, bias = (p if p.dim() == 1 else p.permute(2, 1, 0) for p in (block.norm.weight, block.norm.bias))
    return {
        "Wr": block.residual.weight,
        "br": block.residual.bias,
        "conv": {"W": block.time_conv.weight, "b": block.time_conv.bias},
        "spatial": {name: convert_frame_attention(layer) for name, layer in block.spatial.named_children()},
        "lstm": dgcn.compose_lstm(dict(block.lstm.named_parameters())),
        "gtcl": {"W": conv.weight.unflatten(1, (-1, CHANNELS)).transpose(1, 2).flatten(1, 2), "b": conv.bias},
        "temporal": dict(temporal.named_parameters(recurse=False))
        | {"gain": temporal.norm.weight, "bias": temporal.norm.bias, **get_running_stats(temporal.norm)},
        "norm_gain": gain,
        "norm_bias": bias,
    }


def assert_matches_reference(model, periodic=(), support=None):
    x, (edge_index, weight) = make_leaf(3, len(model.input_offsets), NODES, 3), make_edge_case_graph()
    model(2 * x + 1)  # Moves the running statistics off 0 and 1.
    laplacian = dgcn.scaled_laplacian(to_dense_adjacency(edge_index, weight.requires_grad_()), along_edges=False)
    for training in (False, True):
        parameters = {
            "input_norm": get_running_stats(model.input_norm),
            "L_par": to_dense_matrix(model.pair_pattern(model.graph), model.residual_laplacian),
            "blocks": [convert_block(block) for block in model.blocks],
            "heads": [{"w": head.weight, "b": head.bias} for head in model.heads],
        }
        expected = dgcn.dgcn(x, laplacian, parameters, model.horizon, periodic, support, training)
        out = model.train(training)(x, edge_index, weight)
        assert_same_function(out, expected, [x, weight, *model.parameters()], 1e-8)


def build_dgcn(window, horizon, **options):
    return make_random_model(DGCN, window, horizon, hidden_channels=CHANNELS, dropout=0, **options)


def test_dgcn_with_all_pairs_and_full_rank_matches_paper():
    all_pairs = torch.ones(NODES, NODES).nonzero().T
    model = build_dgcn(4, 2, daily=1, weekly=2, steps_per_day=5, support=all_pairs, rank=NODES)
    for block in model.blocks:
        for diagonal in (block.lstm.w, block.lstm.u):
            torch.nn.init.zeros_(diagonal)
        for factor in (block.lstm.Gamma, block.lstm.Lambda):
            torch.nn.init.eye_(factor)
    assert_matches_reference(model, periodic=(4, 2))
    assert model.input_offsets == [-70, -69, -35, -34, -5, -4, -4, -3, -2, -1]


@pytest.mark.parametrize(
    ("window", "horizon", "rank", "node_norm"), [(3, 3, 2, True), (6, 2, 0, False), (4, 1, 3, True)]
)
def test_dgcn_with_sparse_support_matches_masked_reference(window, horizon, rank, node_norm):
    W = to_dense_adjacency(*make_edge_case_graph())
    assert_matches_reference(
        build_dgcn(window, horizon, rank=rank, node_norm=node_norm), support=W + W.T + torch.eye(NODES) > 0
    )


def test_dgcn_with_zero_row_sum_matches_reference():
    model = build_dgcn(2, 2)
    support = model.pair_pattern(model.graph)
    model.residual_laplacian.data = (support.source == support.target).double() * (1 - 1e-4 + 1e-9)
    assert_matches_reference(model, support=to_dense_matrix(support, torch.ones(support.num_entries)) > 0)


def test_dgcn_training_output_is_finite_for_one_sample_and_step():
    model = build_dgcn(1, 1)
    torch.testing.assert_close(
        model(x := make_leaf(1, 1, NODES, 3)).isfinite(), torch.ones_like(x[..., :2], dtype=bool)
    )
