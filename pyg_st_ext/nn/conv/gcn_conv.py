"""The first-order graph convolution."""

from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_gcn_basis
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, PolynomialConv


class GCNConv(PolynomialConv):
    """The convolution of Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks"
    (ICLR 2017), and the same function as PyG's `GCNConv`.

        Y = D^-½ Ãᵀ D^-½ X Θ + b

    `Ã` is the graph with a loop of weight 1 on each node that has none, and `D` holds its in-degrees.
    Time and memory are linear in nodes and edges.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        bias: Whether to learn `b`.

    Shapes:
        `[..., N, in_channels]` to `[..., N, out_channels]`. `weight` is `[1, in, out]`.
    """

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__(in_channels, out_channels, 1, bias)

    def get_polynomial(self, graph: Graph) -> Polynomial:
        return Polynomial(graph.derive(build_gcn_basis), self.weight, self.bias)
