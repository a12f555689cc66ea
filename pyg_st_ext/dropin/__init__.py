"""PyG-T's layers, with its constructors, arguments and layouts, on our operators.

Those that compute PyG-T's function also have its parameters, by name and by initial value. `DCRNN`, `BatchedDCRNN`,
`ASTGCN`, `MSTGCN` and `ChebConvAttention` compute their papers' equations instead.
"""

from pyg_st_ext.dropin.agcrn import AGCRN
from pyg_st_ext.dropin.astgcn import ASTGCN, MSTGCN
from pyg_st_ext.dropin.cheb_attention import ChebConvAttention
from pyg_st_ext.dropin.dcrnn import DCRNN, BatchedDCRNN
from pyg_st_ext.dropin.dygrae import DyGrEncoder
from pyg_st_ext.dropin.evolvegcn import EvolveGCNH, EvolveGCNO
from pyg_st_ext.dropin.gconv import GCLSTM, GConvGRU, GConvLSTM
from pyg_st_ext.dropin.stgcn import STConv, TemporalConv
from pyg_st_ext.dropin.tgcn import A3TGCN, A3TGCN2, TGCN, TGCN2

__all__ = [
    "A3TGCN",
    "A3TGCN2",
    "AGCRN",
    "ASTGCN",
    "DCRNN",
    "GCLSTM",
    "MSTGCN",
    "TGCN",
    "TGCN2",
    "BatchedDCRNN",
    "ChebConvAttention",
    "DyGrEncoder",
    "EvolveGCNH",
    "EvolveGCNO",
    "GConvGRU",
    "GConvLSTM",
    "STConv",
    "TemporalConv",
]
