"""When a single call of a recurrent cell takes its form with the least host time."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from pyg_st_ext.ops.backends import backend_setting, is_cuda
from pyg_st_ext.ops.config import MAX_HOST_BOUND_ROWS, MAX_NODE_WEIGHTS, get_thresholds
from pyg_st_ext.ops.modes import get_autocast_dtype, is_compiling, is_exporting, is_transform_active
from pyg_st_ext.ops.sparse import SparseMatrix, to_dense
from pyg_st_ext.ops.spmm import prefers_dense_product


def is_host_bound(x: Tensor) -> bool:
    """Whether `x` `[..., C]` is so small that operator dispatch on CUDA costs more than any kernel could save."""
    if is_compiling() or not is_cuda(x) or type(x) is not Tensor or is_exporting() or is_transform_active():
        return False
    return x.numel() <= MAX_HOST_BOUND_ROWS * x.size(-1) and backend_setting.get() == "auto"


def avoid_triton_if_host_bound(x: Tensor) -> AbstractContextManager[None]:
    """Return a context in which a small input does not wait for Triton's compiler."""
    return backend_setting.override("torch") if is_host_bound(x) else nullcontext()


def prefers_composite_ops(x: Tensor) -> bool:
    """Whether to bypass the operators, which under autocast are needed for their casts."""
    return is_host_bound(x) and not torch._C._is_any_autocast_enabled()


def get_dense_matrix(matrix: SparseMatrix, x: Tensor) -> Tensor | None:
    """Return the square `matrix` as a dense tensor, if that should multiply a host-bound `x` of its node count."""
    node_count = matrix.pattern.num_targets
    is_preferred = prefers_dense_product(node_count**2, x, x.numel() // node_count)
    return matrix.get_format(to_dense, x.dtype) if is_preferred else None


def prefers_dense_attention(x: Tensor, num_terms: int) -> bool:
    """Whether to form a dense matrix for each of `num_terms` terms and each sample of `x` `[B, N, C]`."""
    sample_count, node_count, channels = x.shape
    element_count = num_terms * node_count**2
    is_small = sample_count * element_count <= get_thresholds(x).max_dense_scores
    return is_small and prefers_dense_product(element_count, x, sample_count * channels)


def prefers_aten_lstm_cell(x: Tensor) -> bool:
    """On CUDA, `torch.lstm_cell` is two GEMMs and one fused kernel, which has no forward derivative."""
    if is_compiling() or is_transform_active() or backend_setting.get() != "auto":
        return False
    return is_cuda(x) and x.dtype in (torch.float32, torch.float64) and get_autocast_dtype(x) is None


def prefers_dense_adaptive_cell(embedding: Tensor, pool: Tensor) -> bool:
    """Whether to form the adjacency matrix of `embedding` `[N, d]`, and each node's weights from `pool` `[d, ...]`."""
    node_count = embedding.size(0)
    is_small = node_count**2 <= get_thresholds(embedding).max_dense_elements
    return is_small and node_count * pool.numel() <= MAX_NODE_WEIGHTS * pool.size(0)
