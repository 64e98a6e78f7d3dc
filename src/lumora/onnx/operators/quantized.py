"""Quantising, dequantising, and products of codes."""

from typing import Literal

import lumora as lm
from lumora import Tensor
from lumora.onnx import dtypes, values
from lumora.onnx.dtypes import BYTES, DType, from_code, is_float
from lumora.onnx.operators import integer
from lumora.onnx.operators.narrow import decoded, encoded
from lumora.onnx.table import along, axis_of, operator, part, require
from lumora.onnx.values import Dequantized, Value


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for all of `x`, each index of `axis`, or blocks, at `x`'s rank."""
    if parameter.size == 1:
        return parameter.reshape([1] * x.ndim)
    axis = axis_of(axis, x.ndim)
    if block_size:
        return part(lm.repeat(parameter, block_size, axis=axis), axis, slice(x.shape[axis]))
    fits = parameter.shape == (x.shape[axis],)
    require(fits, f"a scale of shape {parameter.shape} does not fit axis {axis} of {x.shape}")
    return along(parameter, axis, x.ndim)[(None,) * axis]


def _saturated(x: Tensor, dtype: DType) -> Tensor:
    limits = dtypes.limits(dtype)
    return lm.clip(x, float(limits.min), float(limits.max))


def requantized(total: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    steps = lm.round(total.astype(lm.float32) * factor)
    return _saturated(steps + zero.astype(lm.float32), zero.dtype).astype(zero.dtype)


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
    dtype = zero.dtype if zero is not None else lm.uint8 if output_dtype is None else output_dtype
    require(output_dtype is None or output_dtype == dtype, f"its zero point is no {output_dtype}")
    inner = from_code(precision) if precision else scale.dtype
    inner = inner if is_float(inner) and inner.itemsize > 1 else lm.float32
    divisor = _spread(decoded(scale), x, axis, block_size)
    steps = decoded(x.astype(inner) / divisor.astype(inner))
    steps = steps if is_float(dtype) else lm.round(steps)
    if zero is not None:
        steps = steps + _spread(decoded(zero), x, axis, block_size).astype(steps.dtype)
    return encoded(steps if is_float(dtype) else _saturated(steps, dtype), dtype, saturate)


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
    codes = decoded(x)
    dtype = scale.dtype if output_dtype is None else output_dtype
    factor = _spread(decoded(scale), codes, axis, block_size)
    offset = lm.zeros((), codes.dtype) if zero is None else decoded(zero)
    parts = Dequantized(codes, _spread(offset, codes, axis, block_size), factor, dtype)
    return parts if codes.dtype in BYTES else values.tensor(parts)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = lm.minimum(lm.min(x), 0), lm.maximum(lm.max(x), 0)
    scale = lm.where(low == high, 1, (high - low) / 255)
    zero = lm.round(_saturated(-low / scale, lm.uint8))
    codes = _saturated(lm.round(x / scale) + zero, lm.uint8)
    return codes.astype(lm.uint8), scale, zero.astype(lm.uint8)


def _by_row(parameter: Tensor) -> Tensor:
    if parameter.size == 1:
        return parameter.reshape(())
    return parameter[:, None] if parameter.ndim == 1 else parameter


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    none = lm.zeros((), lm.int32)
    a_zero = none if a_zero is None else _by_row(a_zero)
    return integer.matmul(a, a_zero, b, none if b_zero is None else b_zero)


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
    factor = _by_row(a_scale) * b_scale / _by_row(y_scale)
    factor = factor.reshape(()) if factor.size == 1 else factor
    return requantized(integer_matmul(a, b, a_zero, b_zero), factor, _by_row(y_zero))
