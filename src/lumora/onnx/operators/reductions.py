"""Reductions, scans along an axis, and the softmax family."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.dtypes import is_float
from lumora.onnx.operators.elementwise import divide
from lumora.onnx.operators.shapes import flatten
from lumora.onnx.table import along, axis_of, operator, part
from lumora.onnx.values import Ints, Total, Value, widened

Axes = tuple[int, ...]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return lm.sum(x, axis=axes, dtype=x.dtype, keepdims=True)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return lm.mean(x, axis=axes, keepdims=True)
    total = lm.sum(x, axis=axes, keepdims=True)
    return divide(total, lm.asarray(math.prod(x.shape[i] for i in axes), dtype=total.dtype))


def _extreme(largest: bool, x: Tensor, axes: Axes) -> Tensor:
    if all(x.shape[axis] != 0 for axis in axes):
        return (lm.max if largest else lm.min)(x, axis=axes, keepdims=True)
    ends: Any = (-math.inf, math.inf) if is_float(x.dtype) else (False, True)
    ends = (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max) if x.dtype.kind in "iu" else ends
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return lm.full(shape, ends[not largest], dtype=x.dtype)


def _log_of_sum(terms: Tensor, axes: Axes) -> Tensor:
    """A term of 1, which the exponentials of a softmax always have, must not swallow the rest."""
    is_one = terms == 1
    ones, rest = _sum(is_one.astype(terms.dtype), axes), _sum(lm.where(is_one, 0, terms), axes)
    return lm.where(ones > 0, lm.log1p(rest + (ones - 1)), lm.log(rest))


@operator("Log")
def logarithm(x: Value) -> Tensor:
    if isinstance(x, Total):
        return _log_of_sum(x.terms, x.axes).reshape(x.shape)
    return lm.log(widened(x))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    if x.shape[axis] == 0:
        return x
    shifted = x - lm.max(x, axis=axis, keepdims=True)
    return shifted - _log_of_sum(lm.exp(shifted), (axis,))


def _floated(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else x.astype(lm.float64)


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(lm.abs(x), axes),
    "ReduceL2": lambda x, axes: lm.sqrt(_sum(lm.square(_floated(x)), axes)),
    "ReduceLogSum": lambda x, axes: lm.log(_sum(_floated(x), axes)),
    "ReduceLogSumExp": lambda x, axes: lm.logsumexp(_floated(x), axis=axes, keepdims=True),
    "ReduceMax": partial(_extreme, True),
    "ReduceMean": _mean,
    "ReduceMin": partial(_extreme, False),
    "ReduceProd": lambda x, axes: lm.prod(x, axis=axes, dtype=x.dtype, keepdims=True),
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _reduce(
    function: Callable[[Tensor, Axes], Tensor],
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    reduced = _reduced_axes(x, axes, noop_with_empty_axes)
    result = function(x, reduced)
    return result if keepdims else lm.squeeze(result, reduced)


def _reduced_axes(x: Tensor, axes: Ints | None, may_be_none: int) -> Axes:
    given = axes or ([] if may_be_none else range(x.ndim))
    return tuple({axis_of(axis, x.ndim): None for axis in given})


@operator("ReduceSum")
def total(
    x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Value:
    terms = widened(x)
    reduced = _reduced_axes(terms, axes, noop_with_empty_axes)
    result = lm.sum(terms, axis=reduced, dtype=terms.dtype, keepdims=bool(keepdims))
    if values.is_known(x) or not is_float(x.dtype):
        return result
    return Total(result, x.dtype, terms, reduced)


def _locate(
    function: Callable[..., Tensor],
    x: Tensor,
    *,
    axis: int,
    keepdims: int,
    select_last_index: int = 0,
) -> Tensor:
    if not select_last_index:
        return function(x, axis=axis, keepdims=bool(keepdims))
    from_end = function(lm.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))
    return (x.shape[axis] - 1) - from_end


def _accumulate(
    function: Callable[..., Tensor], x: Tensor, axis: int, *, exclusive: int, reverse: int
) -> Tensor:
    x = lm.flip(x, axis=axis) if reverse else x
    totals = function(x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
    totals = part(totals, axis, slice(x.shape[axis]))
    return lm.flip(totals, axis=axis) if reverse else totals


@operator("TopK")
def top_k(x: Tensor, k: int, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, ...]:
    """The results are always sorted, which is one of the orders allowed without `sorted`."""
    return tuple(lm.top_k(x, k, axis=axis, largest=bool(largest)))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = along(lm.arange(x.shape[axis]), axis, x.ndim)
    return positions == lm.argmax(x, axis=axis, keepdims=True)


def _on_axis(function: Callable[..., Tensor], x: Tensor, *, axis: int) -> Tensor:
    return function(x, axis=axis_of(axis, x.ndim))


def _from_axis(function: Callable[..., Tensor], x: Tensor, *, axis: int) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    if axis_of(axis, x.ndim) == x.ndim - 1:
        return function(x, axis=-1)
    return function(flatten(x, axis=axis), axis=-1).reshape(x.shape)


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _reduction))
operator("ArgMax")(partial(_locate, lm.argmax))
operator("ArgMin")(partial(_locate, lm.argmin))
operator("CumSum")(partial(_accumulate, lm.cumulative_sum))
operator("CumProd")(partial(_accumulate, lm.cumulative_prod))
_SOFTMAXES: dict[str, Callable[..., Tensor]] = {
    "Softmax": lm.softmax,
    "LogSoftmax": _log_softmax,
    "Hardmax": _hardmax,
}
for _name, _softmax in _SOFTMAXES.items():
    operator(_name)(partial(_from_axis, _softmax))
    operator(_name, since=13)(partial(_on_axis, _softmax))
