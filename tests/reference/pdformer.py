"""PDFormer: Jiang et al., "PDFormer: Propagation Delay-aware Dynamic Long-range Transformer for Traffic Flow
Prediction", AAAI 2023. It follows the pre-norm form of the authors' code, without DropPath or sign flips.

Features are [B, T, N, D]. A linear map is a dict of `W` [in, out] and `b` [out], a LayerNorm one of `gain` and
`bias` [D]. Boolean N x N matrices are oriented like an adjacency matrix: [s, t] lets t attend to s.
"""

import math

import torch
from torch.nn.functional import gelu, pad

from .staeformer import attention, layer_norm, linear


def positional_encoding(steps, width):
    """PE [T, D] in float64: sines in the even channels, cosines in the odd ones."""
    channel = torch.arange(width, dtype=torch.float64)
    angle = torch.arange(steps)[:, None] / 10000 ** ((channel - channel % 2) / width)
    return torch.where(channel % 2 == 0, angle.sin(), angle.cos())


def embed(x, U, params, calendar=None):
    """x [B, T, N, F], U [N, k], calendar [B, T, 2] (fraction of the day, weekday) -> [B, T, N, D].

    params: linear `in` (F -> D) and `u` (k -> D); with a calendar, `E_min` [1440, D] and `E_dow` [7, D].
    """
    Z = linear(x, params["in"]) + linear(U, params["u"])
    Z = Z + positional_encoding(Z.shape[1], Z.shape[3]).to(Z)[:, None]
    if calendar is None:
        return Z
    minute = torch.round(1440 * calendar[..., 0]).long() % 1440
    return Z + (params["E_min"][minute] + params["E_dow"][calendar[..., 1].long()])[:, :, None]


def delay_term(x, patterns, embeddings, params, head_width):
    """R [B, T, N, geographic heads * d_h], from the first F_y channels of x and `patterns` [P, S, F_y].

    Per channel, `embeddings` lists the linear e_f (S -> D) and `params` a dict of linear `q`, `k`, `v`.
    """
    _, S, channels = patterns.shape
    R = 0
    for f in range(channels):
        recent = pad(x[..., f], (0, 0, S - 1, 0)).unfold(1, S, 1)
        q = linear(linear(recent, embeddings[f]), params[f]["q"])
        k, v = (linear(linear(patterns[..., f], embeddings[f]), params[f][name]) for name in "kv")
        R = R + torch.softmax(q @ k.T / math.sqrt(head_width), dim=-1) @ v
    return R


def layer(Z, R, geographic, semantic, params, heads=(2, 4, 2)):
    """Z [B, T, N, D] -> the same shape. `heads` counts the temporal, geographic and semantic heads.

    params: `time`, `geo` and `sem`, each a dict of linear `q`, `k`, `v` (D -> its heads * d_h); linear `o` (D -> D),
    `ff1` (D -> hidden), `ff2` (hidden -> D); LayerNorms `norm1`, `norm2`.
    """
    normed = layer_norm(Z, params["norm1"], 1e-6)
    q, k, v = (linear(normed, params["time"][name]).transpose(1, 2) for name in "qkv")
    time = attention(q, k, v, heads[0]).transpose(1, 2)
    q, k, v = (linear(normed, params["geo"][name]) for name in "qkv")
    geo = attention(q, k + R, v, heads[1], geographic)
    q, k, v = (linear(normed, params["sem"][name]) for name in "qkv")
    sem = attention(q, k, v, heads[2], semantic)
    Z = Z + linear(torch.cat([time, geo, sem], dim=-1), params["o"])
    return Z + linear(gelu(linear(layer_norm(Z, params["norm2"], 1e-6), params["ff1"])), params["ff2"])


