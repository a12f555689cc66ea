"""Bidirectional diffusion."""

import torch

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_diffusion_basis
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, PolynomialConv


class DiffusionConv(PolynomialConv):
    """The diffusion convolution of Li et al., "Diffusion Convolutional Recurrent Neural Network" (ICLR 2018).

        Y = X Θ + Σ_{k=1..K−1} ((D_out⁻¹ W)ᵏ X Θ_{0,k} + (D_in⁻¹ Wᵀ)ᵏ X Θ_{1,k}) + b

    This is the paper's equation, not the Chebyshev recursion of the authors' code. No self-loops are added.
    Time and memory are linear in nodes and edges.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        K: Orders per direction, counting order 0, so it reaches `K − 1` hops.
        bias: Whether to learn `b`.

    Shapes:
        `[..., N, in_channels]` to `[..., N, out_channels]`. `weight` is `[2K − 1, in, out]`: `Θ`, then the
        `Θ_{0,k}`, then the `Θ_{1,k}`.
    """

    def __init__(self, in_channels: int, out_channels: int, K: int, bias: bool = True) -> None:
        check_counts(K=K)
        super().__init__(in_channels, out_channels, 2 * K - 1, bias)
        self.K = K

    def get_polynomial(self, graph: Graph) -> Polynomial:
        basis = graph.derive(build_diffusion_basis, self.K)
        if len(basis.matrices) != 1:
            return Polynomial(basis, self.weight, self.bias)
        # On an undirected graph both directions have the same terms, so their weights add up.
        identity, backward, forward = self.weight.split([1, self.K - 1, self.K - 1])
        return Polynomial(basis, torch.cat([identity, backward + forward]), self.bias)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.in_channels}, {self.out_channels}, K={self.K})"
