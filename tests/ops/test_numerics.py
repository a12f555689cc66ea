"""Extreme values, ties and NaN in the CPU kernels."""

import sys

import pytest
import torch

from pyg_st_ext.nn import ChebConv, GCNConv, GraphGRUCell
from pyg_st_ext.ops import use_backend
from pyg_st_ext.ops.activation import glu_max
from pyg_st_ext.ops.attention import dense_attention
from pyg_st_ext.ops.graph_gru import gru_update
from tests.helpers import assert_same_function, make_leaf, make_ring

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="numba's kernels run on Linux only"),
    pytest.mark.parametrize("backend", ["auto", "numba"], indirect=True),
]


def test_activations_are_accurate_from_tiny_to_infinite_and_propagate_nan():
    magnitude = torch.cat([torch.logspace(-30, 30, 4000), torch.tensor([0, torch.inf, torch.nan])])
    x = torch.cat([magnitude, -magnitude])[:, None]
    tanh = gru_update(x, torch.zeros_like(x), torch.zeros_like(x))
    sigmoid = glu_max(torch.cat([torch.ones_like(x), x], dim=1)[None, None], x[None])[0][0, 0]
    torch.testing.assert_close(tanh, x.tanh(), rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(sigmoid, x.sigmoid(), rtol=1e-6, atol=1e-30, equal_nan=True)


def test_glu_max_passes_gradient_once_at_tie():
    value = make_leaf(1, 1, 9, 1)
    running_max = value[:, 0] / 2
    next_max = glu_max(torch.cat([value, torch.zeros_like(value)], dim=3), running_max)[1]
    assert_same_function(next_max, running_max, [value])


@pytest.mark.parametrize("shift", [0, -1000, 1000])
@pytest.mark.parametrize(("width", "keys"), [(4, 37), (5, 37), (8, 64)])
def test_dense_attention_is_accurate_for_shifted_bias(shift, width, keys):
    query, key, value = make_leaf(5, 2, 3, width), make_leaf(keys, 2, 3, width), make_leaf(keys, 2, 3, width)
    bias = (8 * torch.randn(2, 5, keys)).round().masked_fill(torch.rand(2, 5, keys) < 0.5, -torch.inf) + shift
    actual = dense_attention(query.float(), key.float(), value.float(), bias)
    weights = (torch.einsum("qshd,kshd->shqk", query, key) / width**0.5 + bias[:, None]).softmax(dim=3)
    expected = torch.einsum("shqk,kshd->qshd", weights, value)
    assert_same_function(actual.double(), expected, [query, key, value], 2e-4 if shift else 5e-6)
    assert dense_attention(query.float() * torch.nan, key.float(), value.float(), bias).isnan().all()


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_feature_reaches_only_neighbors(value):
    x = torch.randn(20, 3).index_fill(0, torch.tensor(0), value)
    for layer in (ChebConv(3, 4, 2), GraphGRUCell(3, 4, GCNConv)):
        with use_backend("reference"):
            expected = layer(x, make_ring(20, 1))
        assert expected[5:].isfinite().all()
        torch.testing.assert_close(layer(x, make_ring(20, 1))[5:], expected[5:])
