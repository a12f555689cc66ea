"""CCRNN: Ye et al., "Coupled Layer-wise Graph Convolution for Transportation Demand Prediction", AAAI 2021.

The polynomials and the gates follow the authors' code. The graphs follow the paper, so have no LeakyReLU.
The model takes no graph. In every N x N matrix the row is the target.
"""

import torch

from .agcrn import chebyshev_terms
from .dcrnn import reciprocal_or_zero
from .recurrent import zero_state


def node_features(series, xi):
    """The z-scored series [tau, N, d] -> X^s [N, xi], or fewer columns if the SVD has fewer. Signs are arbitrary."""
    X_a = series.transpose(1, 2).flatten(0, 1)
    _, sigma, V_transposed = torch.linalg.svd(X_a, full_matrices=False)
    return V_transposed[:xi].T * sigma[:xi]


def kernel_matrix(features, kernel="official"):
    """X^s [N, xi] -> kappa [N, N]. "official" does not square the distance; the paper's "gaussian" does."""
    delta = torch.linalg.vector_norm(features[:, None] - features[None], dim=-1)
    epsilon = delta.std(correction=0)
    return torch.exp(-(delta ** {"official": 1, "gaussian": 2}[kernel]) / epsilon**2)


def generated_adjacency(series, xi=20, kernel="official"):
    """The z-scored series [tau, N, d] -> the matrix [N, N] that the initial factors approximate."""
    kappa = kernel_matrix(node_features(series, xi), kernel)
    off_diagonal = kappa - torch.eye(len(kappa), dtype=kappa.dtype, device=kappa.device)
    return reciprocal_or_zero(off_diagonal.sum(dim=1, keepdim=True)) * off_diagonal


def coupled_graphs(params):
    """The M matrices A^m [N, N]. params: `E1`, `E2` [N, r]; `W`, M - 1 matrices [r, r]; `b`, M - 1 vectors [r]."""
    E1, E2 = params["E1"], params["E2"]
    graphs = [E1 @ E2.T]
    for W, b in zip(params["W"], params["b"], strict=True):
        E1, E2 = E1 @ W + b, E2 @ W + b
        graphs.append(E1 @ E2.T)
    return graphs


def cgc(z, graphs, params):
    """z [B, N, C_in] -> [B, N, beta].

    params: `theta`, M tensors, the first [K + 1, C_in, beta] and the others [K + 1, beta, beta];
    `c`, M vectors [beta]; `w_alpha` [N, beta].
    """
    levels = []
    for A, theta, c in zip(graphs, params["theta"], params["c"], strict=True):
        z = sum(P_k @ z @ theta_k for P_k, theta_k in zip(chebyshev_terms(A, len(theta)), theta, strict=True)) + c
        levels.append(z)
    Z = torch.stack(levels)
    alpha = torch.softmax(torch.einsum("mbnc,nc->mb", Z, params["w_alpha"]), dim=0)
    return torch.einsum("mb,mbnc->bnc", alpha, Z)


def ccrnn_cell(x, h, graphs, params):
    """x [B, N, C_x], h [B, N, C] or None for zeros -> the new state.

    params: `gates` (C_x + C -> 2C, the reset gate first) and `candidate` (C_x + C -> C), both `cgc` parameters
    with the rows for x first.
    """
    if h is None:
        h = zero_state(x, params["candidate"]["w_alpha"].shape[-1])
    rho, u = torch.sigmoid(cgc(torch.cat([x, h], dim=-1), graphs, params["gates"])).chunk(2, dim=-1)
    candidate = torch.tanh(cgc(torch.cat([x, rho * h], dim=-1), graphs, params["candidate"]))
    return u * h + (1 - u) * candidate


def step_stacked_cells(x, states, graphs, cells):
    new_states = []
    for h, cell in zip(states, cells, strict=True):
        x = ccrnn_cell(x, h, graphs, cell)
        new_states.append(x)
    return new_states


def ccrnn(x, params, horizon, y=None, use_truth=None):
    """The encoder-decoder, x [B, T, N, F] -> [B, horizon, N, F_out].

    params: `graphs`, the `coupled_graphs` parameters; `encoder` and `decoder`, equally long lists of
    `ccrnn_cell` parameters; `W_o` [C, F_out]; `b_o` [F_out].
    If `use_truth[j]`, step j + 1 reads `y[:, j]` (y is [B, horizon, N, F_out]) and not prediction j.
    The entry for the last step has no effect and may be left out.
    """
    graphs = coupled_graphs(params["graphs"])
    states = [None] * len(params["encoder"])
    for x_t in x.unbind(1):
        states = step_stacked_cells(x_t, states, graphs, params["encoder"])

    predictions = []
    for j in range(horizon):
        if j == 0:
            decoder_input = zero_state(x[:, 0], params["W_o"].shape[1])
        elif use_truth is not None and use_truth[j - 1]:
            decoder_input = y[:, j - 1]
        else:
            decoder_input = predictions[j - 1]
        states = step_stacked_cells(decoder_input, states, graphs, params["decoder"])
        predictions.append(states[-1] @ params["W_o"] + params["b_o"])
    return torch.stack(predictions, dim=1)
