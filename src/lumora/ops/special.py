"""Special functions: `erf`, `erfc`, `erfinv`, `lgamma` and `digamma`.

The last two are computed in float64: left of the origin they have zeros, where their terms cancel.
"""

import math
from statistics import NormalDist

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.elementary import cos, exp, log, sin, sqrt
from lumora.ops.floats import round, times_sign, unsigned
from lumora.ops.lifting import floating, has_own_gradient
from lumora.ops.logic import isinf, magnitude, where
from lumora.ops.polynomials import fitted, fitted_odd, polynomial
from lumora.ops.promotion import cast

# erf(x) / x as a ratio of polynomials in x * x, for float32. It is fitted for the least relative
# error on [0, 3.92] by Lawson's reweighted least squares, and reaches 1 without passing it.
_NUMERATOR = [1.1283791, 0.19040745, 0.05274886, 0.0037656606, 0.00028488395, 2.0500827e-06]
_DENOMINATOR = [1.0, 0.5020769, 0.11410952, 0.014969303, 0.0011625466, 3.809173e-05]
_SATURATED = 3.92  # From here on erf rounds to 1 in float32.

_UNDERFLOW = {dtypes.float32: 10.1, dtypes.float64: 27.3}  # From here on erfc rounds to 0.
_TAIL_SHIFT = 3.0  # A short polynomial in `1 / (x + _TAIL_SHIFT)` fits the tail.
# `erfinv` is fitted in `depth = -log(1 - x * x)`: with one polynomial up to `_CENTRAL`, and with
# another from there to the depth of the last float below 1.
_CENTRAL, _MAX_DEPTH = 5.0, {dtypes.float32: 16.0, dtypes.float64: 36.1}

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_ASYMPTOTIC = 10  # From here on the series in Bernoulli's numbers are right to the last place.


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
    """`erfc(x) * exp(x * x) * (x + _TAIL_SHIFT)`, at `x = 1 / reciprocal - _TAIL_SHIFT`."""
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


def _zeta_minus_one(s: int, terms: int = 20) -> float:
    """By the Euler-Maclaurin formula."""
    corrections = [b * math.comb(s + k - 2, k - 1) / k / terms**k for k, b in _BERNOULLI.items()]
    rest = (1 / (s - 1) + 0.5 / terms + sum(corrections)) / terms ** (s - 1)
    return math.fsum([rest, *(n**-s for n in range(2, terms))])


# The Taylor series of `lgamma(2 + z) / z`, for z up to a half.
_ABOUT_TWO = [1 - np.euler_gamma, *((-1) ** k * _zeta_minus_one(k) / k for k in range(2, 26))]


def _lgamma_taylor(x: Tensor) -> Tensor:
    """From -1/2 to `_ASYMPTOTIC`, by whole steps from the series about 2."""
    whole = round(x)
    z = x - whole
    steps = where(whole < 1, magnitude(z), 1) * where(whole < 2, z + 1, 1)
    for k in range(2, _ASYMPTOTIC):
        steps = where(whole > k, steps * (z + k), steps)
    return z * polynomial(z, _ABOUT_TWO) + where(whole < 2, -log(steps), log(steps))


def _lgamma_stirling(x: Tensor) -> Tensor:
    """Stirling's series."""
    series = polynomial(1 / (x * x), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / x
    return (x - 0.5) * (log(x) - 1) + ((math.log(2 * math.pi) - 1) / 2 + series)


@floating
@has_own_gradient
def lgamma(x: Tensor, /) -> Tensor:
    """The logarithm of the absolute value of the gamma function."""
    wide = cast(x, dtypes.float64)
    is_reflected = wide < -0.5
    right = where(is_reflected, -wide, wide)
    far = right > _ASYMPTOTIC
    stirling = _lgamma_stirling(where(far, right, _ASYMPTOTIC))
    value = where(far, stirling, _lgamma_taylor(where(far, 2, right)))
    left = where(is_reflected, wide, -0.5)
    reflected = -log(magnitude(left * sin(math.pi * (left - round(left)))) / math.pi) - value
    pole = isinf(wide) | (left == round(left))
    return cast(where(pole, math.inf, where(is_reflected, reflected, value)), x.dtype)


@floating
def digamma(x: Tensor, /) -> Tensor:
    """The derivative of `lgamma`. It is NaN at the negative integers."""
    wide = cast(x, dtypes.float64)
    is_reflected = wide < -0.5
    right = where(is_reflected, 1 - wide, wide)
    far = right + _ASYMPTOTIC
    inverse_square = 1 / (far * far)
    series = inverse_square * polynomial(inverse_square, [b / k for k, b in _BERNOULLI.items()])
    value = log(far) - 0.5 / far - series
    for k in range(_ASYMPTOTIC - 1, 0, -1):
        value = value - 1 / (right + k)
    value = value - 1 / right
    angle = math.pi * where(is_reflected, wide - round(wide), 0.5)
    reflected = where(angle == 0, math.nan, value - math.pi * cos(angle) / sin(angle))
    return cast(where(is_reflected, reflected, value), x.dtype)
