"""Powers."""

import math

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.tensor import Tensor
from lumora.ops.arithmetic import floor
from lumora.ops.elementary import exp2, log2, sqrt
from lumora.ops.lifting import elementwise, known, scalar
from lumora.ops.logic import float_bits, isfinite, magnitude, where

# The rounding error of repeated products grows with the exponent.
_MOST_PRODUCTS = 16


@elementwise("iuf")
def pow(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 ** x2`. Integers wrap, and take no negative exponent."""
    exponent = known(x2)
    if x1.dtype not in dtypes.FLOATS:
        if exponent is None:
            return _integer_power(x1, x2)
        primitives.check(exponent >= 0, f"pow: cannot raise {x1.dtype} to {exponent}", DTypeError)
        return _repeated_product(x1, exponent)
    if exponent in (0.5, -0.5):
        root = where(x1 == -math.inf, math.inf, magnitude(sqrt(x1)))
        return root if exponent > 0 else 1 / root
    if exponent is not None and exponent.is_integer() and abs(exponent) <= _MOST_PRODUCTS:
        return _repeated_product(1 / x1 if exponent < 0 else x1, abs(int(exponent)))
    return _float_power(x1, x2)


def _repeated_product(x: Tensor, exponent: int) -> Tensor:
    if exponent == 0:
        return Tensor(primitives.broadcast(primitives.constant(1, x.dtype), x.shape))
    if exponent == 1:
        return x
    even = _repeated_product(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _integer_power(x: Tensor, exponent: Tensor) -> Tensor:
    result = scalar(1, x.dtype)
    for bit in range(8 * x.dtype.itemsize - (x.dtype.kind == "i")):
        result, x = where((exponent & (1 << bit)) > 0, result * x, result), x * x
    return result


def _float_power(x: Tensor, y: Tensor) -> Tensor:
    size = magnitude(x)
    result = where((size == 1) | (y == 0), 1, exp2(y * log2(size)))
    whole = floor(y) == y
    odd = whole & (floor(y * 0.5) < y * 0.5)
    result = where(odd & (float_bits(x) < 0), -result, result)
    return where((x < 0) & isfinite(x) & ~whole, math.nan, result)
