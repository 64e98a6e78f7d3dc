"""Reductions, and the softmax family."""

import math
from typing import Any

from lumora.graph import dtypes, primitives, require
from lumora.graph.dtypes import DType
from lumora.graph.index import count
from lumora.graph.tensor import Tensor
from lumora.ops.axes import Axes, as_axes
from lumora.ops.elementary import exp, log, sqrt
from lumora.ops.lifting import as_call, floating
from lumora.ops.logic import isinf, isnan, maximum, where
from lumora.ops.promotion import KINDS, Operand, as_dtype, as_type, cast, compute_type, tensor
from lumora.ops.shapes import reshape, squeeze
from lumora.ops.views import axis_or_flat, on_axis

_ACCUMULATOR_TYPES = {"b": dtypes.int64, "i": dtypes.int64, "u": dtypes.uint64}


def _reduce(kind: str, x: Tensor, axes: tuple[int, ...], keepdims: bool) -> Tensor:
    """The primitive, for any type. Booleans are reduced as bytes, so only by `max`."""
    inner = dtypes.uint8 if x.dtype == dtypes.bool_ else compute_type(x.dtype)
    node = primitives.reduce(kind, primitives.cast(x.node, inner), axes)
    result = cast(Tensor(node), x.dtype)
    if not keepdims:
        return result
    shape = tuple([1 if axis in axes else size for axis, size in enumerate(x.shape)])
    return Tensor(primitives.reshape(result.node, shape))


def accumulator_type(name: str, x: Tensor, dtype: Any) -> DType:
    """The type of a sum or a product of `x`: `dtype` if it is given, and 64 bits for integers."""
    default = _ACCUMULATOR_TYPES.get(KINDS[x.dtype], x.dtype)
    return default if dtype is None else as_dtype(name, dtype)


def _total(kind: str, x: Operand, axis: Axes, dtype: Any, keepdims: bool) -> Tensor:
    x = tensor(kind, x)
    dtype = accumulator_type(kind, x, dtype)
    if dtype == dtypes.bool_:
        return (any if kind == "sum" else all)(x, axis, keepdims=keepdims)
    return _reduce(kind, cast(x, dtype), as_axes(kind, axis, x.ndim), keepdims)


