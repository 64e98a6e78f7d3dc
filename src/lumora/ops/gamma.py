"""The logarithm of the gamma function, and its derivative.

Both are computed in float64: left of the origin they have zeros, at which their terms cancel.
"""

import math

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.elementary import cos, log, sin
from lumora.ops.floats import round
from lumora.ops.lifting import cast, floating, has_own_gradient
from lumora.ops.logic import isinf, magnitude, where
from lumora.ops.polynomials import polynomial

_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_ASYMPTOTIC = 10  # From here on the series in Bernoulli's numbers are right to the last place.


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
