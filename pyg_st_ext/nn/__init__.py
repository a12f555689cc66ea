"""Sparse `MessagePassing` operators, and the cells and blocks built on them."""

from pyg_st_ext.nn.attention.astgcn_attention import SpatialAttention, TemporalAttention
from pyg_st_ext.nn.attention.graph_attention import GraphAttention
from pyg_st_ext.nn.conv.adaptive_conv import AdaptiveConv, AdaptiveGraph
from pyg_st_ext.nn.conv.attention_cheb_conv import AttentionChebConv
from pyg_st_ext.nn.conv.cheb_conv import ChebConv
from pyg_st_ext.nn.conv.coupled_conv import CoupledConv, CoupledGraphs
from pyg_st_ext.nn.conv.diffusion_conv import DiffusionConv
from pyg_st_ext.nn.conv.evolving_conv import EvolvingConv
from pyg_st_ext.nn.conv.gated_conv import GatedGraphConv
from pyg_st_ext.nn.conv.gates import FactorisedGates, LocalGates, StateChebGates
from pyg_st_ext.nn.conv.gcn_conv import GCNConv
from pyg_st_ext.nn.conv.graph_temporal_conv import GraphTemporalConv
from pyg_st_ext.nn.conv.localized_conv import LocalizedMask, LocalizedSTConv
from pyg_st_ext.nn.memory import block, use_chunk_size
from pyg_st_ext.nn.recurrent.edge_lstm import EdgeLSTM
from pyg_st_ext.nn.recurrent.gru import GraphGRU, GraphGRUCell
from pyg_st_ext.nn.recurrent.lstm import GraphLSTM, GraphLSTMCell

__all__ = [
    "AdaptiveConv",
    "AdaptiveGraph",
    "AttentionChebConv",
    "ChebConv",
    "CoupledConv",
    "CoupledGraphs",
    "DiffusionConv",
    "EdgeLSTM",
    "EvolvingConv",
    "FactorisedGates",
    "GCNConv",
    "GatedGraphConv",
    "GraphAttention",
    "GraphGRU",
    "GraphGRUCell",
    "GraphLSTM",
    "GraphLSTMCell",
    "GraphTemporalConv",
    "LocalGates",
    "LocalizedMask",
    "LocalizedSTConv",
    "SpatialAttention",
    "StateChebGates",
    "TemporalAttention",
    "block",
    "use_chunk_size",
]
