"""Node-specific linear maps in chunks of nodes that stay in cache, while each member of the pool reads them."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from pyg_st_ext.ops.allocation import allocate_like
from pyg_st_ext.ops.config import get_thresholds
from pyg_st_ext.ops.kernels.aten.linear import Products
from pyg_st_ext.ops.node_linear import compute_node_product

TENSORS_PER_CHUNK = 4

accumulate = compute_node_product


def accumulate_backward(
    _: Sequence[bool], grad_output: Tensor, grad_weights: Tensor, x: Tensor, weights: Tensor, bias: Tensor
) -> tuple[Tensor, ...]:
    """The weights' gradient exceeds the cache, so each product adds to that of the next one in place."""
    if not hasattr(grad_weights, "is_accumulator"):  # Any other gradient belongs to the caller.
        grad_weights = allocate_like(grad_weights).copy_(grad_weights)
        grad_weights.__dict__["is_accumulator"] = True
    return grad_output @ weights.mT, grad_weights.baddbmm_(x.mT, grad_output), grad_output.sum(1, keepdim=True)


def chunked(x: Tensor, embedding: Tensor, pool: Tensor) -> Tensor:
    out = x.new_zeros(*x.shape[:2], pool.size(2))
    for features, mixture, result in _iterate_chunks(x, embedding, out):
        scaled = features.new_empty(features.shape)
        for coefficient, weight in zip(mixture.T[..., None, None], pool, strict=True):
            result.flatten(0, 1).addmm_(torch.mul(features, coefficient, out=scaled).flatten(0, 1), weight)
    return out


def chunked_backward(
    _: Sequence[bool], grad_output: Tensor, x: Tensor, embedding: Tensor, pool: Tensor
) -> list[Tensor]:
    grads = [tensor.new_zeros(tensor.shape) for tensor in (x, embedding, pool)]
    for features, mixture, grad, grad_features, grad_mixture in _iterate_chunks(x, embedding, grad_output, *grads[:2]):
        for member, (coefficient, weight) in enumerate(zip(mixture.T[..., None, None], pool, strict=True)):
            buffer = grad @ weight.T
            grad_features.addcmul_(buffer, coefficient)
            grad_mixture[:, member] = buffer.mul_(features).sum((1, 2))
            scaled = torch.mul(features, coefficient, out=buffer)
            grads[2][member] += Products().compute_weight_gradient(scaled.flatten(0, 1), grad.flatten(0, 1))
    return grads


def _iterate_chunks(x: Tensor, *others: Tensor) -> Iterator[tuple[Tensor, ...]]:
    node_count = max(1, get_thresholds(x).chunk_numel // (TENSORS_PER_CHUNK * x[0].numel()))
    return zip(*(tensor.split(node_count) for tensor in (x, *others)), strict=True)
