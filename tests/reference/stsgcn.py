"""STSGCN: Song et al., "Spatial-Temporal Synchronous Graph Convolutional Networks", AAAI 2020.

`W[s, t]` is the weight of the edge s -> t. The localized matrix and its mask are the other way round:
the row is the target and the column the source, node i of slice s having the index s * N + i.
"""

import torch


def localized_adjacency(W, weighted=False):
    """A' [3N, 3N], with self-loops of weight exactly 1. Only the weighted form has a gradient in W."""
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    zero = torch.zeros_like(identity)
    A = W.T if weighted else (W.T != 0).to(W.dtype)
    A_hat = A * (1 - identity) + identity
    return torch.cat(
        [
            torch.cat([A_hat, identity, zero], dim=1),
            torch.cat([identity, A_hat, identity], dim=1),
            torch.cat([zero, identity, A_hat], dim=1),
        ]
    )


def module(h, W, convolutions, mask=None, activation="glu", weighted=False):
    """h [B, 3N, C] -> [B, N, C'], with `mask` [3N, 3N] or None.

    convolutions: a list of dicts with `W` [C_in, 2C'] and `b` [2C'] for "glu" (the gate is the second
    half), or `W` [C_in, C'] and `b` [C'] for "relu".
    """
    A = localized_adjacency(W, weighted)
    if mask is not None:
        A = mask * A
    outputs = []
    for convolution in convolutions:
        h = A @ h @ convolution["W"] + convolution["b"]
        if activation == "glu":
            P, Q = h.chunk(2, dim=-1)
            h = P * torch.sigmoid(Q)
        elif activation == "relu":
            h = torch.relu(h)
        else:
            raise ValueError(f"activation must be 'glu' or 'relu', got {activation!r}")
        outputs.append(h)
    nodes = len(W)
    return torch.stack(outputs).amax(dim=0)[..., nodes : 2 * nodes, :]


def layer(x, W, params, mask=None, activation="glu", weighted=False):
    """x [B, T, N, C] -> [B, T - 2, N, C'].

    params: `modules`, a list of T - 2 lists of `module` convolutions, or of one that all windows share;
    `T_emb` [T, C] and `S_emb` [N, C], each of which may be None or absent.
    """
    if params.get("T_emb") is not None:
        x = x + params["T_emb"][:, None, :]
    if params.get("S_emb") is not None:
        x = x + params["S_emb"]
    windows = x.shape[1] - 2
    modules = params["modules"] * windows if len(params["modules"]) == 1 else params["modules"]
    outputs = []
    for w, convolutions in zip(range(windows), modules, strict=True):
        h = torch.cat([x[:, w], x[:, w + 1], x[:, w + 2]], dim=1)
        outputs.append(module(h, W, convolutions, mask, activation, weighted))
    return torch.stack(outputs, dim=1)


def stsgcn(x, W, params, activation="glu", weighted=False):
    """x [B, T, N, F] -> [B, horizon, N, F_out].

    params: `W_in` [F, C]; `b_in` [C]; `mask` [3N, 3N], None or absent; `layers`, a list of `layer`
    parameters; `heads`, one dict per horizon step with `W1` [T' * C', H] (row t * C' + c), `b1` [H],
    `w2` [H, F_out] and `b2` [F_out]. The paper has H = 128.
    """
    x = torch.relu(x @ params["W_in"] + params["b_in"])
    for layer_params in params["layers"]:
        x = layer(x, W, layer_params, params.get("mask"), activation, weighted)
    z = torch.cat(x.unbind(dim=1), dim=-1)
    predictions = [torch.relu(z @ head["W1"] + head["b1"]) @ head["w2"] + head["b2"] for head in params["heads"]]
    return torch.stack(predictions, dim=1)
