"""ASTGCN: Guo et al., "Attention Based Spatial-Temporal Graph Convolutional Networks for Traffic Flow
Forecasting", AAAI 2019. Softmax axes, LayerNorm and the linear head follow the authors' PyTorch code.

In every N x N matrix, W included, the row is the source and the column the target.
Inside a branch, features are [B, N, C, T].
"""

import torch


def scaled_laplacian(W, lambda_max=None):
    """2 L / lambda - I for L = D_out - A, A being W without self-loops; -I if lambda is 0.

    `lambda_max` defaults to the largest real part of L's eigenvalues. Its gradient exists only where
    that eigenvalue is simple, and autograd also needs L to be diagonalisable.
    """
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    A = W * (1 - identity)
    L = torch.diag(A.sum(dim=1)) - A
    if lambda_max is None:
        lambda_max = torch.linalg.eigvals(L).real.max()
    if lambda_max == 0:
        return 0 * L - identity  # 0 * L keeps W in the autograd graph.
    return 2 * L / lambda_max - identity


def chebyshev_polynomials(W, K, elementwise=False, lambda_max=None):
    """T_0 .. T_{K-1} of the scaled Laplacian, [K, N, N]. The authors' code recurses element-wise."""
    L = scaled_laplacian(W, lambda_max)
    T = [torch.eye(len(W), dtype=W.dtype, device=W.device), L]
    for k in range(2, K):
        product = L * T[k - 1] if elementwise else L @ T[k - 1]
        T.append(2 * product - T[k - 2])
    return torch.stack(T[:K])


def polynomial_pattern(W, K, elementwise=False):
    """The 0/1 matrix [N, N] of the pairs where some T_k can be non-zero, ignoring cancellation."""
    hops = min(K - 1, 1) if elementwise else K - 1
    edges = (W != 0).to(W.dtype)
    pattern = torch.eye(len(W), dtype=W.dtype, device=W.device)
    for _ in range(hops):
        pattern = (pattern + pattern @ edges > 0).to(W.dtype)
    return pattern


def graph_conv(x, polynomials, attention, theta):
    """x [B, N, C, T], polynomials [K, N, N], attention [B, N, N], theta [K, C, Cg] -> [B, N, Cg, T].

    The block's ReLU is not included.
    """
    return sum(
        torch.einsum("bij,bict,cg->bjgt", T_k * attention, x, theta_k)
        for T_k, theta_k in zip(polynomials, theta, strict=True)
    )


def temporal_attention(x, params):
    """x [B, N, C, T] -> E' [B, T, T], whose columns sum to 1.

    params: `U1` [N], `U2` [C, N], `U3` [C], `be` [T, T], `Ve` [T, T].
    """
    # Not in the paper: without this factor the sum over nodes saturates the sigmoid on large graphs.
    a = min(1, 300 / x.shape[1]) * torch.einsum("n,bnct->btc", params["U1"], x)
    z = torch.einsum("c,bnct->bnt", params["U3"], x)
    E = params["Ve"] @ torch.sigmoid(a @ params["U2"] @ z + params["be"])
    return torch.softmax(E, dim=1)


def spatial_attention(x, params, support=None):
    """x [B, N, C, T] -> S' [B, N, N], whose columns sum to 1.

    params: `W1` [T], `W2` [C, T], `W3` [C], `bs` [N, N], `Vs` [N, N].
    With a 0/1 `support` [N, N] that has no empty column, attention is confined to it, and `v` [N],
    `U` [N, r] and `W` [N, r] give Vs = diag(v) + U W^T in place of `Vs`.
    """
    p = torch.einsum("bict,t,cu->biu", x, params["W1"], params["W2"])
    q = torch.einsum("c,bjcu->bju", params["W3"], x)
    G = torch.sigmoid(torch.einsum("biu,bju->bij", p, q) + params["bs"])
    if support is None:
        return torch.softmax(params["Vs"] @ G, dim=1)
    Vs = torch.diag(params["v"]) + params["U"] @ params["W"].T
    S = Vs @ (G * support.to(G.dtype))
    return torch.softmax(S.masked_fill(support == 0, -torch.inf), dim=1)


def block(x, W, params, stride=1, support=None, elementwise=False, lambda_max=None):
    """x [B, N, C, T] -> [B, N, Ct, T / stride].

    params: `temporal` and `spatial`, the parameters of the two attentions (both None or absent for
    MSTGCN); `theta` [K, C, Cg]; time convolution `phi` [Ct, Cg, 3], `b` [Ct]; residual `Wr` [Ct, C],
    `br` [Ct]; LayerNorm `norm_gain` [Ct], `norm_bias` [Ct].
    """
    batch, nodes, _, steps = x.shape
    if steps % stride:
        raise ValueError(f"stride {stride} does not divide {steps} steps")
    if params.get("spatial") is None:
        attention = x.new_ones(batch, nodes, nodes)
    else:
        x_hat = torch.einsum("bnct,btu->bncu", x, temporal_attention(x, params["temporal"]))
        attention = spatial_attention(x_hat, params["spatial"], support)
    polynomials = chebyshev_polynomials(W, len(params["theta"]), elementwise, lambda_max)
    H = torch.relu(graph_conv(x, polynomials, attention, params["theta"]))

    padded = torch.nn.functional.pad(H, (1, 1))
    outputs = []
    for t in range(0, steps, stride):
        Y = torch.einsum("ocd,bncd->bno", params["phi"], padded[..., t : t + 3]) + params["b"]
        R = torch.einsum("oc,bnc->bno", params["Wr"], x[..., t]) + params["br"]
        activated = torch.relu(Y + R)
        centred = activated - activated.mean(dim=-1, keepdim=True)
        variance = centred.square().mean(dim=-1, keepdim=True)
        outputs.append(centred / torch.sqrt(variance + 1e-5) * params["norm_gain"] + params["norm_bias"])
    return torch.stack(outputs, dim=-1)


def branch(x, W, params, stride=1, support=None, elementwise=False, lambda_max=None):
    """x [B, T, N, F] -> [B, Tp, N, F_out]. Only the first block is strided.

    params: `blocks`, a list of `block` parameters; `Wo` [Tp, F_out, T / stride, Ct]; `bo` [Tp, F_out].
    """
    x = torch.einsum("btnc->bnct", x)
    for index, block_params in enumerate(params["blocks"]):
        x = block(x, W, block_params, stride if index == 0 else 1, support, elementwise, lambda_max)
    return torch.einsum("hftc,bnct->bhnf", params["Wo"], x) + params["bo"][:, None, :]


def fusion(predictions, weights=None):
    """Per branch, a prediction [B, Tp, N, F_out] and a weight [N, Tp, F_out]; a lone branch has none."""
    if weights is None:
        (prediction,) = predictions
        return prediction
    return sum(
        torch.einsum("nhf,bhnf->bhnf", weight, prediction)
        for weight, prediction in zip(weights, predictions, strict=True)
    )


def astgcn(segments, W, params, strides, support=None, elementwise=False, lambda_max=None):
    """One segment [B, length, N, F] and one stride per branch -> [B, Tp, N, F_out].

    params: `branches`, a list of `branch` parameters; `fusion`, a list of [N, Tp, F_out] weights
    (None or absent for a single branch).
    """
    predictions = [
        branch(x, W, branch_params, stride, support, elementwise, lambda_max)
        for x, branch_params, stride in zip(segments, params["branches"], strides, strict=True)
    ]
    return fusion(predictions, params.get("fusion"))
