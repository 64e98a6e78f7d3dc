"""Operators that create tensors from attributes and shapes. Also Trilu."""

import math

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import Array, DType, is_float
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
    first, last, step = (values.known_item(_before_cast(x)) for x in (start, limit, delta))
    require(isinstance(step, Tensor) or step != 0, "its step is zero")
    is_whole = all(not isinstance(x, Tensor) and _is_whole(x) for x in (first, last, step))
    if is_whole and isinstance(step, int | float):
        first, last, step = (int(x) if isinstance(x, float) else x for x in (first, last, step))
        return lm.arange(first, last, step)
    if all(isinstance(x, int | float) for x in (first, last, step)):
        count = max(math.ceil((last - first) / step), 0)
    elif is_float(start.dtype):
        span = lm.astype(last, lm.float64) - first
        count = values.read_size(lm.clip(lm.ceil(span / step), 0, 2.0**62).astype(lm.int64))
    else:
        count = values.read_size(lm.maximum(-((first - lm.astype(last, lm.int64)) // step), 0))
    if not is_float(start.dtype):
        return lm.arange(count) * step + first
    dtype = lm.float64 if start.dtype == lm.float64 or stash_type != 1 else lm.float32
    return lm.arange(count).astype(dtype) * lm.astype(step, dtype) + lm.astype(first, dtype)


def _before_cast(value: Value) -> Value:
    """Undoes an exporter's cast of a size to a float, so that the size can stay symbolic."""
    node = value.node if isinstance(value, Tensor) else None
    is_cast_size = node and node.op == "cast" and node.inputs[0].dtype == lm.int64
    return Tensor(node.inputs[0]) if node and is_cast_size and is_float(node.dtype) else value


def _is_whole(x: Size) -> bool:
    return not isinstance(x, float) or x.is_integer()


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
