"""DGCN: Guo et al., "Dynamic Graph Convolution Network for Traffic Forecasting Based on Latent Network of
Laplace Matrix Estimation", IEEE T-ITS 2022. It follows the authors' code, with dropout off.

In every N x N matrix except W, the row is the target and the column the source.
Inside the model, features are [B, C, N, T].
"""

import torch
from torch.nn.functional import leaky_relu, pad

from . import astgcn


def scaled_laplacian(W, along_edges=True, lambda_max=None):
    """2 (D - A) / lambda - I, whose rows sum to -1.

    A is W^T, so that t receives from s along an edge s -> t. Without `along_edges` it is W, as in the
    authors' code.
    """
    return astgcn.scaled_laplacian(W.T if along_edges else W, lambda_max)


def residual_laplacian(laplacian, L_par, support=None):
    """L_res [N, N]. A boolean `support` confines L_par and keeps the row sums 1e-3 away from zero."""
    M = laplacian + (L_par if support is None else L_par * support)
    d = M.sum(dim=1, keepdim=True) + 1e-4
    if support is not None:
        d = torch.where(d < 0, d.clamp(max=-1e-3), d.clamp(min=1e-3))
    return M / d


def standardize(x, dims):
    centred = x - x.mean(dim=dims, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(dim=dims, keepdim=True) + 1e-5)


def batch_norm(x, params, training):
    """Standardise each channel of the last axis, without gain or bias.

    params: the running `mean` and `var` [channels], read only in evaluation and never updated.
    """
    if training:
        return standardize(x, tuple(range(x.dim() - 1)))
    return (x - params["mean"]) / torch.sqrt(params["var"] + 1e-5)


def conv3(x, params):
    """x [B, C, N, T] -> [B, O, N, T]. params: `W` [O, C, 3], `b` [O]."""
    windows = pad(x, (1, 1)).unfold(-1, 3, 1)
    return torch.einsum("ocd,bcntd->bont", params["W"], windows) + params["b"][:, None, None]


def frame_attention(frame, params, heads=4):
    """frame [B, width, N] -> a_s [B, N, N]. params: `Wq`, `Wk` [C, width]."""
    Q, K = params["Wq"] @ frame, params["Wk"] @ frame
    return sum(torch.sigmoid(Q[:, h::heads].mT @ K[:, h::heads]) for h in range(heads)) / heads


def spatial_attention(Z, params, horizon, heads=4):
    """Z [B, C, N, T] -> the list of a_s [B, N, N]: T / Tp - 1 old frames, then Tp new ones.

    params: `old` (width Tp C, column Tp c + u; not read if T = Tp) and `new` (width C), for `frame_attention`.
    """
    steps = Z.shape[-1]
    S = steps // horizon - 1
    attention = []
    for s in range(S):
        frame = torch.stack([Z[..., S * u + s] for u in range(horizon)], dim=2).flatten(1, 2)
        attention.append(frame_attention(frame, params["old"], heads))
    for t in range(steps - horizon, steps):
        attention.append(frame_attention(Z[..., t], params["new"], heads))
    return attention


def compose_lstm(params):
    """The `laplacian_lstm` parameters W = diag(w) + P Gamma^T, U = diag(u) + R Lambda^T and b.

    params: `w`, `u`, `b` [4, N]; `P`, `R` [4, N, r]; `Gamma`, `Lambda` [N, r].
    """
    return {
        "W": torch.diag_embed(params["w"]) + params["P"] @ params["Gamma"].T,
        "U": torch.diag_embed(params["u"]) + params["R"] @ params["Lambda"].T,
        "b": params["b"],
    }


def laplacian_lstm(attention, params, support=None):
    """A sequence of a_s [B, N, N] -> L_d [B, N, N]. Inputs and states are zero outside a boolean `support`.

    params: `W`, `U` [4, N, N] (gate, out, in) and `b` [4, N], for the gates in, forget, cell, out.
    """
    keep = 1 if support is None else support
    h = c = torch.zeros_like(attention[0])
    for a in attention:
        z_in, z_forget, z_cell, z_out = (
            (a * keep) @ W.T + h @ U.T + b for W, U, b in zip(params["W"], params["U"], params["b"], strict=True)
        )
        c = (torch.sigmoid(z_forget) * c + torch.sigmoid(z_in) * torch.tanh(z_cell)) * keep
        h = torch.sigmoid(z_out) * torch.tanh(c) * keep
    return h


