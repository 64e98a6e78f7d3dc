"""Operators that create tensors from attributes and shapes. Also Trilu and Dropout."""

import math

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import Array, DType, UnsupportedError, is_float
from lumora.onnx.table import normalise_axis, operator, require
from lumora.onnx.values import Size, Sizes, Value


@operator("Constant")
def constant(
    *,
    value: Array | None = None,
    sparse_value: Array | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Array:
    given = [x for x in (value, sparse_value) if x is not None]
    given += [np.array(x, np.float32) for x in (value_float, value_floats) if x is not None]
    given += [np.array(x, np.int64) for x in (value_int, value_ints) if x is not None]
    require(len(given) == 1, f"needs one value, not {len(given)}")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Sizes, *, value: Array | None = None) -> Value:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return values.with_dtype(lm.broadcast_to(values.raw_bits(fill), shape), fill.dtype)


@operator("EyeLike")
def eye_like(x: Value, *, k: int, dtype: DType | None = None) -> Tensor:
    rows, columns = x.shape
    return lm.eye(rows, columns, k=k, dtype=x.dtype if dtype is None else dtype)


@operator("Range")
def arange(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Tensor:
    step = values.as_number(delta)
    require(step != 0, "its step is zero")
    if not is_float(start.dtype):
        return lm.arange(values.as_size(start), values.as_size(limit), step)
    first = values.as_number(start)
    count = max(math.ceil((values.as_number(limit) - first) / step), 0)
    needs_float64 = start.dtype == lm.float64 or stash_type != 1
    return lm.arange(count).astype(lm.float64 if needs_float64 else lm.float32) * step + first


@operator("OneHot")
def one_hot(indices: Tensor, depth: Size, off_and_on: Tensor, *, axis: int) -> Tensor:
    require(off_and_on.size == 2, f"needs an off and an on value, not the shape {off_and_on.shape}")
    depth, indices = int(depth) if isinstance(depth, float) else depth, indices.astype(lm.int64)
    is_hot = lm.one_hot(lm.where(indices < 0, indices + depth, indices), depth, dtype=lm.bool)
    off, on = off_and_on.reshape(2)
    return lm.where(lm.moveaxis(is_hot, -1, normalise_axis(axis, is_hot.ndim)), on, off)


@operator("Trilu")
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int) -> Tensor:
    """`k` may be data here, which `lm.triu` and `lm.tril` do not allow."""
    rows, columns = x.shape[-2:]
    row, column = lm.arange(rows)[:, None], lm.arange(columns)
    diagonal = row if k is None else row + k.reshape(())
    return lm.where(column < diagonal if upper else diagonal < column, lm.zeros((), x.dtype), x)


@operator("Dropout")
def dropout(
    x: Value, ratio: Value = None, training: Value = None, *, seed: int = 0
) -> tuple[Value, Tensor]:
    """Outside training it is the identity, so the seed has no effect."""
    is_training = training is not None and values.as_number(training)
    if is_training and (ratio is None or values.as_number(ratio)):
        raise UnsupportedError("training_mode is not supported, as it draws random numbers")
    return x, lm.ones(x.shape, lm.bool)
