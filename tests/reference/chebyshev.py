"""Chebyshev convolution (Defferrard et al., NeurIPS 2016) with the conventions of PyG's `ChebConv`.

`W[s, t]` is the weight of the edge s -> t.
"""

import torch


def power_or_zero(value, exponent):
    # The inner `where` keeps the gradient of a negative power finite at 0.
    is_zero = value == 0
    return torch.where(is_zero, 0, torch.where(is_zero, 1, value) ** exponent)


def laplacian(W, normalization="sym"):
    """The Laplacian [N, N] of W without its self-loops, from out-degrees."""
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    V = W * (1 - identity)
    degree = V.sum(dim=1)
    if normalization == "sym":
        scale = torch.diag(power_or_zero(degree, -0.5))
        return identity - scale @ V @ scale
    if normalization == "rw":
        return identity - torch.diag(power_or_zero(degree, -1)) @ V
    if normalization is None:
        return torch.diag(degree) - V
    raise ValueError(f"normalization must be 'sym', 'rw' or None, got {normalization!r}")


def cheb_conv(x, W, theta, bias=None, normalization="sym", lambda_max=None):
    """x [..., N, F_in], theta [K, F_in, F_out], bias [F_out] or None -> [..., N, F_out].

    `lambda_max` defaults to twice the largest entry of the Laplacian.
    """
    identity = torch.eye(len(W), dtype=W.dtype, device=W.device)
    L = laplacian(W, normalization)
    if lambda_max is None:
        lambda_max = 2 * L.max()
    lambda_max = torch.as_tensor(lambda_max, dtype=W.dtype, device=W.device)
    M = 2 * power_or_zero(lambda_max, -1) * L.T - identity

    T = [identity, M]
    for k in range(2, len(theta)):
        T.append(2 * M @ T[k - 1] - T[k - 2])
    out = sum(T[k] @ x @ theta[k] for k in range(len(theta)))
    return out if bias is None else out + bias