def graph_temporal_conv(Z, L_p, params):
    """Z [B, C, N, T], L_p [B, N, N] -> Y [B, 2 C, N, T]. params: `W` [2 C, C K, 3] (input c K + k), `b` [2 C]."""
    K = params["W"].shape[1] // Z.shape[1]
    T = [torch.eye(Z.shape[2], dtype=Z.dtype, device=Z.device).expand_as(L_p), L_p]
    for k in range(2, K):
        T.append(2 * L_p @ T[k - 1] - T[k - 2])
    V = torch.einsum("kbij,bcjt->bckit", torch.stack(T[:K]), Z).flatten(1, 2)
    return conv3(V, params)


def temporal_attention(G, params, groups, training=False):
    """G [B, C, N, T] -> E [B, T, T], whose rows sum to 1 inside each of the `groups` (a list of lengths).

    params: `u1` [C], `u2` [N], `W` [N, C], `be` [T, T], `Ve` [T, T]; batch norm `gain`, `bias`, `mean`, `var` [T].
    """
    f1 = torch.einsum("c,bcnt->btn", params["u1"], G)
    f2 = torch.einsum("n,bcnt->bct", params["u2"], G)
    J = params["Ve"] @ torch.sigmoid(f1 @ params["W"] @ f2 + params["be"])
    J = batch_norm(J, params, training) * params["gain"] + params["bias"]
    same_group = torch.block_diag(*(J.new_ones(length, length) for length in groups))
    return torch.softmax(J.masked_fill(same_group == 0, -torch.inf), dim=2)


def block(x, L_res, params, horizon, groups, support=None, training=False, heads=4):
    """x [B, Cin, N, T] -> [B, C, N, T].

    params: residual `Wr` [C, Cin], `br` [C]; `conv` for `conv3`; `spatial` for `spatial_attention`; `lstm` for
    `laplacian_lstm`; `gtcl` for `graph_temporal_conv`; `temporal` for `temporal_attention`; LayerNorm `norm_gain`
    and `norm_bias`, [C, N, T] or [C].
    """
    R = torch.einsum("oc,bcnt->bont", params["Wr"], x) + params["br"][:, None, None]
    Z = leaky_relu(conv3(x, params["conv"]))
    L_d = laplacian_lstm(spatial_attention(Z, params["spatial"], horizon, heads), params["lstm"], support)
    value, gate = graph_temporal_conv(Z, L_d * L_res, params["gtcl"]).chunk(2, dim=1)
    G = leaky_relu(value) * torch.sigmoid(gate)
    G = torch.einsum("btu,bcnu->bcnt", temporal_attention(G, params["temporal"], groups, training), G)
    gain, bias = (p[:, None, None] if p.dim() == 1 else p for p in (params["norm_gain"], params["norm_bias"]))
    return standardize(leaky_relu(G) + R, (1, 2, 3)) * gain + bias


def dgcn(x, laplacian, params, horizon, periodic=(), support=None, training=False, heads=4):
    """x [B, T, N, F] and a scaled Laplacian [N, N] -> [B, Tp, N, F_out], with Tp = `horizon`.

    `periodic` holds the lengths of the segments before the recent one, (24, 12) in the paper. The input norm
    treats each segment apart; attention groups and heads go by chunks of Tp steps. `support` [N, N] is boolean
    and covers the Laplacian's pattern. `training` only switches the batch norms.

    params: `input_norm` for `batch_norm`; `L_par` [N, N]; `blocks`, a list of `block` parameters; `heads`, one dict
    per periodic chunk and a last one for the Th recent steps, with `w` [F_out, C, 1 or Th / Tp] and `b` [F_out].
    """
    recent = x.shape[1] - sum(periodic)
    segments = [*periodic, recent]
    if any(length <= 0 or length % horizon for length in segments):
        raise ValueError(f"segment lengths {segments} are not positive multiples of the horizon {horizon}")
    groups = [horizon] * (sum(periodic) // horizon) + [recent]

    x = torch.cat([batch_norm(part, params.get("input_norm"), training) for part in x.split(segments, dim=1)], dim=1)
    x = torch.einsum("btnc->bcnt", x)
    L_res = residual_laplacian(laplacian, params["L_par"], support)
    for block_params in params["blocks"]:
        x = block(x, L_res, block_params, horizon, groups, support, training, heads)
    return sum(
        torch.einsum("fce,bcnhe->bhnf", head["w"], part.unflatten(-1, (horizon, -1))) + head["b"]
        for head, part in zip(params["heads"], x.split(groups, dim=-1), strict=True)
    )
