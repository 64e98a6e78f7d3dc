"""Hyperbolic functions and their inverses. `tanh` is among the activations, in `elementary`."""

import math

from lumora.graph.tensor import Tensor
from lumora.ops.elementary import LN_2, LOG2_E, exp2, log1p, sqrt
from lumora.ops.floats import times_sign, unsigned
from lumora.ops.lifting import floating, has_own_gradient
from lumora.ops.logic import where
from lumora.ops.polynomials import fitted_odd

# From here on 1 is lost beside a square, even in float64, and float32 can still hold that square.
_LARGE = 2.0**28


def _half_exponential(size: Tensor) -> Tensor:
    """`exp(size) / 2`, which is finite a little further than `exp(size)`."""
    root = exp2(size * (LOG2_E / 2))
    return root * 0.5 * root


@floating
@has_own_gradient
def sinh(x: Tensor, /) -> Tensor:
    size = unsigned(x)
    near, half = where(size < 1, x, 0), _half_exponential(size)
    return where(size < 1, fitted_odd(math.sinh, near), times_sign(half - 0.25 / half, x))


@floating
@has_own_gradient
def cosh(x: Tensor, /) -> Tensor:
    half = _half_exponential(unsigned(x))
    return half + 0.25 / half


def _log1p_or_log_twice(large: Tensor, moderate: Tensor, x: Tensor) -> Tensor:
    """`log(2 * x)` where `large` is true, and `log1p(moderate)` elsewhere, with one logarithm."""
    logarithm = log1p(where(large, x - 1, moderate))
    return where(large, logarithm + LN_2, logarithm)


@floating
@has_own_gradient
def asinh(x: Tensor, /) -> Tensor:
    size = unsigned(x)
    large = size > _LARGE
    near = where(large, 0, size)
    excess = near + near * near / (1 + sqrt(1 + near * near))
    return times_sign(_log1p_or_log_twice(large, excess, size), x)


@floating
@has_own_gradient
def acosh(x: Tensor, /) -> Tensor:
    large = x > _LARGE
    above = where(large, 1, x - 1)
    return _log1p_or_log_twice(large, above + sqrt(above) * sqrt(above + 2), x)


@floating
@has_own_gradient
def atanh(x: Tensor, /) -> Tensor:
    size = unsigned(x)
    return times_sign(0.5 * log1p(2 * size / (1 - size)), x)
