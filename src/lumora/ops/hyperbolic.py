"""Hyperbolic functions and their inverses. `tanh` is among the activations, in `elementary`."""

import math

from lumora.graph.tensor import Tensor
from lumora.ops.elementary import LN_2, LOG2_E, exp2, log1p, sqrt
from lumora.ops.floats import times_sign
from lumora.ops.lifting import floating, named
from lumora.ops.logic import where
from lumora.ops.polynomials import fitted

# From here on 1 is lost beside a square, even in float64, and float32 can still hold that square.
_LARGE = 2.0**28


def _half_exponential(size: Tensor) -> Tensor:
    """`exp(size) / 2`, which is finite a little further than `exp(size)`."""
    root = exp2(size * (LOG2_E / 2))
    return root * 0.5 * root


def _sinh_over_x(square: float) -> float:
    return math.sinh(math.sqrt(square)) / math.sqrt(square)


@floating
@named
def sinh(x: Tensor, /) -> Tensor:
    size = times_sign(x, x)
    near, half = where(size < 1, x, 0), _half_exponential(size)
    series = near * fitted(_sinh_over_x, near * near, 0, 1)
    return where(size < 1, series, times_sign(half - 0.25 / half, x))


@floating
@named
def cosh(x: Tensor, /) -> Tensor:
    half = _half_exponential(times_sign(x, x))
    return half + 0.25 / half


def _log1p_or_log_twice(large: Tensor, moderate: Tensor, x: Tensor) -> Tensor:
    logarithm = log1p(where(large, x - 1, moderate))
    return where(large, logarithm + LN_2, logarithm)


@floating
@named
def asinh(x: Tensor, /) -> Tensor:
    size = times_sign(x, x)
    large = size > _LARGE
    near = where(large, 0, size)
    excess = near + near * near / (1 + sqrt(1 + near * near))
    return times_sign(_log1p_or_log_twice(large, excess, size), x)


@floating
@named
def acosh(x: Tensor, /) -> Tensor:
    large = x > _LARGE
    above = where(large, 1, x - 1)
    return _log1p_or_log_twice(large, above + sqrt(above) * sqrt(above + 2), x)


@floating
@named
def atanh(x: Tensor, /) -> Tensor:
    size = times_sign(x, x)
    return times_sign(0.5 * log1p(2 * size / (1 - size)), x)
