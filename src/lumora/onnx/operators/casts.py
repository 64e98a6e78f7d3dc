"""Cast, CastLike and BitCast."""

import lumora as lm
from lumora.onnx import values
from lumora.onnx.dtypes import NARROW_DTYPES, DType, limits
from lumora.onnx.operators.narrow import Rounding, decode, encode
from lumora.onnx.table import operator, require
from lumora.onnx.values import Value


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
    return limits(dtype).bits if dtype in NARROW_DTYPES else 8 * dtype.itemsize