def sum(x: Operand, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    """Integers are summed in 64 bits, unless `dtype` says otherwise."""
    return _total("sum", x, axis, dtype, keepdims)


def prod(x: Operand, /, axis: Axes = None, *, dtype: Any = None, keepdims: bool = False) -> Tensor:
    return _total("prod", x, axis, dtype, keepdims)


def _nonempty_axes(name: str, x: Tensor, axis: Axes) -> tuple[int, ...]:
    axes = as_axes(name, axis, x.ndim)
    for i in axes:
        require(x.shape[i] - 1, f"{name}: axis {i} of {x.shape} is empty")
    return axes


def reversed_order(x: Tensor) -> Tensor:
    """An order-reversing map. Integers use `~`, since negation wraps at the lowest value."""
    return -x if KINDS[x.dtype] == "f" else ~x


def max(
    x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Operand = None
) -> Tensor:
    """NaN is the largest. As in NumPy, an axis may be empty if an `initial` value takes part."""
    return _largest("max", tensor("max", x), axis, keepdims, initial)


def min(
    x: Operand, /, axis: Axes = None, *, keepdims: bool = False, initial: Operand = None
) -> Tensor:
    """NaN is the smallest. As in NumPy, an axis may be empty if an `initial` value takes part."""
    x = tensor("min", x)
    flipped = reversed_order(cast(x, compute_type(x.dtype)))
    start = None if initial is None else reversed_order(as_type("min", initial, x.dtype))
    return cast(reversed_order(_largest("min", flipped, axis, keepdims, start)), x.dtype)


def _largest(name: str, x: Tensor, axis: Axes, keepdims: bool, initial: Operand) -> Tensor:
    if initial is None:
        return _reduce("max", x, _nonempty_axes(name, x, axis), keepdims)
    found = _reduce("max", x, as_axes(name, axis, x.ndim), keepdims)
    return maximum(found, as_type(name, initial, x.dtype))


def any(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x = as_type("any", x, dtypes.bool_)
    return _reduce("max", x, as_axes("any", axis, x.ndim), keepdims)


def all(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x = as_type("all", x, dtypes.bool_)
    return ~_reduce("max", ~x, as_axes("all", axis, x.ndim), keepdims)


def count_nonzero(x: Operand, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    x = as_type("count_nonzero", x, dtypes.bool_)
    return sum(x, as_axes("count_nonzero", axis, x.ndim), keepdims=keepdims)


@floating
def mean(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    axes = as_axes("mean", axis, x.ndim)
    return _reduce("sum", x, axes, keepdims) / count(x.shape[i] for i in axes)


@floating
def var(
    x: Tensor, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    """The squared deviations, summed and divided by their number less `correction`."""
    axes = as_axes("var", axis, x.ndim)
    deviation = x - mean(x, axes, keepdims=True)
    squares = _reduce("sum", deviation * deviation, axes, keepdims)
    number = count(x.shape[i] for i in axes)
    if isinstance(number, int) and not isinstance(correction, Tensor):
        return squares / (number - correction if number > correction else math.nan)
    freedom = as_type("var", number, x.dtype) - correction
    return squares / where(freedom > 0, freedom, math.nan)


@floating
def std(
    x: Tensor, /, axis: Axes = None, *, correction: float = 0, keepdims: bool = False
) -> Tensor:
    square = var(x, as_axes("std", axis, x.ndim), correction=correction, keepdims=keepdims)
    return as_call(("length",), sqrt(square), square)


def _argmax(name: str, given: Tensor, axis: int | None, keepdims: bool) -> Tensor:
    """`argmax`, from two maxima: that of the values, then that of the positions which reach it."""
    x, position = axis_or_flat(name, given, axis)
    axes, size = _nonempty_axes(name, x, position), x.shape[position]
    largest = _reduce("max", x, axes, keepdims=True)
    is_smaller = x < largest
    if KINDS[x.dtype] == "f":
        is_smaller = where(isnan(largest), ~isnan(x), is_smaller)
    # Counted from the end, the first hit is the largest, and the result is always a valid index.
    indices = on_axis(Tensor(primitives.arange(size)), position, x.ndim)
    first = (size - 1) - _reduce("max", where(is_smaller, 0, (size - 1) - indices), axes, keepdims)
    return reshape(first, (1,) * given.ndim) if keepdims and axis is None else first


def argmax(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest value. NaN counts as the largest."""
    x = tensor("argmax", x)
    return _argmax("argmax", cast(x, compute_type(x.dtype)), axis, keepdims)


def argmin(x: Operand, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest value. NaN counts as the smallest."""
    x = tensor("argmin", x)
    return _argmax("argmin", reversed_order(cast(x, compute_type(x.dtype))), axis, keepdims)


def _as_axis_call(name: str, axes: tuple[int, ...], result: Tensor, x: Tensor) -> Tensor:
    """Marks `result` for autodiff. Axes are counted from the end, so `vmap` leaves them right."""
    return as_call((name, tuple(axis - x.ndim for axis in axes)), result, x)


# The rewrite rules find the one-pass forms of these three from exactly these compositions.


@floating
def softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    axes = as_axes("softmax", axis, x.ndim)
    weights = exp(x - _reduce("max", x, axes, keepdims=True))
    return _as_axis_call("softmax", axes, weights / _reduce("sum", weights, axes, keepdims=True), x)


@floating
def log_softmax(x: Tensor, /, axis: Axes = -1) -> Tensor:
    axes = as_axes("log_softmax", axis, x.ndim)
    shifted = x - _reduce("max", x, axes, keepdims=True)
    result = shifted - log(_reduce("sum", exp(shifted), axes, keepdims=True))
    return _as_axis_call("log_softmax", axes, result, x)


@floating
def logsumexp(x: Tensor, /, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    axes = as_axes("logsumexp", axis, x.ndim)
    largest = _reduce("max", x, axes, keepdims=True)
    total = _reduce("sum", exp(x - largest), axes, keepdims=True)
    result = where(isinf(largest), largest, log(total) + largest)
    result = _as_axis_call("logsumexp", axes, result, x)
    return result if keepdims else squeeze(result, axes)
