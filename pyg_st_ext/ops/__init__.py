"""Sparse operators with gradients, at a cost linear in the edges, and the selection of their kernels."""

from pyg_st_ext.ops.allocation import empty_cache
from pyg_st_ext.ops.backends import use_backend
from pyg_st_ext.ops.compilation import use_compilation
from pyg_st_ext.ops.dispatch import record_kernels
from pyg_st_ext.ops.recompute import use_recompute
from pyg_st_ext.ops.softmax import edge_softmax
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm import edge_dot, weighted_sum

__all__ = [
    "Pattern",
    "SparseMatrix",
    "edge_dot",
    "edge_softmax",
    "empty_cache",
    "record_kernels",
    "use_backend",
    "use_compilation",
    "use_recompute",
    "weighted_sum",
]
