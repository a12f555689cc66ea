"""Softmax attention, dense and on a sparse pattern. Features are `[positions, S, heads, d]`."""

from collections.abc import Callable
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from pyg_st_ext.ops import config, modes
from pyg_st_ext.ops.attention_library import register_kernel_op
from pyg_st_ext.ops.backends import can_run_triton, is_cuda
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.library import flatten_args
from pyg_st_ext.ops.softmax import edge_softmax
from pyg_st_ext.ops.sparse import Pattern, SparseMatrix
from pyg_st_ext.ops.spmm import edge_dot, weighted_sum
from pyg_st_ext.ops.tiling import build_tiles

CUDA_ALIGNMENT = 8
CUDA_MAX_BATCH = 2**16 - 1


def compute_dense_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """Return `softmax(q kᵀ / √d + bias) v`, for a constant `bias` `[S or 1, queries, keys]`."""
    q, k, v = map(to_head_major, (query, key, value))
    offset = q.new_zeros(()) if bias is None else bias if len(bias) == 1 else bias.repeat_interleave(query.size(2), 0)
    weights = torch.baddbmm(offset.to(q.dtype), q, k.mT, alpha=query.size(3) ** -0.5).softmax(dim=2)
    return (weights.to(v.dtype) @ v).transpose(0, 1).unflatten(1, query.shape[1:3])


def compute_packed_attention(qkv: Tensor) -> Tensor:
    """Self-attention along the positions of `[G, positions, S, 3, heads, d]`, whose gradient needs no concatenation."""
    return _attend_unpacked(compute_dense_attention, qkv)


def unpacked(qkv: Tensor) -> Tensor:
    return _attend_unpacked(dense_attention, qkv)


def _attend_unpacked(attend: Callable[..., Tensor], qkv: Tensor) -> Tensor:
    out = attend(*(x.transpose(0, 1).flatten(1, 2) for x in qkv.unbind(3)), None)
    return out.unflatten(1, (qkv.size(0), qkv.size(2))).transpose(0, 1)


