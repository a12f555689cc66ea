"""T-GCN (Zhao et al., IEEE T-ITS 2019), A3T-GCN (Bai et al., ISPRS IJGI 2021) and GCRN (Seo et al., ICONIP 2018).

`W[s, t]` is the weight of the edge s -> t. Cells take x [..., N, F] and states [..., N, C], None for zeros.
Models map [B, T, N, F] to [B, horizon, N, F_out]. Their params are `cell`, the parameters of the cell,
and the head's `W_o` [C, horizon * F_out] and `b_o` [horizon * F_out].
"""

import torch

from .chebyshev import cheb_conv, power_or_zero


def steps_from_columns(y, horizon):
    """[B, N, horizon * F_out] -> [B, horizon, N, F_out]. The column is step * F_out + channel."""
    return y.unflatten(-1, (horizon, -1)).transpose(1, 2)


def linear_head(h, params, horizon):
    return steps_from_columns(h @ params["W_o"] + params["b_o"], horizon)


def zero_state(x, channels):
    return x.new_zeros(*x.shape[:-1], channels)


def unroll(step, x):
    """The state after each step of x [B, T, N, F], for `step(x_t, state)`."""
    states, state = [], None
    for x_t in x.unbind(1):
        state = step(x_t, state)
        states.append(state)
    return states


def gcn_operator(W, improved=False, add_self_loops=True):
    """PyG's GCN operator [N, N], whose row is the target. An existing loop keeps its weight."""
    if add_self_loops:
        W = W + (2 if improved else 1) * torch.diag(W.diagonal() == 0).to(W.dtype)
    scale = torch.diag(power_or_zero(W.sum(dim=0), -0.5))
    return scale @ W.T @ scale


def gru(a, h, gates):
    """One step, given the pre-activation `a(gate, state)` and the names of the reset, update and candidate gates."""
    reset, update, candidate = gates
    r = torch.sigmoid(a(reset, h))
    u = torch.sigmoid(a(update, h))
    return u * h + (1 - u) * torch.tanh(a(candidate, r * h))


def lstm(a, h, s, params):
    """One step, given the pre-activation `a(gate, state)`. params: the peepholes `w_i`, `w_f`, `w_o` [1, C]."""
    i = torch.sigmoid(a("i", h) + params["w_i"] * s)
    f = torch.sigmoid(a("f", h) + params["w_f"] * s)
    s = f * s + i * torch.tanh(a("c", h))
    o = torch.sigmoid(a("o", h) + params["w_o"] * s)
    return o * torch.tanh(s), s


def tgcn_cell(x, h, W, params, cell="factorised", improved=False, add_self_loops=True):
    """The new state. For each gate g of r, u, c, params holds `b_g` [C] and

    - "factorised", PyG-T's cell: the convolution's `W_g` [F, C] and `b_conv_g` [C]; `theta_g` [2C, C];
    - "coupled", the authors' cell: `theta_g` [F + C, C].

    The rows of `theta_g` for the state come last.
    """
    A = gcn_operator(W, improved, add_self_loops)

    def factorised(g, state):
        convolved = A @ x @ params[f"W_{g}"] + params[f"b_conv_{g}"]
        return torch.cat([convolved, state], dim=-1) @ params[f"theta_{g}"] + params[f"b_{g}"]

    def coupled(g, state):
        return A @ torch.cat([x, state], dim=-1) @ params[f"theta_{g}"] + params[f"b_{g}"]

    if h is None:
        h = zero_state(x, params["theta_c"].shape[-1])
    return gru({"factorised": factorised, "coupled": coupled}[cell], h, "ruc")


def tgcn(x, W, params, horizon, cell="factorised", improved=False, add_self_loops=True):
    states = unroll(lambda x_t, h: tgcn_cell(x_t, h, W, params["cell"], cell, improved, add_self_loops), x)
    return linear_head(states[-1], params, horizon)


def a3tgcn(x, W, params, horizon, cell="factorised", improved=False, add_self_loops=True):
    """The paper's form: the state is carried forward, and each node scores its own steps.

    Further params: `W_1` [C, C], `b_1` [C], `w_2` [C, 1], and `b_2` [1], which cancels and may be absent.
    """
    states = unroll(lambda x_t, h: tgcn_cell(x_t, h, W, params["cell"], cell, improved, add_self_loops), x)
    H = torch.stack(states)
    e = (H @ params["W_1"] + params["b_1"]) @ params["w_2"] + params.get("b_2", 0)
    return linear_head((torch.softmax(e, dim=0) * H).sum(dim=0), params, horizon)


def coupled_gates(x, W, params, normalization, lambda_max):
    def a(g, state):
        from_input = cheb_conv(x, W, params[f"theta_x_{g}"], params.get(f"b_{g}"), normalization, lambda_max)
        return from_input + cheb_conv(state, W, params[f"theta_h_{g}"], None, normalization, lambda_max)

    return a


def gconv_gru_cell(x, h, W, params, normalization="sym", lambda_max=None):
    """The new state.

    params, for each gate g of z, r, h: `theta_x_g` [K, F, C]; `theta_h_g` [K, C, C]; `b_g` [C], None or absent.
    """
    if h is None:
        h = zero_state(x, params["theta_h_h"].shape[-1])
    return gru(coupled_gates(x, W, params, normalization, lambda_max), h, "rzh")


def gconv_lstm_cell(x, state, W, params, normalization="sym", lambda_max=None):
    """The pair (H, S), or None -> the new pair.

    params: those of `gconv_gru_cell` for the gates i, f, c, o; the peepholes `w_i`, `w_f`, `w_o` [1, C].
    """
    if state is None:
        state = (zero_state(x, params["theta_h_c"].shape[-1]),) * 2
    return lstm(coupled_gates(x, W, params, normalization, lambda_max), *state, params)


def gcrn_cell(x, state, W, params, normalization="sym", lambda_max=None):
    """The stacked model, in which states never cross edges: the pair (H, S), or None -> the new pair.

    params: the convolution's `theta` [K, F, D] and `b` [D], None or absent; for each gate g of i, f, c, o,
    `W_g` [D, C], `U_g` [C, C] and `b_g` [C]; the peepholes `w_i`, `w_f`, `w_o` [1, C].
    """
    convolved = cheb_conv(x, W, params["theta"], params.get("b"), normalization, lambda_max)

    def a(g, h):
        return convolved @ params[f"W_{g}"] + h @ params[f"U_{g}"] + params[f"b_{g}"]

    if state is None:
        state = (zero_state(x, len(params["U_c"])),) * 2
    return lstm(a, *state, params)


def gconv_gru(x, W, params, horizon, normalization="sym", lambda_max=None):
    states = unroll(lambda x_t, h: gconv_gru_cell(x_t, h, W, params["cell"], normalization, lambda_max), x)
    return linear_head(states[-1], params, horizon)


def gconv_lstm(x, W, params, horizon, normalization="sym", lambda_max=None):
    h, _ = unroll(lambda x_t, state: gconv_lstm_cell(x_t, state, W, params["cell"], normalization, lambda_max), x)[-1]
    return linear_head(h, params, horizon)


def gcrn(x, W, params, horizon, normalization="sym", lambda_max=None):
    h, _ = unroll(lambda x_t, state: gcrn_cell(x_t, state, W, params["cell"], normalization, lambda_max), x)[-1]
    return linear_head(h, params, horizon)
