"""The polynomial convolution and its gradient, with the basis applied hop by hop or as one dense matrix.

Terms are lists of `[rows, channels]` tensors whose concatenation has the terms in order. The gradient expands
`grad_output` on the transposed graph, so that no term is saved, unless `grad_output` is much wider than the input.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.config import MAX_GRADIENT_EXPANSION, MIN_SEPARATE_CHANNELS
from pyg_st_ext.ops.kernels.aten.linear import OneDnnProducts, Products
from pyg_st_ext.ops.sparse import to_dense
from pyg_st_ext.ops.spmm import spmm


class Evaluator:
    """Applies a basis hop by hop."""

    def __init__(self, products: Products) -> None:
        self.products = products

    def expand(self, basis: Basis, x: Tensor, transpose: bool) -> list[Tensor]:
        columns = basis.expand(x.view(x.size(0), -1), lambda matrix, term: spmm(matrix, term, transpose))
        terms = [term.view(-1, x.size(-1)) for term in columns]
        return [torch.cat(terms, dim=1)] if len(terms) > 1 and x.size(-1) < MIN_SEPARATE_CHANNELS else terms

    def reduce(self, basis: Basis, grad_output: Tensor, weight: Tensor) -> Tensor:
        """Return `Σ_k p_k(M)ᵀ grad_output W_kᵀ`, by running the recursion backward."""
        grad_rows = grad_output.flatten(end_dim=-2)
        grads = [self.products.multiply(grad_rows, theta.T).view(grad_output.size(0), -1) for theta in weight.unbind()]
        total = grads.pop(0) if basis.has_identity else torch.zeros_like(grads[0])
        for index, matrix in enumerate(basis.matrices):
            chain = [total, *grads[index * (basis.K - 1) : (index + 1) * (basis.K - 1)]]
            for order in range(basis.K - 1, 0, -1):
                is_recursive = basis.is_chebyshev and order > 1
                chain[order - 1].add_(spmm(matrix, chain[order], True), alpha=2 if is_recursive else 1)
                if is_recursive:
                    chain[order - 2].sub_(chain[order])
        return total


class DenseEvaluator(Evaluator):
    """Applies a basis as one dense matrix."""

    def expand(self, basis: Basis, x: Tensor, transpose: bool) -> list[Tensor]:
        terms = basis.get_or_compute(_stack_polynomials, x.size(0), x.device, x.dtype, transpose) @ x.flatten(1)
        return [terms.view(basis.num_terms, -1, x.size(-1)).transpose(0, 1).flatten(1)]

    def reduce(self, basis: Basis, grad_output: Tensor, weight: Tensor) -> Tensor:
        node_count = grad_output.size(0)
        stacked = basis.get_or_compute(_stack_polynomials, node_count, weight.device, weight.dtype, False)
        grads = torch.bmm(grad_output.view(1, -1, weight.size(2)).expand(weight.size(0), -1, -1), weight.mT)
        return stacked.T @ grads.view(stacked.size(0), -1)


def bind_evaluators(function: Callable[..., Any]) -> list[Callable[..., Any]]:
    """Return the variants `sparse`, `dense` and `onednn` of a kernel function that takes an evaluator first."""
    evaluators = Evaluator(Products()), DenseEvaluator(Products()), Evaluator(OneDnnProducts())
    return [partial(function, evaluator) for evaluator in evaluators]


def _stack_polynomials(
    basis: Basis, node_count: int, device: torch.device, dtype: torch.dtype, transpose: bool
) -> Tensor:
    """Return all `p_k(M)`, or their transposes, as `[terms · N, N]`."""
    identity = torch.eye(node_count, device=device, dtype=torch.float64 if device.type != "mps" else None)
    terms = basis.expand(identity, lambda matrix, term: to_dense(matrix, term.dtype) @ term)
    return torch.cat([term.T if transpose else term for term in terms]).to(dtype)


def _interleave_polynomials(basis: Basis, node_count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return all `p_k(M)` as `[N · terms, N]`, whose product has each node's terms in adjacent rows."""
    stacked = _stack_polynomials(basis, node_count, device, dtype, False)
    return stacked.view(-1, node_count, node_count).transpose(0, 1).flatten(0, 1)


