"""The elementwise primitives in StableHLO."""

import math

from lumora.backends.xla.module import Module, Value
from lumora.graph import dtypes
from lumora.graph.dtypes import DType

_SAME = {"add": "add", "mul": "multiply", "bitand": "and", "sin": "sine", "sqrt": "sqrt"}


def elementwise(m: Module, op: str, operands: list[Value], dtype: DType) -> Value:
    x = operands[0]
    match op:
        case "less":
            return m.compare("LT", *operands)
        case "select":
            return m.op("select", operands)
        case "bitcast":
            return m.op("bitcast_convert", operands, dtype=dtype)
        case "cast":
            return _cast(m, x, dtype)
        case "exp2":
            return _exp2(m, x)
        case "log2":
            return _log2(m, x)
        case "div":
            return m.op("divide", operands) if dtype.kind == "f" else _divided(m, *operands)[0]
        case "mod":
            return (
                _float_remainder(m, *operands) if dtype.kind == "f" else _divided(m, *operands)[1]
            )
    return m.op(_SAME[op], operands)


def hidden(m: Module, x: Value) -> Value:
    """XLA would otherwise merge constants, and drop a rounding that is followed by a widening."""
    return m.op("optimization_barrier", [x])


def _cast(m: Module, x: Value, dtype: DType) -> Value:
    if dtype == dtypes.bool_:
        return m.compare("NE", x, 0)
    if x.dtype.kind == "f" and dtype.kind in "iu" and dtype.itemsize < 4:
        x = m.cast(x, dtypes.int32)
    return hidden(m, m.cast(x, dtype)) if dtype in dtypes.HALVES else m.cast(x, dtype)


def _format(x: Value) -> tuple[DType, int, int]:
    """The integers of its width, the bits of its mantissa, and its exponent's bias."""
    return (dtypes.int32, 23, 127) if x.dtype == dtypes.float32 else (dtypes.int64, 52, 1023)


def _exp2(m: Module, x: Value) -> Value:
    """Multiplying all of `x` by ln 2 would magnify that product's rounding."""
    integer, mantissa, bias = _format(x)
    held = m.op("clamp", [m.like(-bias - mantissa - 3, x), x, m.like(bias + 2, x)])
    whole = m.op("round_nearest_even", [held])
    result = m.op(
        "exponential", [m.apply("multiply", m.apply("subtract", held, whole), math.log(2))]
    )
    exponent = m.cast(whole, integer)
    half = m.apply("shift_right_arithmetic", exponent, 1)
    for part in (half, m.apply("subtract", exponent, half)):
        bits = m.apply("shift_left", m.apply("add", part, bias), mantissa)
        result = m.apply("multiply", result, m.op("bitcast_convert", [bits], dtype=x.dtype))
    return result


def _log2(m: Module, x: Value) -> Value:
    """The exponent is taken out first, so that a power of two gives a whole number."""
    integer, mantissa, bias = _format(x)
    bits, least = (
        m.op("bitcast_convert", [x], dtype=integer),
        int((bias - 2 + 2**0.5) * 2**mantissa),
    )
    exponent = m.apply("shift_right_arithmetic", m.apply("subtract", bits, least), mantissa)
    is_normal = m.apply("and", m.compare("GE", x, 2.0 ** (1 - bias)), m.compare("LT", x, math.inf))
    exponent = m.select(is_normal, exponent, 0)
    rest = m.apply("subtract", bits, m.apply("shift_left", exponent, mantissa))
    natural = m.op("log", [m.op("bitcast_convert", [rest], dtype=x.dtype)])
    return m.apply(
        "add", m.apply("multiply", natural, math.log2(math.e)), m.cast(exponent, x.dtype)
    )


def _is_across(m: Module, rest: Value, by: Value) -> Value:
    differ = m.apply("xor", m.compare("LT", rest, 0), m.compare("LT", by, 0))
    return m.apply("and", differ, m.compare("NE", rest, 0))


def _divided(m: Module, x: Value, by: Value) -> tuple[Value, Value]:
    """Floored, and zeros for a divisor of zero."""
    quotient, rest, is_defined = (
        m.op("divide", [x, by]),
        m.op("remainder", [x, by]),
        m.compare("NE", by, 0),
    )
    is_across = _is_across(m, rest, by)
    quotient = m.apply("subtract", quotient, m.cast(is_across, x.dtype))
    rest = m.select(is_across, m.apply("add", rest, by), rest)
    return m.select(is_defined, quotient, 0), m.select(is_defined, rest, 0)


def _float_remainder(m: Module, x: Value, by: Value) -> Value:
    rest = m.op("remainder", [x, by])
    size = m.op("abs", [m.select(_is_across(m, rest, by), m.apply("add", rest, by), rest)])
    return m.select(m.compare("LT", by, 0), m.op("negate", [size]), size)
