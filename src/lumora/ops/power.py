"""`pow`: by repeated squaring for small whole exponents, and otherwise by `exp2` and `log2`."""

import math

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.dtypes import DType
from lumora.graph.tensor import Tensor
from lumora.ops.arithmetic import floor
from lumora.ops.elementary import LOG2_E, exp2, log2, sqrt
from lumora.ops.floats import round
from lumora.ops.lifting import const_value, elementwise, has_own_gradient, scalar
from lumora.ops.logic import float_bits, isfinite, magnitude, where
from lumora.ops.polynomials import fitted
from lumora.ops.promotion import bitcast, cast

# The rounding error of repeated products grows with the exponent.
_MAX_UNROLLED_EXPONENT = 16


@elementwise("iuf")
def pow(x1: Tensor, x2: Tensor, /) -> Tensor:
    """`x1 ** x2`. Integers wrap.

    A negative integer exponent is an error if it is a constant. In a tensor it gives the quotient
    rounded toward zero, as in PyTorch.
    """
    exponent = const_value(x2)
    if x1.dtype not in dtypes.FLOATS:
        if exponent is None:
            return _integer_power(x1, x2)
        primitives.check(exponent >= 0, f"pow: cannot raise {x1.dtype} to {exponent}", DTypeError)
        return _repeated_product(x1, exponent)
    if exponent in (0.5, -0.5):
        root = where(x1 == -math.inf, math.inf, magnitude(sqrt(x1)))
        return root if exponent > 0 else 1 / root
    if exponent is not None and exponent.is_integer() and abs(exponent) <= _MAX_UNROLLED_EXPONENT:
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
    result, square = scalar(1, x.dtype), x
    for bit in range(np.iinfo(x.dtype).max.bit_length()):
        result = where((exponent & (1 << bit)) > 0, result * square, result)
        square = square * square
    if x.dtype.kind == "u":
        return result
    # For a base of 1 or -1 only the exponent's lowest bit matters, so the loop is already right.
    return where((exponent < 0) & ((x < -1) | (x > 1) | (x == 0)), 0, result)


@has_own_gradient
def _float_power(x: Tensor, y: Tensor) -> Tensor:
    size = magnitude(x)
    result = where((size == 1) | (y == 0), 1, exp2(_times_log2(y, size)))
    # The logarithm of the largest float rounds up, so its first power would overflow.
    result = where(y == 1, size, result)
    whole = floor(y) == y
    odd = whole & (floor(y * 0.5) < y * 0.5)
    result = where(odd & (float_bits(x) < 0), -result, result)
    return where((x < 0) & isfinite(x) & ~whole, math.nan, result)


def _upper_half(x: Tensor) -> Tensor:
    """The upper half of the significand of `x`. The product of two such halves is exact."""
    return bitcast(float_bits(x) & -(2 << np.finfo(x.dtype).nmant // 2), x.dtype)


def _power_of_two(n: Tensor, dtype: DType) -> Tensor:
    info = np.finfo(dtype)
    return bitcast((n + (info.maxexp - 1)) << info.nmant, dtype)


def _atanh_excess(square: float) -> float:
    """`(atanh(s) - s) / s**3`, as a function of `s * s`."""
    return sum(square**n / (2 * n + 3) for n in range(16))


def _times_log2(y: Tensor, x: Tensor) -> Tensor:
    """`y * log2(x)`, rounded once. `exp2` would magnify the logarithm's own error a hundredfold."""
    rough = log2(x)
    ordinary = magnitude(y * rough) < 2 * np.finfo(x.dtype).maxexp
    factor, base, estimate = where(ordinary, y, 0), where(ordinary, x, 1), where(ordinary, rough, 0)
    # The base is `2**whole * (1 + f)`, and `log(1 + f)` is `f - shortfall`.
    whole = round(estimate)
    places = -cast(whole, float_bits(x).dtype)
    half = places // 2  # Two factors, since one power of two could overflow.
    f = base * _power_of_two(half, x.dtype) * _power_of_two(places - half, x.dtype) - 1
    s = f / (2 + f)
    # `1 + f` is within a factor of sqrt(2) of 1, so `s * s` is below 0.03.
    shortfall = s * (f - 2 * (s * s) * fitted(_atanh_excess, s * s, 0, 0.03))
    # Taking log2(e) as 1 + 1/2 and a remainder lets the large terms cancel exactly.
    upper = _upper_half(estimate)
    lower = (whole - upper) + f + f * 0.5 + (f * (LOG2_E - 1.5) - shortfall * LOG2_E)
    leading = _upper_half(factor)
    product = leading * upper + ((factor - leading) * upper + factor * lower)
    return where(ordinary, product, y * rough)
