"""SDDMM on features `[N, C]` or `[S, N, C]`."""

import torch
from torch import Tensor

from pyg_st_ext.ops.config import get_thresholds
from pyg_st_ext.ops.modes import cast_to_accumulation_dtype, get_accumulation_dtype, suspend_autocast
from pyg_st_ext.ops.sparse import Pattern, compute_flat_index
from pyg_st_ext.ops.spmm import compute_sddmm


def dense(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    with suspend_autocast():
        scores = cast_to_accumulation_dtype(at_target) @ cast_to_accumulation_dtype(at_source).mT
    return scores.flatten(-2).index_select(-1, pattern.get_or_compute(compute_flat_index))


def sampled_addmm(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    shape = (*at_source.shape[:-2], pattern.num_entries)
    # The sampled product does not support half precision.
    dtype = get_accumulation_dtype(at_source.dtype)
    if pattern.num_entries == 0 or at_source.numel() == 0:
        return at_source.new_zeros(shape, dtype=dtype)
    source, rowptr = pattern.repeated(at_source.shape[:-2].numel())
    sources, targets = (side.detach().flatten(end_dim=-2).to(dtype).contiguous() for side in (at_source, at_target))
    values = sources.new_zeros(len(source))
    size = (len(targets), len(sources))
    out = torch.sparse_csr_tensor(rowptr, source, values, size, device=values.device, check_invariants=False)
    return torch.sparse.sampled_addmm(out, targets, sources.T, out=out).values().view(shape).detach()


def chunked_gather(pattern: Pattern, at_source: Tensor, at_target: Tensor) -> Tensor:
    """For devices without a sampled product: the native form on a few channels at a time."""
    numel_per_channel = max(1, at_source.shape[:-2].numel() * pattern.num_entries)
    channels = max(1, get_thresholds(at_source).chunk_numel // numel_per_channel)
    chunks = zip(at_source.split(channels, dim=-1), at_target.split(channels, dim=-1), strict=True)
    out = cast_to_accumulation_dtype(at_source.new_zeros(*at_source.shape[:-2], pattern.num_entries))
    for sources, targets in chunks:
        out += compute_sddmm(pattern, sources, targets)
    return out
