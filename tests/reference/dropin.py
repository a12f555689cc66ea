"""ASTGCN and MSTGCN (Guo et al., AAAI 2019) with PyG-T's shapes and options, but the equations of astgcn.py.

Features are [B, N, C, T]. `graph` is one matrix W, `W[s, t]` being the weight of the edge s -> t, or a list with one
per step. An edge is a non-zero entry of W.
"""

import torch

from .astgcn import graph_conv, polynomial_pattern, spatial_attention, temporal_attention
from .chebyshev import laplacian, power_or_zero


def chebyshev_polynomials(W, K, normalization=None):
    """T_0 .. T_{K-1} of 2 L / lambda - I, [K, N, N], the row being the source. The matrix is -I if lambda is 0.

    lambda is 2 for "sym", and for None and "rw" the largest real part of the eigenvalues of that Laplacian.
    """
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    L = laplacian(W, normalization)
    lambda_max = W.new_tensor(2) if normalization == "sym" else torch.linalg.eigvals(L).real.max()
    T = [identity, 2 * power_or_zero(lambda_max, -1) * L - identity]
    for k in range(2, K):
        T.append(2 * T[1] @ T[k - 1] - T[k - 2])
    return torch.stack(T[:K])


def union_support(graphs, K):
    """The 0/1 matrix [N, N] of the diagonal and the pairs within K - 1 hops in some graph. No path mixes graphs."""
    return torch.stack([polynomial_pattern(W, K) for W in graphs]).amax(dim=0)


def graph_per_step(graph, steps):
    return [graph] * steps if isinstance(graph, torch.Tensor) else list(graph)


def block(x, graph, params, stride=1, normalization=None):
    """x [B, N, C, T] -> [B, N, Ct, T / stride]. One attention, on the union of the supports, serves all steps.

    params: `theta` [K, C, Cg]; `b_theta` [Cg], None or absent, added before the ReLU; time convolution
    `phi` [Ct, Cg, 3], `b` [Ct]; residual `Wr` [Ct, C], `br` [Ct]; LayerNorm `norm_gain` [Ct], `norm_bias` [Ct].
    For ASTGCN also (both None or absent for MSTGCN):

    - `temporal`: `U1` [N], `U2` [C, N], `U3` [C], `be` [T, T], `Ve` [T, T], as in `astgcn.temporal_attention`,
      whose factor min(1, 300 / N) applies;
    - `spatial`: `W1` [T], `W2` [C, T], `W3` [C], `v` [N], `U` [N, r], `W` [N, r]. There is no bias per pair.
    """
    batch, nodes, _, steps = x.shape
    if steps % stride:
        raise ValueError(f"stride {stride} does not divide {steps} steps")
    graphs = graph_per_step(graph, steps)
    K = len(params["theta"])
    if params.get("spatial") is None:
        attention = x.new_ones(batch, nodes, nodes)
    else:
        x_hat = torch.einsum("bnct,btu->bncu", x, temporal_attention(x, params["temporal"]))
        attention = spatial_attention(x_hat, {**params["spatial"], "bs": 0}, union_support(graphs, K))

    convolved = [
        graph_conv(x_t, chebyshev_polynomials(W, K, normalization), attention, params["theta"])
        for x_t, W in zip(x.split(1, dim=-1), graphs, strict=True)
    ]
    H = torch.cat(convolved, dim=-1)
    if params.get("b_theta") is not None:
        H = H + params["b_theta"][:, None]

    windows = torch.nn.functional.pad(torch.relu(H), (1, 1)).unfold(-1, 3, stride)
    Y = torch.einsum("ocd,bnctd->bnto", params["phi"], windows) + params["b"]
    R = torch.einsum("oc,bnct->bnto", params["Wr"], x[..., ::stride]) + params["br"]
    out = torch.nn.functional.layer_norm(torch.relu(Y + R), Y.shape[-1:], params["norm_gain"], params["norm_bias"])
    return out.transpose(-1, -2)


def stacked_blocks(x, graph, params, stride, normalization):
    graphs = graph_per_step(graph, x.shape[-1])
    first, *rest = params["blocks"]
    x = block(x, graphs, first, stride, normalization)
    for block_params in rest:
        x = block(x, graphs[::stride], block_params, 1, normalization)
    return torch.einsum("htc,bnct->bnh", params["Wo"], x) + params["bo"]


def astgcn(x, graph, params, stride=1, normalization=None):
    """x [B, N, F, T] -> [B, N, horizon]. The first block is strided, and the others read `graph[::stride]` of a list.

    params: `blocks`, a list of `block` parameters with both attentions; `Wo` [horizon, T / stride, Ct]; `bo` [horizon].
    """
    if any(block_params.get("spatial") is None for block_params in params["blocks"]):
        raise ValueError("every block of ASTGCN needs attention parameters")
    return stacked_blocks(x, graph, params, stride, normalization)


def mstgcn(x, graph, params, stride=1, normalization=None):
    """As `astgcn`, but the blocks have no `temporal` and `spatial`."""
    if any(block_params.get("spatial") is not None for block_params in params["blocks"]):
        raise ValueError("MSTGCN has no attention parameters")
    return stacked_blocks(x, graph, params, stride, normalization)