def compute_sparse_attention(bias: SparseMatrix, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Return `Σ_j softmax_j(q_i · k_j / √d + bias_ij) v_j` over the entries `(i, j)` of `bias`."""
    weights = SparseMatrix(bias.pattern, compute_attention_weights(bias, query, key))
    return weighted_sum(weights, to_head_major(value)).transpose(0, 1).unflatten(1, query.shape[1:3])


def compute_attention_weights(bias: SparseMatrix, query: Tensor, key: Tensor) -> Tensor:
    """Return the attention of each entry, `[S · heads, entries]`."""
    scores = edge_dot(bias.pattern, to_head_major(key), to_head_major(query))
    return edge_softmax(bias.pattern, bias.weight.to(scores.dtype).add(scores, alpha=query.size(3) ** -0.5))


def to_head_major(x: Tensor) -> Tensor:
    """Convert `[positions, S, heads, d]` to `[S · heads, positions, d]`."""
    return x.permute(1, 2, 0, 3).flatten(0, 1).contiguous()


def sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, scale: float | None = None) -> Tensor:
    """torch's fused attention, which stores no scores."""
    mask = None if bias is None else bias.to(query.dtype)[:, None].expand(query.size(1), -1, -1, -1)
    q, k, v = (x.permute(1, 2, 0, 3) for x in (query, key, value))
    return scaled_dot_product_attention(q, k, v, mask, scale=scale).permute(2, 0, 1, 3)


def aligned_sdpa(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    """CUDA's fused kernels need a head width that 8 divides, and a batch that fits an axis of the grid."""
    width = query.size(3)
    q, k, v = (pad(x, (0, -width % CUDA_ALIGNMENT)) if width % CUDA_ALIGNMENT else x for x in (query, key, value))
    if query.size(1) <= CUDA_MAX_BATCH:
        return sdpa(q, k, v, bias, width**-0.5)[..., :width]
    biases = repeat(None) if bias is None else bias.expand(query.size(1), -1, -1).split(CUDA_MAX_BATCH)
    batches = zip(*(x.split(CUDA_MAX_BATCH, dim=1) for x in (query, key, value)), biases, strict=False)
    return torch.cat([aligned_sdpa(*batch) for batch in batches], dim=1)


def one_mask(bias: SparseMatrix, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return dense_attention(query, key, value, bias.get_format(_to_mask, query.dtype))


def _to_mask(bias: SparseMatrix, dtype: torch.dtype) -> Tensor:
    pattern = bias.pattern
    mask = bias.weight.new_full((1, pattern.num_targets, pattern.num_sources), -torch.inf, dtype=dtype)
    mask[0, pattern.target, pattern.source] = bias.weight.to(dtype)
    return mask


def _trace_dense_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
    args = query, key, value, bias
    is_fused = _select_traced_backend(dense_attention, query, *args) == "triton"
    return _fused_dense_attention(*args)[0] if is_fused else aligned_sdpa(*args)


def _trace_packed_attention(qkv: Tensor) -> Tensor:
    is_fused = _select_traced_backend(packed_attention, qkv, qkv) == "triton"
    return _fused_packed_attention(qkv)[0] if is_fused else unpacked(qkv)


def _trace_sparse_attention(bias: SparseMatrix, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    args = bias, query, key, value
    backend = _select_traced_backend(sparse_attention, query, *args)
    if backend == "triton":
        return _fused_sparse_attention(*flatten_args(args))[0]
    return one_mask(*args) if backend == "dense" else compute_sparse_attention(*args)


def _select_traced_backend(operator: Operator, x: Tensor, *args: Any) -> str | None:
    """Where Triton runs, compiled code takes the kernel that eager code selects. An export must not need Triton."""
    if not modes.is_compiling() or modes.is_exporting() or not can_run_triton(x):
        return None
    kernel = operator.select_kernel(*args)
    return None if kernel is None else kernel.backend


def _create_flash_outputs(query: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(*query.shape[1:3], query.size(0), dtype=torch.float32)


def _create_packed_outputs(qkv: Tensor) -> tuple[Tensor, Tensor]:
    outer_count, position_count, inner_count, _, heads, width = qkv.shape
    logsumexp = qkv.new_empty(outer_count * inner_count, heads, position_count, dtype=torch.float32)
    return qkv.new_empty(outer_count, position_count, inner_count, heads, width), logsumexp


def _create_sparse_outputs(bias: SparseMatrix, query: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty(
        query.shape[:3], dtype=modes.get_accumulation_dtype(query.dtype)
    )


def _supports_flash(query: Tensor, *others: Tensor | None) -> bool:
    """`others` are the key, the value and the bias, unless `query` is packed."""
    if others and others[2] is not None and others[2].requires_grad:
        return False
    has_one_dtype = all(x is not None and x.dtype == query.dtype and x.numel() > 0 for x in (query, *others[:2]))
    return has_one_dtype and query.dtype != torch.float64 and query.size(-1) <= config.MAX_FLASH_WIDTH


def _supports_narrow_heads(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> bool:
    return bias is not None and query.dtype == torch.float32 and query.size(3) in (4, 8)


def _has_many_keys(query: Tensor, key: Tensor, *_: Tensor | None) -> bool:
    return key.size(0) >= config.MIN_FUSED_ATTENTION_KEYS


def _prefers_narrow_heads(query: Tensor, key: Tensor, *_: Tensor | None) -> bool:
    is_large = query.shape[:3].numel() * len(key) >= config.MIN_NUMBA_NUMEL
    return is_large and _has_many_keys(query, key) and len(query) * len(key) <= config.MAX_NARROW_ATTENTION_SCORES


def _has_constant_bias(bias: SparseMatrix, *_: Tensor) -> bool:
    return not bias.weight.requires_grad


def _can_mask(bias: SparseMatrix, *_: Tensor) -> bool:
    """A dense softmax is NaN in a row without entries."""
    return _has_constant_bias(bias) and bias.pattern.get_or_compute(_has_no_empty_row)


def _has_no_empty_row(pattern: Pattern) -> bool:
    return bool(pattern.rowptr.diff().all())


def _prefers_one_mask(bias: SparseMatrix, query: Tensor, *_: Tensor) -> bool:
    pattern = bias.pattern
    pair_count = pattern.num_targets * pattern.num_sources
    if not 0 < pattern.num_targets <= config.MAX_MASKED_ATTENTION_NODES or pattern.num_entries == 0:
        return False
    if can_run_triton(query):
        return pattern.num_entries > config.MIN_MASKED_ATTENTION_DENSITY * pair_count
    return _prefers_tiles(bias) and 3 * pattern.get_or_compute(build_tiles).num_cells > 2 * pair_count


def _prefers_tiles(bias: SparseMatrix, *_: Tensor) -> bool:
    max_cells = config.SPARSE_SCORE_COST * bias.pattern.num_entries
    return max_cells > 0 and bias.pattern.get_or_compute(build_tiles).num_cells <= max_cells


dense_attention = Operator("dense_attention", compute_dense_attention, traced=_trace_dense_attention, autocast=True)
dense_attention.register("numba", "narrow_heads", supports=_supports_narrow_heads, prefers=_prefers_narrow_heads)
dense_attention.register("triton", "flash", supports=_supports_flash)
dense_attention.register("torch", aligned_sdpa, prefers=lambda query, *_: is_cuda(query), differentiation="first_order")
dense_attention.register("torch", sdpa, prefers=_has_many_keys, differentiation="first_order")

packed_attention = Operator(
    "packed_attention",
    compute_packed_attention,
    traced=_trace_packed_attention,
    autocast=True,
    module="dense_attention",
)
packed_attention.register("triton", "packed_flash", supports=_supports_flash)
packed_attention.register("torch", unpacked, differentiation="autograd")

sparse_attention = Operator("sparse_attention", compute_sparse_attention, traced=_trace_sparse_attention, autocast=True)
sparse_attention.register("dense", one_mask, supports=_can_mask, prefers=_prefers_one_mask, differentiation="autograd")
sparse_attention.register("triton", supports=_has_constant_bias)
sparse_attention.register("auto", "tiled", supports=_can_mask, prefers=_prefers_tiles, differentiation="autograd")

_fused_dense_attention = register_kernel_op(dense_attention, _create_flash_outputs)
_fused_packed_attention = register_kernel_op(packed_attention, _create_packed_outputs)
_fused_sparse_attention = register_kernel_op(sparse_attention, _create_sparse_outputs)
