"""Trigonometric and hyperbolic functions, their inverses, and `hypot`.

`sin`, `cos` and `tanh` are in `elementary.py`.
"""

import math

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.elementary import LN_2, LOG2_E, exp2, log1p, sin, sqrt
from lumora.ops.floats import signbit, times_sign, unsigned
from lumora.ops.lifting import elementwise, floating, has_own_gradient
from lumora.ops.logic import isinf, magnitude, where
from lumora.ops.polynomials import fitted_odd

# Of the floats that are too large to double, one that lies closest to a pole of the tangent.
_POLES = {
    dtypes.float32: float.fromhex("0x1.fc490ap+127"),
    dtypes.float64: float.fromhex("0x1.d528e8473ed3bp+1023"),
}

# From here on 1 is lost beside a square, even in float64, and float32 can still hold that square.
_LARGE = 2.0**28


@floating
@has_own_gradient
def tan(x: Tensor, /) -> Tensor:
    # Near a pole the cosine needs a small relative error, which `sin(2x) / (2 sin(x))` has. Where
    # 2x would overflow, it comes from `sin(x - pole)`, whose subtraction is exact.
    info, pole, angle = np.finfo(x.dtype), _POLES[x.dtype], unsigned(x)
    huge, tiny = angle > float(info.max) / 2, angle < math.sqrt(info.eps) / 2
    sine, other = sin(angle), sin(angle + where(huge, -pole, angle))
    above = where(huge, sine * math.cos(pole) - other, other)
    below = where(huge, math.sin(pole), 2 * sine)
    return times_sign(sine * (where(tiny, 1, below) / where(tiny, 1, above)), x)


def _first_quadrant(ratio: Tensor, steep: Tensor) -> Tensor:
    """`atan(ratio)` for a `ratio` from 0 to 1, or `atan(1 / ratio)` where `steep` is true."""
    angle = fitted_odd(math.atan, ratio)
    return where(steep, math.pi / 2 - angle, angle)


@floating
@has_own_gradient
def atan(x: Tensor, /) -> Tensor:
    size = unsigned(x)
    steep = size > 1
    return times_sign(_first_quadrant(where(steep, 1, size) / where(steep, size, 1), steep), x)


def _ratio(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`min(a, b) / max(a, b)`, with 0 for two zeros and 1 for two infinities, and the maximum."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    both_infinite = isinf(small) & isinf(large)
    is_undefined = both_infinite | ((large == 0) & (small == 0))
    return where(both_infinite, 1, small) / where(is_undefined, 1, large), large


@elementwise(fractional=True)
@has_own_gradient
def atan2(x1: Tensor, x2: Tensor, /) -> Tensor:
    rise, run = unsigned(x1), unsigned(x2)
    angle = _first_quadrant(_ratio(rise, run)[0], run < rise)
    return times_sign(where(signbit(x2), math.pi - angle, angle), x1)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


def _angle_on_circle(rise: Tensor, run: Tensor) -> Tensor:
    steep = run < rise
    return _first_quadrant(where(steep, run, rise) / where(steep, rise, run), steep)


@floating
@has_own_gradient
def asin(x: Tensor, /) -> Tensor:
    return times_sign(_angle_on_circle(unsigned(x), _other_leg(x)), x)


@floating
@has_own_gradient
def acos(x: Tensor, /) -> Tensor:
    angle = _angle_on_circle(_other_leg(x), unsigned(x))
    return where(signbit(x), math.pi - angle, angle)


@elementwise(fractional=True)
@has_own_gradient
def hypot(x1: Tensor, x2: Tensor, /) -> Tensor:
    ratio, large = _ratio(magnitude(x1), magnitude(x2))
    return where(isinf(x1) | isinf(x2), math.inf, large * sqrt(1 + ratio * ratio))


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
