"""STAEformer: Liu et al., "Spatio-Temporal Adaptive Embedding Makes Vanilla Transformer SOTA for Traffic
Forecasting", CIKM 2023. It follows the authors' code, with dropout off.

Features are [B, T, N, D]. A linear map is a dict of `W` [in, out] and `b` [out], a LayerNorm one of `gain` and
`bias` [D]. Boolean N x N matrices are oriented like an adjacency matrix: [s, t] lets t attend to s.
"""

import math

import torch


def linear(x, params):
    return x @ params["W"] + params["b"]


def layer_norm(x, params, eps=1e-5):
    centred = x - x.mean(dim=-1, keepdim=True)
    return centred / torch.sqrt(centred.square().mean(dim=-1, keepdim=True) + eps) * params["gain"] + params["bias"]


def attention(q, k, v, heads, allowed=None, groups=None):
    """Attention along the second last axis of q, k, v [..., N, D], each head on a contiguous slice of D.

    A boolean `allowed` [N, N] confines it. `groups` [N] (integer labels) then adds one entry per group: the mean key
    and value of all its members, counted once for each member that the target may not attend to.
    """
    nodes = q.shape[-2]
    counts = q.new_ones(nodes, nodes) if allowed is None else allowed.T.to(q.dtype)
    if groups is not None:
        members = (groups.unique()[:, None] == groups).to(q.dtype)
        mean = members / members.sum(dim=1, keepdim=True)
        k, v = torch.cat([k, mean @ k], dim=-2), torch.cat([v, mean @ v], dim=-2)
        counts = torch.cat([counts, (1 - counts) @ members.T], dim=1)
    outputs = []
    for q_h, k_h, v_h in zip(*(z.unflatten(-1, (heads, -1)).unbind(-2) for z in (q, k, v)), strict=True):
        # ln 0 = -inf drops an entry.
        logits = q_h @ k_h.mT / math.sqrt(q_h.shape[-1]) + counts.log()
        outputs.append(torch.softmax(logits, dim=-1) @ v_h)
    return torch.cat(outputs, dim=-1)


def layer(Z, params, heads, allowed=None, groups=None):
    """A post-norm layer that attends along the second last axis of Z.

    params: linear `q`, `k`, `v`, `o` (D -> D), `ff1` (D -> hidden), `ff2` (hidden -> D); LayerNorms `norm1`, `norm2`.
    """
    attended = attention(*(linear(Z, params[name]) for name in "qkv"), heads, allowed, groups)
    U = layer_norm(Z + linear(attended, params["o"]), params["norm1"])
    return layer_norm(U + linear(torch.relu(linear(U, params["ff1"])), params["ff2"]), params["norm2"])


def embed(x, params, calendar=None, steps_per_day=288):
    """x [B, T, N, F], calendar [B, T, 2] (fraction of the day, weekday) -> [B, T, N, D].

    params: linear `in` (from F + 2 channels, or F without a calendar); `E_a` [T, N, d_a]; with a calendar, `E_tod`
    [steps_per_day, d_tod] and `E_dow` [7, d_dow].
    """
    adaptive = params["E_a"].expand(len(x), -1, -1, -1)
    if calendar is None:
        return torch.cat([linear(x, params["in"]), adaptive], dim=-1)
    calendar = calendar[:, :, None].expand(-1, -1, x.shape[2], -1)
    # The offset keeps a fraction that was rounded down in its own slot.
    slot = torch.floor(steps_per_day * calendar[..., 0] + 1e-3).long() % steps_per_day
    values = linear(torch.cat([x, calendar], dim=-1), params["in"])
    return torch.cat([values, params["E_tod"][slot], params["E_dow"][calendar[..., 1].long()], adaptive], dim=-1)


def staeformer(x, params, horizon, calendar=None, steps_per_day=288, heads=4, neighbours=None, groups=None):
    """x [B, T, N, F] -> [B, horizon, N, F_y].

    Spatial attention is exact by default. With a boolean `neighbours` [N, N], a node attends to its in-neighbours
    and itself; `groups` [N] adds the summaries of `attention`.

    params: those of `embed`; `temporal` and `spatial`, lists of `layer` parameters; linear `out`, from row t D + c
    to column h F_y + f.
    """
    if neighbours is not None:
        neighbours = neighbours | torch.eye(len(neighbours), dtype=torch.bool, device=neighbours.device)
    Z = embed(x, params, calendar, steps_per_day)
    for layer_params in params["temporal"]:
        Z = layer(Z.transpose(1, 2), layer_params, heads).transpose(1, 2)
    for layer_params in params["spatial"]:
        Z = layer(Z, layer_params, heads, neighbours, groups)
    return linear(Z.transpose(1, 2).flatten(2), params["out"]).unflatten(2, (horizon, -1)).transpose(1, 2)
