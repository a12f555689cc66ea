"""Addressing features `[(S,) N, B, TERMS · CHANNELS]` as a matrix of `TERMS · N` rows and `B · CHANNELS` columns."""

import triton
import triton.language as tl
from torch import Tensor


def get_layout_constants(x: Tensor, in_terms: int, out_terms: int) -> dict[str, int]:
    # With one term the addresses do not depend on the channels, so all widths share one compilation.
    channels = 1 if in_terms == out_terms == 1 else x.size(-1) // in_terms
    return {"IN_TERMS": in_terms, "OUT_TERMS": out_terms, "CHANNELS": channels}


def get_strided_samples(x: Tensor, sample_dims: int = 3) -> tuple[Tensor, int]:
    """Return `x` with each sample contiguous, and the stride between samples, which is 0 for a broadcast."""
    if x.dim() == sample_dims or len(x) < 2:
        return x.contiguous(), 0
    if not (x.is_contiguous() or x[0].is_contiguous()):
        x = x.contiguous()
    return x, x.stride(0)


@triton.jit
def locate_features(
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    TERMS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Return the offsets `[len(row), len(column)]` within a sample. `column` has 64 bits."""
    if TERMS == 1:
        row_offset = row.to(tl.int64) * columns
    else:
        node_count = rows // TERMS
        row_offset = (row % node_count).to(tl.int64) * columns * TERMS
        row_offset += (row // node_count).to(tl.int64) * CHANNELS
        # In this form the compiler can prove that the channels are contiguous.
        column += column // CHANNELS * ((TERMS - 1) * CHANNELS)
    return row_offset[:, None] + column[None, :]
