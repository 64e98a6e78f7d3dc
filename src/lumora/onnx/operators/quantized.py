"""Quantisation, dequantisation and quantised matrix products."""

from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx import dtypes, values
from lumora.onnx.dtypes import INT8_DTYPES, DType, dtype_from_code, is_float
from lumora.onnx.operators import int8
from lumora.onnx.operators.casts import decode, encode
from lumora.onnx.table import along_axis, index_axis, normalise_axis, operator, require
from lumora.onnx.values import DequantizedTensor, Value

# A float32 this large has no fraction, so adding it rounds to the nearest whole number.
_ROUNDER = 1.5 * 2**23


def _broadcast_parameter(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Shapes a per-tensor, per-axis or per-block scale or zero point to broadcast against `x`."""
    if parameter.size == 1:
        return parameter.reshape([1] * x.ndim)
    axis = normalise_axis(axis, x.ndim)
    if block_size:
        return index_axis(lm.repeat(parameter, block_size, axis=axis), axis, slice(x.shape[axis]))
    fits = parameter.shape == (x.shape[axis],)
    require(fits, f"a scale of shape {parameter.shape} does not fit axis {axis} of {x.shape}")
    return along_axis(parameter, axis, x.ndim)[(None,) * axis]


def _clip_to_range(x: Tensor, dtype: DType) -> Tensor:
    limits = dtypes.limits(dtype)
    return lm.clip(x, float(limits.min), float(limits.max))


def round_small(x: Tensor) -> Tensor:
    """`lm.round` in two additions. It is exact below 2**22, and larger numbers stay large."""
    return x + _ROUNDER - _ROUNDER


def requantize(total: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    """Scales an int32 sum, and quantises it to the type of the zero point."""
    steps = round_small(total.astype(lm.float32) * factor)
    return _clip_to_range(steps + zero.astype(lm.float32), zero.dtype).astype(zero.dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: Literal[0, 1, 10, 11, 16] = 0,
    saturate: int = 1,
) -> Value:
    default_dtype = lm.uint8 if output_dtype is None else output_dtype
    dtype = default_dtype if zero is None else zero.dtype
    require(output_dtype is None or output_dtype == dtype, f"its zero point is not {output_dtype}")
    division_dtype = dtype_from_code(precision) if precision else scale.dtype
    if not is_float(division_dtype) or division_dtype.itemsize == 1:
        division_dtype = lm.float32
    divisor = _broadcast_parameter(decode(scale), x, axis, block_size)
    steps = decode(x.astype(division_dtype) / divisor.astype(division_dtype))
    steps = steps if is_float(dtype) else lm.round(steps)
    if zero is not None:
        steps = steps + _broadcast_parameter(decode(zero), x, axis, block_size).astype(steps.dtype)
    return encode(steps if is_float(dtype) else _clip_to_range(steps, dtype), dtype, saturate)


@operator("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Value:
    codes = decode(x)
    dtype = scale.dtype if output_dtype is None else output_dtype
    factor = _broadcast_parameter(decode(scale), codes, axis, block_size)
    offset = lm.zeros((), codes.dtype) if zero is None else decode(zero)
    offset = _broadcast_parameter(offset, codes, axis, block_size)
    result = DequantizedTensor(codes, dtype, offset, factor)
    return result if codes.dtype in INT8_DTYPES else values.as_tensor(result)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # One pass over `x` and `-x` finds both ends, of each row first so that threads can share it.
    rows, signs = x.reshape(x.shape or (1,)), (2 * lm.arange(2) - 1).astype(x.dtype)
    ends = lm.max(rows[..., None, :] * signs[:, None], axis=-1)
    ends = lm.maximum(lm.max(ends, axis=tuple(range(ends.ndim - 1))), 0)
    low, high = -ends[0], ends[1]
    scale = lm.where(low == high, 1, (high - low) / 255)
    zero = lm.round(_clip_to_range(-low / scale, lm.uint8))
    codes = _clip_to_range(round_small(x / scale) + zero, lm.uint8)
    return codes.astype(lm.uint8), scale, zero.astype(lm.uint8)


def _per_row(parameter: Tensor) -> Tensor:
    """Shapes a left operand's scale or zero point, which is per tensor or per row."""
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    zero = lm.zeros((), lm.int32)
    a_zero = zero if a_zero is None else _per_row(a_zero)
    return int8.matmul(a, a_zero, b, zero if b_zero is None else b_zero)


@operator("QLinearMatMul")
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    factor = _per_row(a_scale) * b_scale / _per_row(y_scale)
    factor = factor.reshape(()) if factor.size == 1 else factor
    return requantize(integer_matmul(a, b, a_zero, b_zero), factor, _per_row(y_zero))
