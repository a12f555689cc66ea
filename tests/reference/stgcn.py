"""STGCN: Yu et al., "Spatio-Temporal Graph Convolutional Networks", IJCAI 2018, in the form of the authors' code.

`W[s, t]` is the weight of the edge s -> t. Features are [B, T, N, C]. There is no dropout.
"""

import torch

from .chebyshev import cheb_conv
from .recurrent import steps_from_columns


def temporal_conv(x, params, gated):
    """[B, T, N, C_i] -> [B, T - K_t + 1, N, C_o]: the GLU layer if `gated`, otherwise the ReLU layer.

    params: `Gamma` [K_t, C_i, C_o] and `b` [C_o], with 2 C_o columns if gated, those for P first;
    the residual map `R` [C_i, C_o], only if C_i > C_o.
    """
    kernel = len(params["Gamma"])
    steps = x.shape[1] - kernel + 1
    if steps < 1:
        raise ValueError(f"a kernel of {kernel} does not fit {x.shape[1]} steps")
    conv = sum(x[:, j : j + steps] @ params["Gamma"][j] for j in range(kernel)) + params["b"]

    c_in, c_out = x.shape[-1], conv.shape[-1] // (2 if gated else 1)
    R = params["R"] if c_in > c_out else torch.eye(c_in, c_out, dtype=x.dtype, device=x.device)
    residual = x[:, kernel - 1 :] @ R
    if not gated:
        return torch.relu(conv + residual)
    P, Q = conv.chunk(2, dim=-1)
    return (P + residual) * torch.sigmoid(Q)


def layer_norm(x, params, over_nodes=True):
    """params: `gamma` and `beta`, [N, C] if `over_nodes`, otherwise [C]."""
    axes = (-2, -1) if over_nodes else (-1,)
    centred = x - x.mean(dim=axes, keepdim=True)
    variance = centred.square().mean(dim=axes, keepdim=True)
    return centred / torch.sqrt(variance + 1e-6) * params["gamma"] + params["beta"]


def block(x, W, params, lambda_max, second_gate=False, over_nodes=True):
    """[B, T, N, C_i] -> [B, T - 2 (K_t - 1), N, C_o].

    params: `temporal_1` and `temporal_2`, `temporal_conv` parameters; the graph convolution's
    `theta` [K, C_h, C_h] and `b` [C_h]; `norm`, `layer_norm` parameters.
    """
    x = temporal_conv(x, params["temporal_1"], gated=True)
    x = torch.relu(cheb_conv(x, W, params["theta"], params["b"], "sym", lambda_max) + x)
    x = temporal_conv(x, params["temporal_2"], gated=second_gate)
    return layer_norm(x, params["norm"], over_nodes)


def head(x, params, over_nodes=True):
    """[B, T_o, N, C] -> [B, N, columns].

    params: `temporal`, a gated `temporal_conv` with K_t = T_o; `norm`; `W_1` [C, C]; `b_1` [C];
    `w_2` [C, columns]; `b_2` [N, columns] if `over_nodes`, otherwise [columns].
    """
    (z,) = layer_norm(temporal_conv(x, params["temporal"], gated=True), params["norm"], over_nodes).unbind(1)
    return torch.sigmoid(z @ params["W_1"] + params["b_1"]) @ params["w_2"] + params["b_2"]


def stgcn(x, W, params, horizon, lambda_max, second_gate=False, rollout=False, over_nodes=True):
    """x [B, T, N, F] -> [B, horizon, N, F_out].

    params: `blocks`, a list of `block` parameters; `head`, with horizon * F_out columns, or F_out if `rollout`.
    A rollout appends each prediction to the window; the channels after the first F_out repeat their last value.
    """

    def predict(window):
        for block_params in params["blocks"]:
            window = block(window, W, block_params, lambda_max, second_gate, over_nodes)
        return head(window, params["head"], over_nodes)

    if not rollout:
        return steps_from_columns(predict(x), horizon)
    predictions = []
    for _ in range(horizon):
        y = predict(x)
        predictions.append(y)
        newest = torch.cat([y, x[:, -1, :, y.shape[-1] :]], dim=-1)
        x = torch.cat([x[:, 1:], newest[:, None]], dim=1)
    return torch.stack(predictions, dim=1)
