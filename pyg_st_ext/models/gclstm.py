"""GC-LSTM."""

from functools import partial
from typing import Any

from pyg_st_ext.models.gcrn import GConvGRU
from pyg_st_ext.nn import GraphLSTM, StateChebGates
from pyg_st_ext.nn.recurrent.base import GraphRNN


class GCLSTM(GConvGRU):
    """Chen et al., "GC-LSTM: Graph Convolution Embedded LSTM for Dynamic Network Link Prediction" (Applied
    Intelligence 2022), as a forecaster, with PyG-T's gates.

        [a_i, a_f, a_c, a_o] = X W + Cheb(H) + b    Ŷ = H_T W_o + b_o

    Only the state crosses edges, so the first step's graph has no effect. The options are those of :class:`GConvGRU`.
    """

    def build_encoder(self, hidden_channels: int, num_layers: int, **options: Any) -> GraphRNN:
        gates = partial(StateChebGates, hidden_channels=hidden_channels, **options)
        return GraphLSTM(self.in_channels, hidden_channels, gates, num_layers, peepholes=False)
