"""DGCN's convolution over a graph that differs from sample to sample, and over time."""

from functools import partial

import torch
from torch import Tensor

from pyg_st_ext._validation import check_counts, check_features
from pyg_st_ext.nn.conv.base import SpMMConv
from pyg_st_ext.nn.layers import TimeConv
from pyg_st_ext.nn.memory import block
from pyg_st_ext.ops import SparseMatrix
from pyg_st_ext.ops.basis import compute_chebyshev_terms


class GraphTemporalConv(SpMMConv):
    """The graph convolution of DGCN, on each sample's own `L`.

        Y_t = Σ_{s=−1..1} Σ_{k<K} T_k(L) X_{t+s} Θ_{s,k} + b

    Time and memory are linear in nodes and pairs.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        K: The number of Chebyshev terms.

    Shapes:
        `[B, T, N, in_channels]` and a matrix with weights `[B, pairs]` to `[B, T, N, out_channels]`.
    """

    def __init__(self, in_channels: int, out_channels: int, K: int) -> None:
        super().__init__(in_channels, out_channels)
        check_counts(K=K)
        self.K = K
        self.time_conv = TimeConv(K * in_channels, out_channels, 3, padding=1)

    def reset_parameters(self) -> None:
        self.time_conv.reset_parameters()

    def forward(self, x: Tensor, laplacian: SparseMatrix) -> Tensor:
        check_features(x, self.in_channels, "batch, steps, nodes")
        multiply = partial(self.propagate_sparse, laplacian)
        terms = compute_chebyshev_terms(x.transpose(1, 2).contiguous(), multiply, self.K)
        return self._convolve_time(*(term.transpose(1, 2) for term in terms))

    @block(0, 2)
    def _convolve_time(self, *terms: Tensor) -> Tensor:
        return self.time_conv(torch.cat(terms, dim=3))
