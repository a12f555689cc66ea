"""A linear map whose weights are, for each node, a mixture of a weight pool."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_st_ext.ops.compilation import should_compile
from pyg_st_ext.ops.config import MAX_NODE_WEIGHTS, POOL_PRODUCTS_PER_SAMPLE
from pyg_st_ext.ops.dispatch import Operator
from pyg_st_ext.ops.modes import is_compiling
from pyg_st_ext.ops.recompute import recompute_setting


def compute_node_linear(x: Tensor, embedding: Tensor, pool: Tensor) -> Tensor:
    """Return `Σ_e embedding[n, e] · x[n] @ pool[e]`, for `[N, B, C]`, `[N, d]` and `[d, C, out]`."""
    return (embedding[:, None, :, None] * x.unsqueeze(2)).flatten(2) @ pool.flatten(0, 1)


def compute_node_product(x: Tensor, weights: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x @ weights + bias`, and the weights for the next product, through which one gradient accumulates."""
    return torch.baddbmm(bias, x, weights), weights.view_as(weights)


def bind_node_linear(embedding: Tensor, pool: Tensor, bias: Tensor, batch_size: int) -> Callable[[Tensor], Tensor]:
    """Return `node_linear` plus `bias` `[N, 1, out]` for one pass. Where it pays, form each node's weights once."""
    if batch_size * POOL_PRODUCTS_PER_SAMPLE < len(pool) or len(embedding) * pool[0].numel() > MAX_NODE_WEIGHTS:
        return lambda x: node_linear(x, embedding, pool) + bias
    weights = (embedding @ pool.flatten(1)).unflatten(1, pool.shape[1:])
    # A step that is compiled, or that runs again, must have no side effect.
    if is_compiling() or should_compile(pool) or recompute_setting.get():
        return lambda x: torch.baddbmm(bias, x, weights)

    def multiply(x: Tensor) -> Tensor:
        nonlocal weights
        out, weights = node_product(x, weights, bias)
        return out

    return multiply


node_linear = Operator("node_linear", compute_node_linear, autocast=True)
node_linear.register("torch", "chunked")

node_product = Operator("node_product", compute_node_product, autocast=True, num_outputs=2, module="node_linear")
node_product.register("torch", "accumulate")