def differentiable(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Convolve `x` by two differentiable products, so that the backward pass needs no Python."""
    if basis.matrices:
        matrix = basis.get_or_compute(_interleave_polynomials, x.size(0), x.device, x.dtype)
        terms = matrix.mm(x.flatten(1))
        if x.dim() > 2:
            terms = terms.view(x.size(0), basis.num_terms, *x.shape[1:]).movedim(1, -2)
        x = terms.reshape(*x.shape[:-1], -1)
    weight = weight.flatten(0, 1)
    return torch.addmm(bias, x, weight) if bias is not None and x.dim() == 2 else functional.linear(x, weight.T, bias)


def _multiply_terms(products: Products, terms: Sequence[Tensor], weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `cat(terms) @ weight + bias`, without the concatenation."""
    first, *others = [weight] if len(terms) == 1 else weight.chunk(len(terms))
    out = products.multiply(terms[0], first, bias)
    for term, theta in zip(terms[1:], others, strict=True):
        products.accumulate(out, term, theta)
    return out


def _concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim)


def convolve(
    evaluator: Evaluator, basis: Basis, inputs: Sequence[Tensor], weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, list[Tensor]]:
    """Return the convolution of the concatenated `inputs`, and the terms that its gradient needs."""
    x = _concatenate(inputs, -1).contiguous()
    terms = evaluator.expand(basis, x, False)
    out = _multiply_terms(evaluator.products, terms, weight.flatten(0, 1), bias).view(*x.shape[:-1], -1)
    saves_terms = bool(basis.matrices) and weight.size(2) > MAX_GRADIENT_EXPANSION * weight.size(1)
    return out.detach(), terms if saves_terms else []


def convolve_backward(
    evaluator: Evaluator,
    basis: Basis,
    inputs: Sequence[Tensor],
    weight: Tensor,
    terms: Sequence[Tensor],
    grad_output: Tensor,
    needs_grad: Sequence[bool],
) -> list[Tensor | None]:
    """Return the gradients of each input, the weight and the bias, where `needs_grad` is set."""
    products = evaluator.products
    num_terms, in_channels, out_channels = weight.shape
    grad_rows = grad_output.view(-1, out_channels)
    grad_terms = [] if terms else evaluator.expand(basis, grad_output, True)
    grads: list[Tensor | None] = []
    for x, theta, needed in zip(inputs, weight.split([x.size(-1) for x in inputs], dim=1), needs_grad, strict=False):
        if not needed:
            grads.append(None)
        elif terms:
            grads.append(evaluator.reduce(basis, grad_output, theta).view(x.shape))
        else:
            grads.append(_multiply_terms(products, grad_terms, theta.mT.flatten(0, 1), None).view(x.shape))
    if not needs_grad[-2]:
        grads.append(None)
    elif terms:
        grad_weight = _concatenate([products.compute_weight_gradient(term, grad_rows) for term in terms], 0)
        grads.append(grad_weight.view(weight.shape))
    else:
        rows = _concatenate(inputs, -1).reshape(-1, in_channels)
        grad_weight = _concatenate([products.compute_weight_gradient(rows, term) for term in grad_terms], 1)
        grads.append(grad_weight.view(in_channels, num_terms, out_channels).transpose(0, 1))
    return [*grads, grad_rows.sum(0) if needs_grad[-1] else None]


def _forward(evaluator: Evaluator, basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
    out, terms = convolve(evaluator, basis, [x], weight, bias)
    return out, *terms


def _backward(evaluator: Evaluator, needs_grad: Sequence[bool], grad_output: Tensor, *args: Any) -> tuple[Any, ...]:
    basis, x, weight, _, *terms = args
    return None, *convolve_backward(evaluator, basis, [x], weight, terms, grad_output, needs_grad[1:])


sparse, dense, onednn = bind_evaluators(_forward)
sparse_backward, dense_backward, onednn_backward = bind_evaluators(_backward)
