"""MSTGCN: ASTGCN (Guo et al., AAAI 2019) without its two attentions.

`W[s, t]` is the weight of the edge s -> t.
"""

from .astgcn import astgcn


def mstgcn(x, W, params, lengths=None, elementwise=False, lambda_max=None):
    """x [B, T, N, F] -> [B, Tp, N, F_out]. Branch i reads the next `lengths[i]` steps; a lone branch reads them all.

    params: `branches`, a list in the order of `lengths`; `fusion`, one weight [N, Tp, F_out] per branch
    (None or absent for a lone branch).
    A branch: `blocks`, a list; `Wo` [Tp, F_out, T', Ct]; `bo` [Tp, F_out]. Its first block has stride length / T'.
    A block: `theta` [K, C, Cg]; `phi` [Ct, Cg, 3], `b` [Ct]; `Wr` [Ct, C], `br` [Ct]; `norm_gain`, `norm_bias` [Ct].
    """
    branches = params["branches"]
    if any(block.get("spatial") is not None for branch in branches for block in branch["blocks"]):
        raise ValueError("MSTGCN has no attention parameters")
    segments = [x] if lengths is None else x.split(list(lengths), dim=1)
    strides = [segment.shape[1] // branch["Wo"].shape[2] for segment, branch in zip(segments, branches, strict=True)]
    return astgcn(segments, W, params, strides, elementwise=elementwise, lambda_max=lambda_max)
