"""DCRNN."""

from functools import partial

from torch import nn

from pyg_st_ext.graph import Graph
from pyg_st_ext.models.encoder_decoder import EncoderDecoder
from pyg_st_ext.nn import DiffusionConv


class DCRNN(EncoderDecoder):
    """Li et al., "Diffusion Convolutional Recurrent Neural Network: Data-Driven Traffic Forecasting" (ICLR 2018).

        [r, u] = σ(conv([X, H]))    H' = u ⊙ H + (1 − u) ⊙ tanh(conv([X, r ⊙ H]))    Ŷ = H' W

    `conv` is a :class:`DiffusionConv`. One such GRU encodes the window, and a second one decodes the horizon from
    its own forecasts or, in training, at times from `y`. Of a dynamic graph, the decoder reads the last.

    Args:
        hidden_channels: State width.
        num_layers: Cells in the encoder, and in the decoder.
        K: Diffusion orders per direction, counting order 0.
        sampling_decay: τ. By default the paper's 2000, and :class:`Forecaster` then fits the paper's schedule
            of 37,500 steps into its own run, however short.
    """

    uses_changing_graphs = True
    inductive = True
    learning_rate = 1e-2
    paper_decay = 2000

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: int = 12,
        horizon: int = 12,
        graph: Graph | None = None,
        *,
        hidden_channels: int = 64,
        num_layers: int = 2,
        K: int = 3,
        sampling_decay: float | None = None,
    ) -> None:
        super().__init__(in_channels, out_channels, window, horizon, graph)
        self.build(partial(DiffusionConv, K=K), hidden_channels, num_layers, sampling_decay, bias=False)
        nn.init.xavier_uniform_(self.projection.weight)
