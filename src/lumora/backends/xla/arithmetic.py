"""Lumora's elementwise primitives in StableHLO, with corrections where the two differ."""

import math

from lumora.backends.xla.stablehlo import Value
from lumora.graph import dtypes

_SAME = {"add": "add", "mul": "multiply", "bitand": "and", "sin": "sine", "sqrt": "sqrt"}
# For each float type: the integer type of its width, its mantissa's bits and its exponent's bias.
_FLOAT_FORMATS = {dtypes.float32: (dtypes.int32, 23, 127), dtypes.float64: (dtypes.int64, 52, 1023)}


def elementwise(op: str, operands: list[Value], dtype: dtypes.DType) -> Value:
    x, *others = operands
    match op:
        case "less":
            return x < others[0]
        case "select":
            return x.select(*others)
        case "bitcast":
            return x.bitcast(dtype)
        case "cast":
            return _cast(x, dtype)
        case "exp2":
            return _exp2(x)
        case "log2":
            return _log2(x)
        case "div":
            return _float_div(x, *others) if dtype.kind == "f" else _divmod(x, *others)[0]
        case "mod":
            return _float_mod(x, *others) if dtype.kind == "f" else _divmod(x, *others)[1]
    return x.apply(_SAME[op], *others)


def _cast(x: Value, dtype: dtypes.DType) -> Value:
    if dtype == dtypes.bool_:
        return x.differs(0)
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = x.cast(dtypes.int32)  # So that it wraps, where XLA would saturate.
    x = x.cast(dtype)
    # Without the barrier, XLA drops the rounding when a cast to half precision is widened again.
    return x.apply("optimization_barrier") if dtype in dtypes.HALVES else x


def _exp2(x: Value) -> Value:
    """Only the fraction goes through `exp`: the rounding error of `x * ln 2` grows with `x`."""
    integer, mantissa, bias = _FLOAT_FORMATS[x.dtype]
    clamped = x.like(-bias - mantissa - 3).apply("clamp", x, bias + 2)
    whole = clamped.apply("round_nearest_even")
    result = ((clamped - whole) * math.log(2)).apply("exponential")
    exponent = whole.cast(integer)
    half = exponent >> 1  # The power of two may be out of range, whereas its two factors are not.
    for part in (half, exponent - half):
        result *= ((part + bias) << mantissa).bitcast(x.dtype)
    return result


def _log2(x: Value) -> Value:
    """The exponent is taken out first, so that a power of two gives a whole number."""
    integer, mantissa, bias = _FLOAT_FORMATS[x.dtype]
    bits, bits_of_root_half = x.bitcast(integer), int((bias - 2 + 2**0.5) * 2**mantissa)
    exponent = (bits - bits_of_root_half) >> mantissa
    is_normal = (x >= 2.0 ** (1 - bias)) & (x < math.inf)
    exponent = is_normal.select(exponent, 0)
    near_one = (bits - (exponent << mantissa)).bitcast(x.dtype)
    return near_one.apply("log") * math.log2(math.e) + exponent.cast(x.dtype)


def _float_div(x: Value, divisor: Value) -> Value:
    """Barriers stop XLA from using a reciprocal or merging divisors, which could overflow."""
    divisor = x.like(divisor).apply("optimization_barrier")
    return x.apply("optimization_barrier").apply("divide", divisor)


def _needs_flooring(remainder: Value, divisor: Value) -> Value:
    """StableHLO's division truncates. That is not flooring where these two differ in sign."""
    return ((remainder < 0) ^ (divisor < 0)) & remainder.differs(0)


def _divmod(x: Value, divisor: Value) -> tuple[Value, Value]:
    """As Python's, but both results are zero for a divisor of zero."""
    quotient, remainder = x.apply("divide", divisor), x.apply("remainder", divisor)
    is_defined, needs_flooring = divisor.differs(0), _needs_flooring(remainder, divisor)
    quotient -= needs_flooring.cast(x.dtype)
    remainder = needs_flooring.select(remainder + divisor, remainder)
    return is_defined.select(quotient, 0), is_defined.select(remainder, 0)


def _float_mod(x: Value, divisor: Value) -> Value:
    """The result has the divisor's sign, even if it is zero."""
    remainder = x.apply("remainder", divisor)
    size = _needs_flooring(remainder, divisor).select(remainder + divisor, remainder).apply("abs")
    return (divisor < 0).select(size.apply("negate"), size)
