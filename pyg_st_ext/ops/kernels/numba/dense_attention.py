"""Dense attention in float32 for heads of 4 or 8 channels, whose products are too thin for a BLAS library.

One query's scores stay in the L1 cache. In the kernels, queries are `[G, queries, d]`, and keys and values are
`[G, d, keys]`, so that the loops run along the keys. Head `g` has the bias `bias[g * len(bias) // G]`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from pyg_st_ext.ops.kernels.numba.functions import ONE, ZERO, exp
from pyg_st_ext.ops.kernels.numba.launching import Array, compile_kernel, inline_function

# With a multiple of this many keys, a vectorized loop has no scalar remainder.
KEY_MULTIPLE = 32


def narrow_heads(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    inputs = _pack_inputs(query, key, value, bias)
    out = query.new_empty(inputs[0].shape)
    statistics = query.new_empty(*out.shape[:2], 2)
    _forward_kernel(*inputs, out, statistics)
    return out.transpose(0, 1).unflatten(1, query.shape[1:3]).detach(), out, statistics


def narrow_heads_backward(
    _: Sequence[bool], grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, *residuals: Tensor
) -> list[Tensor]:
    inputs = _pack_inputs(query, key, value, bias)
    grad_query, grad_key, grad_value = map(torch.zeros_like, inputs[:3])
    _backward_kernel(*inputs, *residuals, grad_output.flatten(1, 2).transpose(0, 1), grad_query, grad_key, grad_value)
    grads = grad_query.mul_(query.size(3) ** -0.5), grad_key.mT[:, : len(key)], grad_value.mT[:, : len(key)]
    return [grad.transpose(0, 1).unflatten(1, query.shape[1:3]) for grad in grads]


def _pack_inputs(query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> list[Tensor]:
    padding = (0, -len(key) % KEY_MULTIPLE)
    scaled = query.flatten(1, 2).transpose(0, 1) * query.size(3) ** -0.5
    transposed = [pad(side.flatten(1, 2).permute(1, 2, 0), padding) for side in (key, value)]
    return [tensor.contiguous() for tensor in (scaled, *transposed, pad(bias, padding, value=-torch.inf))]


@inline_function
def _add_combination(row: Array, coefficients: Array, channels: Array) -> None:
    """`row += coefficients @ channels`."""
    for j in range(0, len(coefficients), 4):
        a, b, c, d = coefficients[j], coefficients[j + 1], coefficients[j + 2], coefficients[j + 3]
        w, x, y, z = channels[j], channels[j + 1], channels[j + 2], channels[j + 3]
        for k in range(len(row)):
            row[k] += a * w[k] + b * x[k] + c * y[k] + d * z[k]


@inline_function
def _compute_dots(out: Array, channels: Array, row: Array, scale: np.float32) -> None:
    """`out = scale · channels @ row`."""
    for j in range(0, len(out), 4):
        w, x, y, z = channels[j], channels[j + 1], channels[j + 2], channels[j + 3]
        a = b = c = d = ZERO
        for k in range(len(row)):
            a, b, c, d = a + w[k] * row[k], b + x[k] * row[k], c + y[k] * row[k], d + z[k] * row[k]
        out[j], out[j + 1], out[j + 2], out[j + 3] = scale * a, scale * b, scale * c, scale * d


@inline_function
def _add_outer_product(channels: Array, coefficients: Array, row: Array) -> None:
    for j in range(len(coefficients)):
        coefficient = coefficients[j]
        for k in range(len(row)):
            channels[j, k] += coefficient * row[k]


@inline_function
def _compute_scores(row: Array, query: Array, key: Array, bias: Array) -> None:
    for k in range(len(row)):
        row[k] = bias[k]
    _add_combination(row, query, key)


@inline_function
def _to_ordered_bits(bits: np.int32) -> np.int32:
    """Map a float32's bits to an integer of the same order, and back. Only a maximum of integers vectorizes."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inline_function
def _exponentiate(row: Array) -> tuple[np.float32, np.float32]:
    """Overwrite the scores with `exp(score − row_max)`. Return `row_max` and the reciprocal of their sum."""
    max_bits = np.int32(-(2**31))
    total = ZERO
    for k in range(len(row)):
        max_bits = max(max_bits, _to_ordered_bits(np.float32(row[k]).view(np.int32)))
    row_max = np.int32(_to_ordered_bits(max_bits)).view(np.float32)
    for k in range(len(row)):
        row[k] = exp(row[k] - row_max)
        total += row[k]
    return row_max, ONE / total


@compile_kernel
def _forward_kernel(query: Array, key: Array, value: Array, bias: Array, out: Array, statistics: Array) -> None:
    for g in prange(len(query)):
        row = np.empty(key.shape[2], np.float32)
        sample = np.int64(g) * len(bias) // len(query)
        for i in range(query.shape[1]):
            _compute_scores(row, query[g, i], key[g], bias[sample, i])
            row_max, scale = _exponentiate(row)
            _compute_dots(out[g, i], value[g], row, scale)
            statistics[g, i, 0] = row_max
            statistics[g, i, 1] = scale


@compile_kernel
def _backward_kernel(
    query: Array,
    key: Array,
    value: Array,
    bias: Array,
    out: Array,
    statistics: Array,
    grad_output: Array,
    grad_query: Array,
    grad_key: Array,
    grad_value: Array,
) -> None:
    for g in prange(len(query)):
        row = np.empty(key.shape[2], np.float32)
        grad_row = np.empty(key.shape[2], np.float32)
        sample = np.int64(g) * len(bias) // len(query)
        for i in range(query.shape[1]):
            row_max = statistics[g, i, 0]
            scale = statistics[g, i, 1]
            mean = ZERO
            for j in range(query.shape[2]):
                mean += grad_output[g, i, j] * out[g, i, j]
            for k in range(len(row)):
                grad_row[k] = -mean
            _compute_scores(row, query[g, i], key[g], bias[sample, i])
            _add_combination(grad_row, grad_output[g, i], value[g])
            for k in range(len(row)):
                row[k] = scale * exp(row[k] - row_max)
                grad_row[k] *= row[k]
            _compute_dots(grad_query[g, i], key[g], grad_row, ONE)
            _add_outer_product(grad_key[g], query[g, i], grad_row)
            _add_outer_product(grad_value[g], grad_output[g, i], row)
