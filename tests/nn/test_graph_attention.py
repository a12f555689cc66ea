import pytest
import torch
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks

from pyg_st_ext.nn import GraphAttention
from pyg_st_ext.ops import record_kernels
from tests.helpers import assert_same_function, make_leaf, make_ring, to_dense_adjacency
from tests.reference import staeformer

NODES = 200


def make_shuffled_ring(reach):
    return torch.randperm(NODES)[make_ring(NODES, reach)]


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(("kernel", "reach"), [("native", 1), ("auto.tiled", 8), ("dense.one_mask", 150)])
def test_graph_attention_matches_masked_dense_attention(kernel, reach, grouped):
    edge_index, groups = make_shuffled_ring(reach), torch.randint(5, (NODES,)) if grouped else None
    inputs = [make_leaf(2, 3, NODES, 6) for _ in range(3)]
    with record_kernels() as log:
        out = GraphAttention(6, heads=2)(*inputs, edge_index, groups=groups)
    attention_mask = to_dense_adjacency(edge_index, torch.ones(edge_index.size(1)), NODES) + torch.eye(NODES) > 0
    assert_same_function(out, staeformer.attention(*inputs, 2, attention_mask, groups), inputs)
    # The groups' means fill the tiles of a sparse ring.
    assert dict(log)["sparse_attention"] == ("auto.tiled" if grouped and kernel == "native" else kernel)


def test_explainer_mask_scales_messages_in_input_edge_order():
    layer, edge_index, mask = GraphAttention(4), make_shuffled_ring(2), torch.rand(2 * NODES).double().requires_grad_()
    query, key, value = inputs = [make_leaf(NODES, 4) for _ in range(3)]
    scale = to_dense_adjacency(edge_index, mask, NODES).T + torch.eye(NODES)
    expected = ((query @ key.T / 2).masked_fill(scale == 0, -torch.inf).softmax(dim=1) * scale) @ value
    set_masks(layer, mask, edge_index, apply_sigmoid=False)
    assert_same_function(layer(*inputs, edge_index), expected, [*inputs, mask])
    clear_masks(layer)
