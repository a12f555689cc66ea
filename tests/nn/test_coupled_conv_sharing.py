import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pyg_st_ext.nn import CoupledConv, CoupledGraphs


@pytest.mark.parametrize("first_call", ["no_grad", "inference_mode", "reentrant checkpoint", "checkpoint"])
def test_dense_graphs_get_gradient_whatever_mode_first_reads_them(first_call):
    graphs = CoupledGraphs(6, 6, 2)
    conv = CoupledConv(3, 3, 6, 2, 2)
    x = torch.randn(2, 6, 3, requires_grad=True)
    (expected,) = torch.autograd.grad(conv(x, graphs()).square().sum(), graphs.E1)
    learned = graphs()
    if first_call.endswith("checkpoint"):
        out = checkpoint(conv, x, learned, use_reentrant=first_call != "checkpoint")
    else:
        with getattr(torch, first_call)():
            conv(x, learned)
        out = conv(x, learned)
    out.square().sum().backward()
    torch.testing.assert_close(graphs.E1.grad, expected)
