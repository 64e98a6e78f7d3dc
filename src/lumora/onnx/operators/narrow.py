"""Between numbers and the bits of types that Lumora lacks: int4, float8 and the like."""

import math
from typing import Literal, TypeAlias

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import dtypes, values
from lumora.onnx.dtypes import NARROW, DType, is_float
from lumora.onnx.values import Narrow, Value, widened

Rounding: TypeAlias = Literal["up", "down", "nearest"]
_FRACTION, _BIAS = 23, 127  # Of float32.


def decoded(value: Value) -> Tensor:
    """Any tensor's numbers, in a type that Lumora computes in."""
    if getattr(value, "dtype", None) not in NARROW:
        return widened(value)
    codes = values.bits(value)
    if is_float(value.dtype):
        table = np.arange(256, dtype=np.uint8).view(value.dtype).astype(np.float32)
        return lm.take(table, codes, axis=0)
    limits = dtypes.limits(value.dtype)
    lowest, mask = int(limits.min), 2**limits.bits - 1
    return ((codes.astype(lm.int8) - lowest) & mask) + lowest


def encoded(x: Tensor, dtype: DType, saturate: int = 1, rounding: Rounding = "up") -> Value:
    """`x` cast to any type."""
    if dtype not in NARROW:
        return x.astype(dtype)
    if not is_float(dtype):
        codes = x.astype(lm.int64) & (2 ** dtypes.limits(dtype).bits - 1)
    elif dtypes.limits(dtype).nmant == 0:
        codes = _power_codes(x.astype(lm.float32), saturate, rounding)
    else:
        codes = _float_codes(x.astype(lm.float32), dtype, saturate)
    return Narrow(codes.astype(lm.uint8), dtype)


def _float_codes(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    def code(number: float) -> int:
        return int(np.array(number, np.float32).astype(dtype).view(np.uint8))

    limits = dtypes.limits(dtype)
    largest = float(limits.max)
    size = lm.minimum(lm.abs(x), 2 * largest)
    exponent = lm.maximum((lm.bitcast(size, lm.int32) >> _FRACTION) - _BIAS, limits.minexp)
    per_step = lm.bitcast((limits.nmant - exponent + _BIAS) << _FRACTION, lm.float32)
    # The count of steps includes the leading one, and so carries into the exponent by itself.
    steps = lm.round(size * per_step).astype(lm.int32)
    codes = ((exponent - limits.minexp) << limits.nmant) + steps
    codes = lm.where(codes > code(largest), code(largest if saturate else math.inf), codes)
    sign = 2 ** (limits.bits - 1)
    signed = lm.where(lm.bitcast(x, lm.int32) < 0, codes | sign, codes)
    if code(-0.0) == 0:  # The bits of a negative zero mean NaN.
        signed = lm.where(codes == 0, 0, signed)
    return lm.where(lm.isnan(x), code(math.nan), signed)


def _power_codes(x: Tensor, saturate: int, rounding: Rounding) -> Tensor:
    """float8e8m0, which is an exponent alone."""
    carry = {"up": 2**_FRACTION - 1, "nearest": 2 ** (_FRACTION - 1), "down": 0}[rounding]
    size, least, nan = lm.abs(x), 2.0**-_BIAS, 255
    codes = lm.where(size <= least, 0, (lm.bitcast(size, lm.int32) + carry) >> _FRACTION)
    codes = lm.minimum(codes, nan - 1) if saturate else lm.where(size < least, nan, codes)
    return lm.where(lm.isnan(x), nan, codes)
