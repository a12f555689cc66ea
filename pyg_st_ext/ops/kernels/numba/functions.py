"""Activations in plain arithmetic, which the compiler vectorizes, unlike a call to the math library."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, njit
from numba.extending import overload

from pyg_st_ext.ops.kernels.numba.launching import inline_function

# As float32, these do not promote other operands.
ZERO, ONE, TWO = map(np.float32, (0, 1, 2))
LIMIT, LN_2, LOG2_E = map(np.float32, (80, math.log(2), 1 / math.log(2)))
TAYLOR = tuple(np.float32(1 / math.factorial(order)) for order in range(7, 0, -1))
# Adding this rounds to an integer, whose lowest bits are then a biased float32 exponent.
ROUNDING_OFFSET = np.float32(1.5 * 2**23 + 127)


def expm1(x: Any) -> Any:
    return math.expm1(x)


# Without "reassoc", which would undo the rounding.
EXACT: dict[str, Any] = {"fastmath": {"contract"}, "forceinline": True}


@njit(**EXACT)
def _split_power(x: Any) -> tuple[Any, Any]:
    """`2ⁿ` and `eʳ − 1`, where `eˣ = 2ⁿ eʳ` and `r` is small enough for seven terms. For float32."""
    shifted = x * LOG2_E + ROUNDING_OFFSET
    r, series = x - (shifted - ROUNDING_OFFSET) * LN_2, ZERO
    for coefficient in TAYLOR:
        series = series * r + coefficient
    return np.int32(np.float32(shifted).view(np.int32) << 23).view(np.float32), series * r


@overload(expm1, jit_options=EXACT)
def _overload_expm1(x: Any) -> Callable[[Any], Any]:
    def from_series(x: Any) -> Any:
        power, excess = _split_power(x)
        return power * excess + (power - ONE)

    return from_series if x == float32 else expm1


@njit(**EXACT)
def exp(x: Any) -> Any:
    """For a float32 that is not positive."""
    power, excess = _split_power(x)
    return ZERO if x < -LIMIT else power * excess + power


@inline_function
def _clamp(x: Any) -> Any:
    return LIMIT if x > LIMIT else -LIMIT if x < -LIMIT else x


@inline_function
def sigmoid(x: Any) -> Any:
    return ONE / (TWO + expm1(_clamp(-x)))


@inline_function
def tanh(x: Any) -> Any:
    growth = expm1(_clamp(TWO * x))
    return growth / (growth + TWO)
