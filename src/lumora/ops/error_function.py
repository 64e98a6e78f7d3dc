"""The error function, its complement and its inverse."""

import math
from statistics import NormalDist

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.elementary import exp, log, sqrt
from lumora.ops.floats import times_sign, unsigned
from lumora.ops.lifting import floating, has_own_gradient
from lumora.ops.logic import magnitude, where
from lumora.ops.polynomials import fitted, fitted_odd, polynomial

# erf(x) / x as a ratio of polynomials in x * x, for float32: see docs/accuracy.md.
_NUMERATOR = [1.1283791, 0.19040745, 0.05274886, 0.0037656606, 0.00028488395, 2.0500827e-06]
_DENOMINATOR = [1.0, 0.5020769, 0.11410952, 0.014969303, 0.0011625466, 3.809173e-05]
_SATURATED = 3.92  # From here on erf rounds to 1 in float32.

_UNDERFLOW = {dtypes.float32: 10.1, dtypes.float64: 27.3}  # From here on erfc rounds to 0.
_TAIL_SHIFT = 3.0  # `1 / (x + _BEND)` maps the tail to a range on which a short polynomial fits it.
# `erfinv` is fitted in `depth = -log(1 - x * x)`: with one polynomial up to `_CENTRAL`, and with
# another from there to the depth of the last float below 1.
_CENTRAL, _MAX_DEPTH = 5.0, {dtypes.float32: 16.0, dtypes.float64: 36.1}


@floating
@has_own_gradient
def erf(x: Tensor, /) -> Tensor:
    if x.dtype == dtypes.float32:
        near = where(x < -_SATURATED, -_SATURATED, where(x > _SATURATED, _SATURATED, x))
        square = near * near
        ratio = near * polynomial(square, _NUMERATOR) / polynomial(square, _DENOMINATOR)
        return where(ratio < -1, -1, where(ratio > 1, 1, ratio))
    size = unsigned(x)
    near = where(size < 1, x, 0)
    series = fitted_odd(math.erf, near)
    return where(size < 1, series, times_sign(1 - _tail(size), x))


def _tail_factor(reciprocal: float) -> float:
    """`erfc(x) * exp(x * x) * (x + _BEND)`, at `x = 1 / reciprocal - _BEND`."""
    x = 1 / reciprocal - _TAIL_SHIFT
    if x < 2:
        return math.erfc(x) * math.exp(x * x) / reciprocal
    fraction = x
    for n in range(200, 0, -1):  # Laplace's continued fraction, which cannot underflow.
        fraction = x + n / 2 / fraction
    return 1 / (math.sqrt(math.pi) * fraction * reciprocal)


def _tail(size: Tensor) -> Tensor:
    """`erfc(size)`, for a `size` that is not negative."""
    last = _UNDERFLOW[size.dtype]
    size = where(size > last, last, size)
    reciprocal = 1 / (size + _TAIL_SHIFT)
    factor = fitted(_tail_factor, reciprocal, 1 / (last + _TAIL_SHIFT), 1 / _TAIL_SHIFT)
    return exp(-(size * size)) * (factor * reciprocal)


@floating
@has_own_gradient
def erfc(x: Tensor, /) -> Tensor:
    tail = _tail(where(x < 0, -x, x))
    return where(x < 0, 2 - tail, where(x == 0, 1 - x * (2 / math.sqrt(math.pi)), tail))


def _inverse_over_x(depth: float) -> float:
    """`erfinv(x) / x`, at the `x` for which `-log(1 - x * x)` is `depth`."""
    x = math.sqrt(-math.expm1(-depth))
    y = -NormalDist().inv_cdf(math.exp(-depth) / (1 + x) / 2) / math.sqrt(2)
    if x < 0.5:  # A probability near a half has lost digits of x, and Newton's step restores them.
        y -= (math.erf(y) - x) * math.exp(y * y) * math.sqrt(math.pi) / 2
    return y / x


def _inverse_in_tail(root: float) -> float:
    return _inverse_over_x(root * root) / root


@floating
@has_own_gradient
def erfinv(x: Tensor, /) -> Tensor:
    end = magnitude(x) == 1
    inner = where(end, 0, x)
    depth = -log((1 - inner) * (1 + inner))
    central = depth < _CENTRAL
    near = fitted(_inverse_over_x, where(central, depth, 0), 0, _CENTRAL)
    root = sqrt(where(central, _CENTRAL, depth))
    far = root * fitted(_inverse_in_tail, root, math.sqrt(_CENTRAL), math.sqrt(_MAX_DEPTH[x.dtype]))
    return where(end, times_sign(where(end, math.inf, inner), x), inner * where(central, near, far))
