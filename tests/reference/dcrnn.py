"""DCRNN: Li et al., "Diffusion Convolutional Recurrent Neural Network", ICLR 2018.

`W[s, t]` is the weight of the edge s -> t.
"""

import torch


def reciprocal_or_zero(value):
    # The inner `where` keeps the gradient finite at 0.
    is_zero = value == 0
    return torch.where(is_zero, 0, 1 / torch.where(is_zero, 1, value))


def transition_matrices(W):
    """P_0 = D_out^-1 W (against the edges) and P_1 = D_in^-1 W^T (along them)."""
    return (
        torch.diag(reciprocal_or_zero(W.sum(dim=1))) @ W,
        torch.diag(reciprocal_or_zero(W.sum(dim=0))) @ W.T,
    )


def diffusion_conv(x, W, theta, bias=None):
    """x [..., N, F_in], theta [2, K, F_in, F_out], bias [F_out] or None -> [..., N, F_out]."""
    out = sum(
        torch.linalg.matrix_power(P, k) @ x @ theta[direction, k]
        for direction, P in enumerate(transition_matrices(W))
        for k in range(theta.shape[1])
    )
    return out if bias is None else out + bias


def dcgru_cell(x, h, W, params):
    """x [..., N, F], h [..., N, C] or None for zeros -> the new state [..., N, C].

    params: `theta_r`, `theta_u`, `theta_c` [2, K, F + C, C], the rows for x first;
    `b_r`, `b_u`, `b_c` [C], None or absent.
    """

    def convolve(gate, state):
        joined = torch.cat([x, state], dim=-1)
        return diffusion_conv(joined, W, params[f"theta_{gate}"], params.get(f"b_{gate}"))

    if h is None:
        h = x.new_zeros(*x.shape[:-1], params["theta_c"].shape[-1])
    r = torch.sigmoid(convolve("r", h))
    u = torch.sigmoid(convolve("u", h))
    c = torch.tanh(convolve("c", r * h))
    return u * h + (1 - u) * c


def step_stacked_cells(x, states, W, cells):
    new_states = []
    for h, cell in zip(states, cells, strict=True):
        x = dcgru_cell(x, h, W, cell)
        new_states.append(x)
    return new_states


def dcrnn(x, W, params, horizon, y=None, use_truth=None):
    """The encoder-decoder, x [B, T, N, F] -> [B, horizon, N, F_out].

    params: `encoder` and `decoder`, equally long lists of `dcgru_cell` parameters; `W_p` [C, F_out].
    If `use_truth[j]`, step j + 1 reads `y[:, j]` (y is [B, horizon, N, F_out]) and not prediction j.
    The entry for the last step has no effect and may be left out.
    """
    batch, steps, nodes, _ = x.shape
    states = [None] * len(params["encoder"])
    for t in range(steps):
        states = step_stacked_cells(x[:, t], states, W, params["encoder"])

    predictions = []
    for j in range(horizon):
        if j == 0:
            decoder_input = x.new_zeros(batch, nodes, params["W_p"].shape[1])
        elif use_truth is not None and use_truth[j - 1]:
            decoder_input = y[:, j - 1]
        else:
            decoder_input = predictions[j - 1]
        states = step_stacked_cells(decoder_input, states, W, params["decoder"])
        predictions.append(states[-1] @ params["W_p"])
    return torch.stack(predictions, dim=1)
