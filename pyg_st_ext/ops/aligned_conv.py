"""A polynomial convolution that a compiled cell calls at every step, with its weights prepared once per pass."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.config import CHANNEL_ALIGNMENT
from pyg_st_ext.ops.modes import get_autocast_dtype
from pyg_st_ext.ops.polynomial_conv import polynomial_conv
from pyg_st_ext.ops.stacked_conv import prefers_stacked_basis, stacked, transpose_weight


class AlignedConv:
    """Tensor cores need aligned rows, so the input gets leading channels of 1, which the compiler writes for free.

    The first of them takes the bias as its weight, whose gradient then needs no reduction.
    """

    def __init__(self, basis: Basis, weight: Tensor, bias: Tensor | None) -> None:
        self.padding = -weight.size(1) % CHANNEL_ALIGNMENT
        if self.padding and bias is not None and basis.has_identity:
            bias_rows = pad(bias.view(1, 1, -1), (0, 0, 0, self.padding - 1, 0, basis.num_terms - 1))
            weight = torch.cat([bias_rows, weight], dim=1)
            bias = None
        elif self.padding:
            weight = pad(weight, (0, 0, self.padding, 0))
        dtype = get_autocast_dtype(weight) or weight.dtype
        self.basis = basis
        self.weight = weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.transposed_weight = transpose_weight(self.weight.detach())

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        x = pad(x, (self.padding, 0), value=1) if self.padding else x
        if prefers_stacked_basis(self.basis, x):
            return stacked(self.basis, x, self.weight, self.bias, self.transposed_weight)
        return polynomial_conv(self.basis, x, self.weight, self.bias)