def pdformer(x, geographic, semantic, U, patterns, params, calendar=None, heads=(2, 4, 2)):
    """x [B, T, N, F] -> [B, T', N, F_y], given boolean sets [N, N], features U [N, k] and patterns [P, S, F_y].

    params: those of `embed`; `e`, a list of F_y linear maps (S -> D); `layers`, a list of `layer` parameters, each
    also with `delay` for `delay_term` and a linear `skip` (D -> skip); linear `time` (T -> T') and `out` (skip -> F_y).
    """
    Z = embed(x, U, params, calendar)
    skip = 0
    for layer_params in params["layers"]:
        R = delay_term(x, patterns, params["e"], layer_params["delay"], Z.shape[-1] // sum(heads))
        Z = layer(Z, R, geographic, semantic, layer_params, heads)
        skip = skip + linear(Z, layer_params["skip"])
    V = linear(torch.relu(skip).movedim(1, -1), params["time"]).movedim(-1, 1)
    return linear(torch.relu(V), params["out"])


def hop_distances(W):
    """[s, t] is the least number of positive edges on a path s -> t, inf if there is none (Floyd-Warshall)."""
    hops = torch.where(W > 0, 1.0, torch.inf).fill_diagonal_(0)
    for via in range(len(W)):
        hops = torch.minimum(hops, hops[:, via, None] + hops[via])
    return hops


def hop_sets(W, delta):
    """Boolean [N, N]: s reaches t in fewer than `delta` hops. W is not symmetrised."""
    return hop_distances(W) < delta


def dtw(x, y, band):
    """The DTW distance of x and y, [L] or [L, F], within |a - b| <= `band`; a step costs the L1 distance."""
    cost = (x[:, None] - y).abs().reshape(len(x), len(y), -1).sum(dim=-1).tolist()
    C = {(-1, -1): 0.0}
    for a in range(len(x)):
        for b in range(len(y)):
            if abs(a - b) <= band:
                C[a, b] = cost[a][b] + min(C.get(cell, math.inf) for cell in [(a - 1, b), (a, b - 1), (a - 1, b - 1)])
    return C.get((len(x) - 1, len(y) - 1), math.inf)


def dtw_neighbours(profiles, count, band):
    """profiles [N, L] or [N, L, F] -> [N, min(count, N)]: node i, then the nearest others, ties by index."""
    rows = []
    for i, profile in enumerate(profiles):
        ranked = sorted((j != i, dtw(profile, other, band), j) for j, other in enumerate(profiles))
        rows.append([j for _, _, j in ranked[:count]])
    return torch.tensor(rows)


def semantic_sets(profiles, count, band):
    """Boolean [N, N]: s is among the `dtw_neighbours` of t."""
    nodes = len(profiles)
    return torch.zeros(nodes, nodes, dtype=torch.bool).scatter(0, dtw_neighbours(profiles, count, band).T, True)


def normalized_laplacian(W):
    """I - D^-1/2 W D^-1/2 for a symmetric W, with 1 / 0 = 0."""
    degree = W.sum(dim=1)
    scale = torch.where(degree > 0, degree.rsqrt(), 0)
    return torch.eye(len(W), dtype=W.dtype, device=W.device) - scale[:, None] * W * scale


def laplacian_eigenvectors(W, count):
    """The `count` smallest non-zero eigenvalues of `normalized_laplacian`, and their unit eigenvectors [N, count].

    A small graph gives fewer. Signs, and the basis for a repeated eigenvalue, are arbitrary.
    """
    # One zero per component that has edges; counting them needs no tolerance.
    zeros = len({tuple(reached.tolist()) for reached in hop_distances(W).isfinite()[W.sum(dim=1) > 0]})
    values, vectors = torch.linalg.eigh(normalized_laplacian(W))
    return values[zeros : zeros + count], vectors[:, zeros : zeros + count]


def z_normalize(x):
    """Mean 0 and population deviation 1 along S of [..., S, F]; a constant channel becomes zero."""
    varies = (x != x[..., :1, :]).any(dim=-2, keepdim=True)
    return torch.where(varies, (x - x.mean(dim=-2, keepdim=True)) / x.std(dim=-2, correction=0, keepdim=True), 0)


def align(window, centroid):
    """The zero-padded shift of `window` [S, F] that correlates best with `centroid`; ties go to the smallest shift."""
    S = len(window)
    padded = pad(window, (0, 0, S, S))
    shifted = [padded[S + shift : 2 * S + shift] for shift in sorted(range(1 - S, S), key=abs)]
    return max(shifted, key=lambda candidate: (candidate * centroid).sum())


def shape_distance(window, centroid):
    """1 minus the largest normalised cross-correlation of two [S, F] series; 1 if either is zero."""
    norm = window.norm() * centroid.norm()
    return 1 - (align(window, centroid) * centroid).sum() / torch.where(norm > 0, norm, 1)


def assign_shapes(windows, centroids):
    """Z-normalised windows [M, S, F], centroids [P, S, F] -> the index [M] of each window's nearest centroid."""
    distances = torch.stack([shape_distance(window, centroid) for window in windows for centroid in centroids])
    return distances.view(len(windows), -1).argmin(dim=1)


def update_centroid(members, centroid):
    """Z-normalised members [M, S, F] and their centroid [S, F] -> the next one. Channels share only the shifts."""
    aligned = torch.stack([align(member, centroid) for member in members])
    columns = []
    for X in (aligned - aligned.mean(dim=1, keepdim=True)).unbind(dim=2):
        leading = torch.linalg.eigh(X.T @ X).eigenvectors[:, -1] if X.any() else X[0]
        columns.append(-leading if (X @ leading).sum() < 0 else leading)
    return z_normalize(torch.stack(columns, dim=1))
