"""The tangent, the inverse trigonometric functions, and `hypot`."""

import math

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.elementary import sin, sqrt
from lumora.ops.floats import signbit, times_sign
from lumora.ops.lifting import elementwise, floating, named
from lumora.ops.logic import isinf, magnitude, where
from lumora.ops.polynomials import fitted

# Of the floats that are too large to double, one that lies closest to a pole of the tangent.
_POLES = {
    dtypes.float32: float.fromhex("0x1.fc490ap+127"),
    dtypes.float64: float.fromhex("0x1.d528e8473ed3bp+1023"),
}


@floating
@named
def tan(x: Tensor, /) -> Tensor:
    # Near a pole the cosine must be right in proportion, as `sin(2x) / (2 sin(x))` is. Where 2x
    # would overflow, it comes from `sin(x - pole)`, whose subtraction is exact.
    info, pole, angle = np.finfo(x.dtype), _POLES[x.dtype], times_sign(x, x)
    huge, tiny = angle > float(info.max) / 2, angle < math.sqrt(info.eps) / 2
    sine, other = sin(angle), sin(angle + where(huge, -pole, angle))
    above = where(huge, sine * math.cos(pole) - other, other)
    below = where(huge, math.sin(pole), 2 * sine)
    return times_sign(sine * (where(tiny, 1, below) / where(tiny, 1, above)), x)


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def _first_quadrant(ratio: Tensor, steep: Tensor) -> Tensor:
    """The angle whose tangent, or whose cotangent if it is `steep`, is `ratio`, up to 1."""
    angle = ratio * fitted(_atan_over_x, ratio * ratio, 0, 1)
    return where(steep, math.pi / 2 - angle, angle)


@floating
@named
def atan(x: Tensor, /) -> Tensor:
    size = times_sign(x, x)
    steep = size > 1
    return times_sign(_first_quadrant(where(steep, 1, size) / where(steep, size, 1), steep), x)


def _ratio(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The smaller of two sizes over the larger, also for two zeros or infinities; the larger."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    endless = isinf(small) & isinf(large)
    return where(endless, 1, small) / where(
        endless | ((large == 0) & (small == 0)), 1, large
    ), large


@elementwise(fractional=True)
@named
def atan2(x1: Tensor, x2: Tensor, /) -> Tensor:
    rise, run = times_sign(x1, x1), times_sign(x2, x2)
    angle = _first_quadrant(_ratio(rise, run)[0], run < rise)
    return times_sign(where(signbit(x2), math.pi - angle, angle), x1)


def _other_leg(x: Tensor) -> Tensor:
    return sqrt((1 - x) * (1 + x))


def _angle_on_circle(rise: Tensor, run: Tensor) -> Tensor:
    steep = run < rise
    return _first_quadrant(where(steep, run, rise) / where(steep, rise, run), steep)


@floating
@named
def asin(x: Tensor, /) -> Tensor:
    return times_sign(_angle_on_circle(times_sign(x, x), _other_leg(x)), x)


@floating
@named
def acos(x: Tensor, /) -> Tensor:
    angle = _angle_on_circle(_other_leg(x), times_sign(x, x))
    return where(signbit(x), math.pi - angle, angle)


@elementwise(fractional=True)
@named
def hypot(x1: Tensor, x2: Tensor, /) -> Tensor:
    ratio, large = _ratio(magnitude(x1), magnitude(x2))
    return where(isinf(x1) | isinf(x2), math.inf, large * sqrt(1 + ratio * ratio))
