"""Behavior common to all operators: graph formats, the fused path, and PyG's explainer hooks."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import WITH_TORCH_SPARSE, SparseTensor

from pyg_st_ext.graph import Graph, clear_cache
from pyg_st_ext.nn import AttentionChebConv, ChebConv, DiffusionConv, GraphGRUCell, LocalizedSTConv
from pyg_st_ext.ops import use_backend
from tests.helpers import (
    NODES,
    OpRecorder,
    assert_same_function,
    make_edge_case_graph,
    make_leaf,
    randomize_parameters,
    to_dense_adjacency,
)

CHANNELS = 16
OPERATORS = {
    "diffusion": partial(DiffusionConv, CHANNELS, 4, K=3),
    "chebyshev": partial(ChebConv, CHANNELS, 4, K=3, normalization="rw"),
    "attention": partial(AttentionChebConv, CHANNELS, 4, K=3),
    "localized": partial(LocalizedSTConv, CHANNELS, 4, weighted=True),
}
FORMATS = {
    "shuffled": lambda index, weight: (index.flip(1), weight.flip(0)),
    "int32, [E, 1]": lambda index, weight: (index.int(), weight.unsqueeze(1)),
    "split edges": lambda index, weight: (index.repeat(1, 2), torch.cat([weight / 3, 2 * weight / 3])),
    "EdgeIndex": lambda index, weight: (EdgeIndex(index), weight),
    "coo": lambda index, weight: (to_dense_adjacency(index, weight).T.to_sparse(),),
    "csr": lambda index, weight: (to_dense_adjacency(index, weight).T.to_sparse_csr(),),
    "csc": lambda index, weight: (to_dense_adjacency(index, weight).T.to_sparse_csc(),),
    "SparseTensor": lambda index, weight: (SparseTensor.from_edge_index(index, weight, (NODES, NODES)).t(),),
    "prepared": lambda index, weight: (Graph(index, weight, NODES),),
}


@pytest.fixture(params=OPERATORS)
def conv(request):
    return randomize_parameters(OPERATORS[request.param]())


@pytest.fixture
def x():
    return make_leaf(2, 3, NODES, CHANNELS)


@pytest.mark.filterwarnings("ignore:Sparse CS")
@pytest.mark.parametrize("name", FORMATS)
def test_conv_output_is_equal_for_all_graph_formats(conv, x, name):
    if name == "SparseTensor" and not WITH_TORCH_SPARSE:
        pytest.skip("needs torch-sparse: make test-full")
    assert_same_function(conv(x, *FORMATS[name](*make_edge_case_graph())), conv(x, *make_edge_case_graph()), [x])


def test_conv_uses_fused_message_and_aggregate(conv, x):
    calls = []
    conv.register_message_forward_hook(lambda *_: calls.append("message"))
    conv.register_message_and_aggregate_forward_hook(lambda *_: calls.append("fused"))
    with OpRecorder() as recorder, use_backend("torch"):
        conv(x, *make_edge_case_graph()).sum().backward()
    assert isinstance(conv, MessagePassing)
    assert set(calls) == {"fused"}
    assert "_embedding_bag_forward_only" in recorder.op_names


def test_conv_with_explainer_mask_computes_messages_in_input_edge_order(conv, x):
    edge_index, weight = make_edge_case_graph()
    expected, calls = conv(x, edge_index, weight), []
    conv.register_message_forward_hook(lambda *_: calls.append("message"))
    mask = torch.ones_like(weight, requires_grad=True)
    set_masks(conv, mask, edge_index, apply_sigmoid=False)
    out = conv(x, edge_index, weight)
    assert calls
    assert_same_function(out, expected, [x])
    # Node 6's only edge is edge 9.
    assert torch.autograd.grad(out[..., 6, :].sum(), mask)[0][9] != 0
    set_masks(conv, torch.ones_like(weight).index_fill(0, torch.tensor(9), 0), edge_index, apply_sigmoid=False)
    grad_x = torch.autograd.grad(conv(x, edge_index, weight)[..., 6, :].sum(), x)[0]
    assert grad_x.abs().sum(dim=(0, 1, 3)).nonzero().flatten().tolist() == [6]
    clear_masks(conv)
    assert torch.equal(conv(x, edge_index, weight), expected)


def test_graph_cached_in_inference_mode_supports_backward(conv, x):
    clear_cache()
    with torch.inference_mode():
        expected = conv(x, *make_edge_case_graph())
    out = conv(x, *make_edge_case_graph())
    out.sum().backward()
    assert torch.equal(out, expected)


def test_conv_output_is_equal_after_deepcopy_and_pickle(conv, x):
    for clone in (copy.deepcopy(conv), pickle.loads(pickle.dumps(conv))):
        assert torch.equal(clone(x, *make_edge_case_graph()), conv(x, *make_edge_case_graph()))


def test_conv_rejects_wrong_channel_count(conv):
    with pytest.raises(ValueError, match=r"nodes, 16\], got \[3, 8, 5\]"):
        conv(torch.ones(3, NODES, 5), *make_edge_case_graph())


def test_layers_reject_invalid_arguments(x):
    edge_index, x = make_edge_case_graph()[0], x.float()
    with pytest.raises(ValueError, match="K to be a whole number of 1 or more, got 0"):
        DiffusionConv(2, 2, 0)
    with pytest.raises(ValueError, match="'sym', 'rw', None; got 'symmetric'"):
        ChebConv(2, 2, 2, "symmetric")
    with pytest.raises(ValueError, match=r"lambda_max.*got -1"):
        AttentionChebConv(2, 2, 2, lambda_max=-1)
    with pytest.raises(ValueError, match=r"conv.pairs.*Got \[2, 12\]"):
        AttentionChebConv(CHANNELS, 2, 3)(x, edge_index, attention=torch.ones(2, 12))
    with pytest.raises(ValueError, match="Expected 6 steps, got 3"):
        LocalizedSTConv(CHANNELS, 2, num_windows=4)(x, edge_index)
    with pytest.raises(ValueError, match="got another graph"):
        LocalizedSTConv(CHANNELS, 2, graph=Graph(edge_index, num_nodes=NODES))(x, edge_index.flip(0))
    with pytest.raises(ValueError, match=r"state of shape \[2, 3, 8, 4\], got \[8, 4\]"):
        GraphGRUCell(CHANNELS, 4, partial(DiffusionConv, K=2))(x, edge_index, h=torch.ones(NODES, 4))


def test_importing_nn_loads_no_training_dependencies():
    # PyG loads pandas itself where it is installed, so only modules loaded after PyG count.
    code = (
        "import sys, torch_geometric; before = set(sys.modules); import pyg_st_ext.nn; "
        "print({'lightning', 'pandas', 'matplotlib', 'pyg_st_ext.data'} & set(sys.modules) - before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
