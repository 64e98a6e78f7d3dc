"""Signs, rounding, and the neighbours of a float."""

import math

import numpy as np

from lumora.graph import dtypes
from lumora.graph.tensor import Tensor
from lumora.ops.arithmetic import floor
from lumora.ops.lifting import elementwise, has_own_gradient, scalar
from lumora.ops.logic import float_bits, isnan, magnitude, where
from lumora.ops.promotion import Operand, as_type, bitcast, cast, common_type, float_type, operand


@elementwise(fractional=True)
def signbit(x: Tensor, /) -> Tensor:
    return float_bits(x) < 0


def times_sign(value: Tensor, x: Tensor) -> Tensor:
    """`value`, negated where `x` has its sign bit. Unlike `sign`, it keeps the slope at 0."""
    return where(signbit(x), -value, value)


def unsigned(x: Tensor) -> Tensor:
    """`abs(x)`, but with a slope of 1 or -1 at the zeros, where that of `abs` is 0."""
    return times_sign(x, x)


@elementwise(fractional=True)
@has_own_gradient
def copysign(x1: Tensor, x2: Tensor, /) -> Tensor:
    size = magnitude(x1)
    # Arithmetic need not change the sign of a NaN, so that one is set in the bits.
    bits = float_bits(size)
    signed_nan = bitcast(bits + int(np.iinfo(bits.dtype).min), x1.dtype)
    return where(signbit(x2), where(isnan(size), signed_nan, -size), size)


@elementwise("iuf")
def sign(x: Tensor, /) -> Tensor:
    steps = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(isnan(x), x, steps) if x.dtype in dtypes.FLOATS else steps


@elementwise()
def ceil(x: Tensor, /) -> Tensor:
    return -floor(-x) if x.dtype in dtypes.FLOATS else x


@elementwise()
def trunc(x: Tensor, /) -> Tensor:
    return times_sign(floor(magnitude(x)), x) if x.dtype in dtypes.FLOATS else x


@elementwise()
@has_own_gradient
def round(x: Tensor, /) -> Tensor:
    """To the nearest whole number, with ties to even."""
    if x.dtype not in dtypes.FLOATS:
        return x
    size, large = magnitude(x), 2.0 ** np.finfo(x.dtype).nmant
    return where(size < large, times_sign((size + large) - large, x), x)


@elementwise("iuf")
@has_own_gradient
def fmod(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The remainder of a division that rounds toward zero. It has the sign of `x1`."""
    if x1.dtype in dtypes.FLOATS:
        return times_sign(unsigned(x1) % magnitude(x2), x1)
    rest = x1 % x2
    return where((rest != 0) & ((x1 < 0) ^ (x2 < 0)), rest - x2, rest)


def nextafter(x1: Operand, x2: Operand, /) -> Tensor:
    """The float next to `x1` on the side of `x2`."""
    dtype = float_type(common_type([operand("nextafter", x) for x in (x1, x2)]))
    x, goal = as_type("nextafter", x1, dtype), as_type("nextafter", x2, dtype)
    bits = bitcast(x, f"int{8 * dtype.itemsize}")
    rises = x < goal
    stepped = where(rises ^ (bits < 0), bits + 1, bits - 1)
    from_zero = where(rises, 1, scalar(np.iinfo(bits.dtype).min + 1, bits.dtype))
    moved = bitcast(where(x == 0, from_zero, stepped), dtype)
    return where(isnan(x) | isnan(goal), math.nan, where(x == goal, goal, moved))


@elementwise("iuf")
def real(x: Tensor, /) -> Tensor:
    return x


@elementwise("iuf")
def conj(x: Tensor, /) -> Tensor:
    return x


@elementwise("iuf")
def imag(x: Tensor, /) -> Tensor:
    """Zeros, as every type is real."""
    return where(False, x, 0)
