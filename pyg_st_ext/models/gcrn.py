"""The graph convolutional recurrent networks."""

from functools import partial
from typing import Any

from pyg_st_ext._validation import check_counts
from pyg_st_ext.graph import Graph
from pyg_st_ext.graph.bases import build_chebyshev_basis
from pyg_st_ext.graph.normalization import LambdaMax, Normalization, check_laplacian_options
from pyg_st_ext.models.recurrent import RecurrentModel
from pyg_st_ext.nn import ChebConv, FactorisedGates, GraphGRU, GraphLSTM
from pyg_st_ext.nn.conv.polynomial_conv import PolynomialTerms
from pyg_st_ext.nn.recurrent.base import GraphRNN


class GConvGRU(RecurrentModel):
    """Seo et al., "Structured Sequence Modeling with Graph Convolutional Recurrent Networks" (ICONIP 2018): the
    second model, a GRU whose gates are Chebyshev convolutions of the input and the state.

        [r, u] = σ(Cheb([X, H]))    H' = u ⊙ H + (1 − u) ⊙ tanh(Cheb([X, r ⊙ H]))    Ŷ = H_T W + b

    Args:
        hidden_channels: State width.
        num_layers: Stacked cells.
        K: Chebyshev terms.
        normalization: See :class:`ChebConv`.
        lambda_max: See :class:`ChebConv`.
    """

    rnn: type[GraphRNN] = GraphGRU

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_layers: int = 1,
        K: int = 3,
        normalization: Normalization = "sym",
        lambda_max: LambdaMax = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        options = {"K": K, "normalization": normalization, "lambda_max": lambda_max}
        self.build(self.build_encoder(hidden_channels, num_layers, **options))

    def build_encoder(self, hidden_channels: int, num_layers: int, **options: Any) -> GraphRNN:
        return self.rnn(self.in_channels, hidden_channels, partial(ChebConv, **options), num_layers)


class GConvLSTM(GConvGRU):
    """:class:`GConvGRU` with an LSTM. Its peepholes are per channel, as in PyG-T, so it runs on any graph."""

    rnn = GraphLSTM


class GCRN(RecurrentModel):
    """The first, stacked model in the paper of :class:`GConvGRU`: a Chebyshev convolution, then an LSTM at each node.

        H' = LSTM(Cheb(X), H)    Ŷ = H_T W + b

    Args:
        hidden_channels: Width of the convolution and of the state.
        K: Chebyshev terms.
        normalization: See :class:`ChebConv`.
        lambda_max: See :class:`ChebConv`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        K: int = 3,
        normalization: Normalization = "sym",
        lambda_max: LambdaMax = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        check_counts(K=K)
        check_laplacian_options(normalization, lambda_max)
        self.input_terms = PolynomialTerms(in_channels, build_chebyshev_basis, K, normalization, lambda_max)
        gates = partial(FactorisedGates, hidden_channels=hidden_channels, shared=True)
        self.build(GraphLSTM(K * in_channels, hidden_channels, gates))
