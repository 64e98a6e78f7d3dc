"""Casts. Types that Lumora lacks, such as int4 and float8, are encoded as bits in a uint8."""

import math
from typing import Literal, TypeAlias

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import dtypes, values
from lumora.onnx.dtypes import NARROW_DTYPES, DType, is_float
from lumora.onnx.table import operator, require
from lumora.onnx.values import NarrowTensor, Value, upcast

Rounding: TypeAlias = Literal["up", "down", "nearest"]
_MANTISSA_BITS, _BIAS = 23, 127  # Those of float32.


@operator("Cast")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    return x if x.dtype == to else encode(decode(x), to, saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    result = cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)
    # Only the type of `like` matters, so the result is constant whenever `x` is.
    return values.try_fold(result) if values.is_constant(x) else result


@operator("BitCast")
def bit_cast(x: Value, *, to: DType) -> Value:
    require(_bit_width(x.dtype) == _bit_width(to), f"the widths of {x.dtype} and {to} differ")
    bits = values.raw_bits(x)
    bits = bits.astype(lm.uint8) if x.dtype == lm.bool else bits
    storage = lm.uint8 if to in (lm.bool, *NARROW_DTYPES) else to
    return values.with_dtype(lm.bitcast(bits, storage), to)


def _bit_width(dtype: DType) -> int:
    return dtypes.limits(dtype).bits if dtype in NARROW_DTYPES else 8 * dtype.itemsize


def decode(value: Value) -> Tensor:
    """The numbers in a value of any type, as a tensor to compute with."""
    if getattr(value, "dtype", None) not in NARROW_DTYPES:
        return upcast(value)
    codes = values.raw_bits(value)
    if is_float(value.dtype):
        table = np.arange(256, dtype=np.uint8).view(value.dtype).astype(np.float32)
        return lm.take(table, codes, axis=0)
    limits = dtypes.limits(value.dtype)  # Sign-extend the low bits.
    lowest, mask = int(limits.min), 2**limits.bits - 1
    return ((codes.astype(lm.int8) - lowest) & mask) + lowest


def encode(x: Tensor, dtype: DType, saturate: int = 1, rounding: Rounding = "up") -> Value:
    """Casts `x` to any type. With `saturate`, a float that overflows becomes the largest one."""
    if dtype not in NARROW_DTYPES:
        return x.astype(dtype)
    if not is_float(dtype):
        codes = x.astype(lm.int64) & (2 ** dtypes.limits(dtype).bits - 1)
    elif dtypes.limits(dtype).nmant == 0:
        codes = _encode_e8m0(x.astype(lm.float32), saturate, rounding)
    else:
        codes = _encode_float(x.astype(lm.float32), dtype, saturate)
    return NarrowTensor(codes.astype(lm.uint8), dtype)


def _encode_float(x: Tensor, dtype: DType, saturate: int) -> Tensor:
    """Rounds float32 to the nearest narrow float, ties to even, and gives its bits."""

    def code(number: float) -> int:
        return int(np.array(number, np.float32).astype(dtype).view(np.uint8))

    limits = dtypes.limits(dtype)
    largest = float(limits.max)
    magnitude = lm.minimum(lm.abs(x), 2 * largest)
    exponent = (lm.bitcast(magnitude, lm.int32) >> _MANTISSA_BITS) - _BIAS
    exponent = lm.maximum(exponent, limits.minexp)  # Subnormals share the smallest exponent.
    inverse_ulp = lm.bitcast((limits.nmant - exponent + _BIAS) << _MANTISSA_BITS, lm.float32)
    # The count of ulps includes the implicit leading 1, so rounding up carries into the exponent.
    ulps = lm.round(magnitude * inverse_ulp).astype(lm.int32)
    codes = ((exponent - limits.minexp) << limits.nmant) + ulps
    codes = lm.where(codes > code(largest), code(largest if saturate else math.inf), codes)
    sign = 2 ** (limits.bits - 1)
    signed = lm.where(lm.bitcast(x, lm.int32) < 0, codes | sign, codes)
    if code(-0.0) == 0:  # This type has no negative zero: those bits mean NaN.
        signed = lm.where(codes == 0, 0, signed)
    return lm.where(lm.isnan(x), code(math.nan), signed)


def _encode_e8m0(x: Tensor, saturate: int, rounding: Rounding) -> Tensor:
    """The bits of float8e8m0, which has only an exponent. Rounding is a carry into it."""
    carry = {"up": 2**_MANTISSA_BITS - 1, "nearest": 2 ** (_MANTISSA_BITS - 1), "down": 0}[rounding]
    magnitude, smallest, nan = lm.abs(x), 2.0**-_BIAS, 255
    exponent = (lm.bitcast(magnitude, lm.int32) + carry) >> _MANTISSA_BITS
    codes = lm.where(magnitude <= smallest, 0, exponent)
    codes = lm.minimum(codes, nan - 1) if saturate else lm.where(magnitude < smallest, nan, codes)
    return lm.where(lm.isnan(x), nan, codes)
