"""The arithmetic operators, and the bitwise ones, which are made of `bitand` and arithmetic."""

from collections.abc import Callable

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops import lifting
from lumora.ops.lifting import elementwise, floating, has_own_gradient, primitive, scalar
from lumora.ops.logic import logical_and, logical_not, logical_or, logical_xor, magnitude, where
from lumora.ops.promotion import cast


@elementwise()
def add(x1: Tensor, x2: Tensor, /) -> Tensor:
    return logical_or(x1, x2) if x1.dtype == dtypes.bool_ else primitive("add", x1, x2)


@elementwise()
def multiply(x1: Tensor, x2: Tensor, /) -> Tensor:
    return logical_and(x1, x2) if x1.dtype == dtypes.bool_ else primitive("mul", x1, x2)


@elementwise("iuf")
def positive(x: Tensor, /) -> Tensor:
    return x


@elementwise("iuf")
def negative(x: Tensor, /) -> Tensor:
    return primitive("mul", x, scalar(-1, x.dtype))


@elementwise("iuf")
def subtract(x1: Tensor, x2: Tensor, /) -> Tensor:
    return primitive("add", x1, primitive("mul", x2, scalar(-1, x2.dtype)))


@elementwise(fractional=True)
def divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    return primitive("div", x1, x2)


@elementwise("iuf")
def remainder(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The remainder of `floor_divide`. It has the sign of `x2`."""
    return primitive("mod", x1, x2)


@elementwise("iuf")
@has_own_gradient
def floor_divide(x1: Tensor, x2: Tensor, /) -> Tensor:
    """The quotient rounded down. For integers, `x // 0` is 0. Floats follow NumPy."""
    quotient = primitive("div", x1, x2)
    if x1.dtype not in dtypes.FLOATS:
        return quotient
    # The rounded quotient can cross a whole number (1 // 0.1 is 9), but the remainder is exact.
    size, step = magnitude(x1), magnitude(x2)
    rest = size % step
    estimate = (size - rest) / step
    whole = floor(estimate)
    whole = where(estimate - whole > 0.5, whole + 1, whole)
    whole = where((x1 < 0) == (x2 < 0), whole, where(rest > 0, -whole - 1, -whole))
    whole = where(whole == 0, quotient * 0, whole)
    return where(step == 0, quotient, whole)


@elementwise()
@has_own_gradient
def floor(x: Tensor, /) -> Tensor:
    if x.dtype not in dtypes.FLOATS:
        return x
    # From `large` on every float is whole, so adding it rounds the fraction away.
    large = scalar(2.0 ** np.finfo(x.dtype).nmant, x.dtype)
    offset = where(x < 0, -large, large)
    nearest, size = (x + offset) - offset, magnitude(x)
    return where((size > 0) & (size < large), where(x < nearest, nearest - 1, nearest), x)


@elementwise()
def abs(x: Tensor, /) -> Tensor:
    if x.dtype in dtypes.FLOATS:
        return magnitude(x)
    return where(x < 0, -x, x) if x.dtype.kind == "i" else x


@elementwise("iuf")
def square(x: Tensor, /) -> Tensor:
    return primitive("mul", x, x)


@floating
def reciprocal(x: Tensor, /) -> Tensor:
    return 1 / x


@elementwise("biu")
def bitwise_and(x1: Tensor, x2: Tensor, /) -> Tensor:
    return primitive("bitand", x1, x2)


@elementwise("biu")
def bitwise_or(x1: Tensor, x2: Tensor, /) -> Tensor:
    return logical_or(x1, x2) if x1.dtype == dtypes.bool_ else x1 + x2 - (x1 & x2)


@elementwise("biu")
def bitwise_xor(x1: Tensor, x2: Tensor, /) -> Tensor:
    if x1.dtype == dtypes.bool_:
        return logical_xor(x1, x2)
    return x1 + x2 + (x1 & x2) * scalar(-2, x1.dtype)


@elementwise("biu")
def bitwise_invert(x: Tensor, /) -> Tensor:
    return logical_not(x) if x.dtype == dtypes.bool_ else -x + scalar(-1, x.dtype)


@elementwise("iu")
def bitwise_left_shift(x1: Tensor, x2: Tensor, /) -> Tensor:
    return _shift("bitwise_left_shift", _left, x1, x2)


@elementwise("iu")
def bitwise_right_shift(x1: Tensor, x2: Tensor, /) -> Tensor:
    """Signed integers keep their sign."""
    return _shift("bitwise_right_shift", _right, x1, x2)


def _left(x: Tensor, places: int) -> Tensor:
    return x * scalar(1 << places, x.dtype)


def _right(x: Tensor, places: int) -> Tensor:
    if 1 << places <= np.iinfo(x.dtype).max:
        return x // (1 << places)
    return -cast(x < 0, x.dtype)  # The divisor does not fit the type, and only the sign is left.


def _shift(name: str, shift: Callable[[Tensor, int], Tensor], x: Tensor, places: Tensor) -> Tensor:
    width = 8 * x.dtype.itemsize
    if (count := lifting.const_value(places)) is not None:
        check(count >= 0, f"{name}: cannot shift by {count} places", DTypeError)
        return shift(x, min(count, width))
    # A barrel shifter: one fixed shift for each bit of the count.
    shifted = x
    for bit in range(width.bit_length() - 1):
        shifted = where((places & (1 << bit)) > 0, shift(shifted, 1 << bit), shifted)
    return where((places >= 0) & (places < width), shifted, shift(x, width))
