"""The polynomial graph convolution `Σ_k p_k(M) X W_k + b`, on node-major features `[N, ..., C]`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pyg_st_ext.ops.basis import Basis
from pyg_st_ext.ops.cell_selection import is_host_bound
from pyg_st_ext.ops.config import MIN_LOCAL_KERNEL_NUMEL
from pyg_st_ext.ops.dispatch import Operator, Predicate
from pyg_st_ext.ops.linear import linear, prefers_onednn, supports_onednn
from pyg_st_ext.ops.modes import is_exporting, is_transform_active
from pyg_st_ext.ops.spmm import prefers_dense_product
from pyg_st_ext.ops.stacked_conv import get_stacked_basis, prefers_stacked_basis, stacked


def compute_polynomial_conv(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is `[terms, in, out]`."""
    terms = basis.expand(x)
    return linear(terms[0] if len(terms) == 1 else torch.cat(terms, dim=-1), weight.flatten(0, 1).T, bias)


def trace_polynomial_conv(basis: Basis, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    is_stacked = not (is_exporting() or is_transform_active()) and prefers_stacked_basis(basis, x)
    return (stacked if is_stacked else compute_polynomial_conv)(basis, x, weight, bias)


def register_polynomial_kernels(
    operator: Operator, num_inputs: int, stacked_kernel: Callable[..., Any], is_useful: Predicate = lambda x: True
) -> None:
    """Add the kernels of an operator of a basis and `num_inputs` feature tensors. `is_useful` takes the last."""

    def prefers_sparse(basis: Basis, *args: Any) -> bool:
        x = args[num_inputs - 1]
        return is_useful(x) and (bool(basis.matrices) or x.numel() >= MIN_LOCAL_KERNEL_NUMEL)

    def prefers_dense(basis: Basis, *args: Any) -> bool:
        inputs, element_count = args[:num_inputs], basis.num_terms * args[0].size(0) ** 2
        columns = sum(x.numel() for x in inputs) // args[0].size(0)
        is_candidate = bool(basis.matrices) and is_useful(inputs[-1])
        return is_candidate and all(prefers_dense_product(element_count, x, columns) for x in inputs)

    def prefers_differentiable(basis: Basis, x: Tensor, *args: Any) -> bool:
        # With sample axes, the terms would need a copy.
        if x.dim() != 2 or not is_host_bound(x):
            return False
        channels = x.size(1) + sum(h.size(1) for h in args[: num_inputs - 1])
        return not basis.matrices or prefers_dense_product(basis.num_terms * x.size(0) ** 2, x, channels)

    def prefers_stacked(basis: Basis, *args: Any) -> bool:
        # A small input must not wait for Triton's compiler.
        return not is_host_bound(args[0]) and prefers_stacked_basis(basis, args[num_inputs - 1])

    operator.register(
        "auto",
        "differentiable",
        supports=lambda basis, *_: basis.is_constant,
        prefers=prefers_differentiable,
        differentiation="autograd",
    )
    operator.register("dense", "dense", supports=lambda basis, *_: basis.is_constant, prefers=prefers_dense)
    operator.register(
        "triton",
        stacked_kernel,
        supports=lambda basis, *_: get_stacked_basis(basis) is not None,
        prefers=prefers_stacked,
        differentiation="autograd",
    )
    operator.register(
        "auto",
        "onednn",
        supports=lambda basis, x, *_: basis.is_constant and supports_onednn(x),
        prefers=lambda basis, *args: prefers_onednn(args[num_inputs - 1], args[num_inputs - 1].size(-1)),
    )
    operator.register("torch", "sparse", supports=lambda basis, *_: basis.is_constant, prefers=prefers_sparse)


polynomial_conv = Operator("polynomial_conv", compute_polynomial_conv, traced=trace_polynomial_conv, autocast=True)
register_polynomial_kernels(polynomial_conv, 1, stacked)
