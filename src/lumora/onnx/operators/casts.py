"""Changes of type."""

import lumora as lm
from lumora.onnx import values
from lumora.onnx.dtypes import NARROW, DType
from lumora.onnx.operators.narrow import Rounding, decoded, encoded
from lumora.onnx.table import operator, require
from lumora.onnx.values import Value


@operator("Cast")
def cast(x: Value, *, to: DType, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    return x if x.dtype == to else encoded(decoded(x), to, saturate, round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: Rounding = "up") -> Value:
    result = cast(x, to=like.dtype, saturate=saturate, round_mode=round_mode)
    return values.folded(result) if values.is_known(x) else result


@operator("BitCast")
def bit_cast(x: Value, *, to: DType) -> Value:
    require(_width(x.dtype) == _width(to), f"cannot read {x.dtype} as {to}: their widths differ")
    bits = values.bits(x)
    bits = bits.astype(lm.uint8) if x.dtype == lm.bool else bits
    return values.typed(lm.bitcast(bits, lm.uint8 if to in (lm.bool, *NARROW) else to), to)


def _width(dtype: DType) -> int:
    if dtype not in NARROW:
        return 8 * dtype.itemsize
    return int(next(character for character in dtype.name if character.isdigit()))
