"""Convolutions on a small dense graph that is learned.

Features are `[N, C, B]`. With the samples last, the graph's GEMM writes the terms as the weights' GEMM reads them.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_st_ext.ops.basis import compute_chebyshev_terms
from pyg_st_ext.ops.compilation import should_compile
from pyg_st_ext.ops.config import MAX_DENSE_LEARNED_NODES


def prefers_samples_last(node_count: int, like: Tensor) -> bool:
    """A compiled cell converts the layout within its element-wise kernels."""
    return node_count <= MAX_DENSE_LEARNED_NODES and should_compile(like)


def stack_chebyshev_terms(matrix: Tensor, K: int) -> Tensor:
    """Return `T_0` to `T_{K−1}` of `matrix` with their rows interleaved, `[N · K, N]`."""
    identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
    terms = compute_chebyshev_terms(identity, lambda term: matrix if term is identity else matrix @ term, K)
    return torch.stack(terms, dim=1).flatten(0, 1)


class SamplesLastConv:
    """Applies `convolve`, a function of `[N, C, B]`, to the concatenation of node-major inputs."""

    def __init__(self, convolve: Callable[[Tensor], Tensor]) -> None:
        self.convolve = convolve

    def __call__(self, *inputs: Tensor) -> Tensor:
        features = torch.cat([x.reshape(x.size(0), -1, x.size(-1)).mT for x in inputs], dim=1)
        return self.convolve(features).mT.reshape(*inputs[0].shape[:-1], -1)


def multiply_stack(stack: Tensor, x: Tensor) -> Tensor:
    """Map `[N, C, B]` to `[N, K · C, B]`."""
    return (stack @ x.flatten(1)).view(x.size(0), -1, x.size(2))
