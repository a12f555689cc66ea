"""AGCRN: Bai et al., "Adaptive Graph Convolutional Recurrent Network for Traffic Forecasting", NeurIPS 2020.

The model takes no graph. In every N x N matrix, `candidates` included, the row is the target.
"""

import torch

from .recurrent import linear_head, zero_state


def adaptive_adjacency(E, candidates=None):
    """E [N, d] -> A [N, N], whose rows sum to 1.

    Boolean `candidates` [N, N] give the sparse mode, in which all other pairs keep only the floor e^0.
    """
    scores = torch.relu(E @ E.T)
    if candidates is not None:
        scores = torch.where(candidates, scores, 0)
    return torch.softmax(scores, dim=1)


def chebyshev_terms(A, K):
    """T_0 .. T_{K-1} of A, [K, N, N]."""
    identity = torch.eye(len(A), dtype=A.dtype, device=A.device)
    T = [identity, A]
    for k in range(2, K):
        T.append(2 * A @ T[k - 1] - T[k - 2])
    return torch.stack(T[:K])


def adaptive_conv(x, E, params, candidates=None):
    """x [..., N, F_in] -> [..., N, F_out]. params: the pools `theta` [d, K, F_in, F_out] and `beta` [d, F_out]."""
    A = adaptive_adjacency(E, candidates)
    K = params["theta"].shape[1]
    # As in the authors' code, a single term is I + A and not I.
    T = chebyshev_terms(A, 2).sum(dim=0, keepdim=True) if K == 1 else chebyshev_terms(A, K)
    node_weights = torch.einsum("ne,ekio->nkio", E, params["theta"])
    return torch.einsum("knm,...mi,nkio->...no", T, x, node_weights) + E @ params["beta"]


def agcrn_cell(x, h, E, params, candidates=None):
    """x [..., N, F], h [..., N, C] or None for zeros -> the new state.

    params: `gate` (F + C -> 2C, the columns for r first) and `update` (F + C -> C), both `adaptive_conv`
    parameters with the rows for x first.
    """
    if h is None:
        h = zero_state(x, params["update"]["beta"].shape[-1])
    gates = adaptive_conv(torch.cat([x, h], dim=-1), E, params["gate"], candidates)
    r, u = torch.sigmoid(gates).chunk(2, dim=-1)
    c = torch.tanh(adaptive_conv(torch.cat([x, r * h], dim=-1), E, params["update"], candidates))
    return u * h + (1 - u) * c


def agcrn(x, params, horizon, candidates=None):
    """x [B, T, N, F] -> [B, horizon, N, F_out].

    params: `E` [N, d]; `cells`, a list of `agcrn_cell` parameters; `W_o` [C, horizon * F_out]; `b_o` [horizon * F_out].
    """
    states = [None] * len(params["cells"])
    for below in x.unbind(1):
        for layer, cell in enumerate(params["cells"]):
            below = states[layer] = agcrn_cell(below, states[layer], params["E"], cell, candidates)
    return linear_head(states[-1], params, horizon)
