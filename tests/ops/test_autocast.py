"""Operators whose precision does not follow autocast."""

import pytest
import torch

from pyg_st_ext import nn
from pyg_st_ext.graph import Graph
from pyg_st_ext.ops import edge_dot
from tests.helpers import make_ring


@pytest.mark.parametrize("nodes", [50, 700])
def test_edge_dot_stays_in_float32(nodes):
    pattern, x = Graph(make_ring(nodes)).pattern, torch.randn(nodes, 16)
    with torch.autocast("cpu"):
        actual = edge_dot(pattern, x, x)
    torch.testing.assert_close(actual, (x[pattern.source] * x[pattern.target]).sum(1))


@pytest.mark.parametrize("nodes", [50, 700])
def test_backward_under_autocast_keeps_precision_of_forward(nodes):
    out = nn.ChebConv(16, 16, 3)(x := torch.randn(nodes, 16, requires_grad=True), make_ring(nodes)).sum()
    expected = torch.autograd.grad(out, x, retain_graph=True)
    with torch.autocast("cpu"):
        torch.testing.assert_close(torch.autograd.grad(out, x), expected)
