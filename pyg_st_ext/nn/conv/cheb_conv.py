"""The Chebyshev convolution."""

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_chebyshev_basis
from pyg_st_ext.graph.normalization import LambdaMax, Normalization, check_laplacian_options
from pyg_st_ext.nn.conv.polynomial_conv import Polynomial, PolynomialConv


class ChebConv(PolynomialConv):
    """The convolution of Defferrard et al., "Convolutional Neural Networks on Graphs with Fast Localized
    Spectral Filtering" (NeurIPS 2016), and the same function as PyG's `ChebConv`.

        Y = Σ_{k<K} T_k(2 Lᵀ / λ − I) X Θ_k + b

    Self-loops are ignored. Time and memory are linear in nodes and edges.

    Args:
        in_channels: Input width.
        out_channels: Output width.
        K: The number of terms, so it reaches `K − 1` hops.
        normalization: `L` is `I − D^-½ W D^-½` for `"sym"`, `I − D⁻¹ W` for `"rw"` and `D − W` for None.
        bias: Whether to learn `b`.
        lambda_max: λ; `"exact"` to compute it; or None for twice the largest entry of `L`.

    Shapes:
        `[..., N, in_channels]` to `[..., N, out_channels]`. `weight` is `[K, in, out]`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        K: int,
        normalization: Normalization = "sym",
        bias: bool = True,
        *,
        lambda_max: LambdaMax = None,
    ) -> None:
        check_counts(K=K)
        check_laplacian_options(normalization, lambda_max)
        super().__init__(in_channels, out_channels, K, bias)
        self.K, self.normalization, self.lambda_max = K, normalization, lambda_max

    def get_polynomial(self, graph: Graph) -> Polynomial:
        basis = graph.derive(build_chebyshev_basis, self.K, self.normalization, self.lambda_max)
        return Polynomial(basis, self.weight, self.bias)

    def __repr__(self) -> str:
        sizes = f"{self.in_channels}, {self.out_channels}, K={self.K}"
        return f"{type(self).__name__}({sizes}, normalization={self.normalization})"
