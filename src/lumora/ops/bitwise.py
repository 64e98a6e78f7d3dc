"""Operations on bits, made of `bitand` and arithmetic that wraps."""

from collections.abc import Callable

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.lifting import cast, const_value, elementwise, primitive, scalar
from lumora.ops.logic import logical_not, logical_or, logical_xor, where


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
    if (count := const_value(places)) is not None:
        check(count >= 0, f"{name}: cannot shift by {count} places", DTypeError)
        return shift(x, min(count, width))
    # A barrel shifter: one fixed shift for each bit of the count.
    shifted = x
    for bit in range(width.bit_length() - 1):
        shifted = where((places & (1 << bit)) > 0, shift(shifted, 1 << bit), shifted)
    return where((places >= 0) & (places < width), shifted, shift(x, width))
