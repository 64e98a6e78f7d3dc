"""Reductions, cumulative sums and products, TopK and the softmax family."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.graph import low
from lumora.onnx import values
from lumora.onnx.dtypes import is_float
from lumora.onnx.operators.elementwise import divide
from lumora.onnx.operators.shapes import flatten
from lumora.onnx.table import along_axis, index_axis, normalise_axis, operator, to_float
from lumora.onnx.values import Ints, Size, SumResult, Value, upcast

Axes = tuple[int, ...]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return lm.sum(x, axis=axes, dtype=x.dtype, keepdims=True)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return lm.mean(x, axis=axes, keepdims=True)
    total = lm.sum(x, axis=axes, keepdims=True)
    return divide(total, lm.asarray(math.prod(x.shape[i] for i in axes), dtype=total.dtype))


def _max_or_min(function: Callable[..., Tensor], x: Tensor, axes: Axes) -> Tensor:
    """Over an empty axis, ONNX gives the identity of the reduction."""
    if all(low(x.shape[axis]) > 0 for axis in axes):
        return function(x, axis=axes, keepdims=True)
    lowest, highest = (-math.inf, math.inf) if is_float(x.dtype) else (False, True)
    if x.dtype.kind in "iu":
        lowest, highest = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return function(x, axis=axes, keepdims=True, initial=lowest if function is lm.max else highest)


def _log_of_sum(terms: Tensor, axes: Axes) -> Tensor:
    """`log(sum(terms))`, accurate where the sum is barely above 1.

    The exponentials of a softmax always include a 1, and adding it would round away much smaller
    terms.
    """
    is_one = terms == 1
    ones, rest = _sum(is_one.astype(terms.dtype), axes), _sum(lm.where(is_one, 0, terms), axes)
    return lm.where(ones > 0, lm.log1p(rest + (ones - 1)), lm.log(rest))


@operator("Log")
def logarithm(x: Value) -> Tensor:
    if isinstance(x, SumResult):
        return _log_of_sum(x.terms, x.axes).reshape(x.shape)
    return lm.log(upcast(x))


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Unlike in `lm.log_softmax`, a result near 0 keeps its relative accuracy."""
    shifted = x - _max_or_min(lm.max, x, (axis,))
    return shifted - _log_of_sum(lm.exp(shifted), (axis,))


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(lm.abs(x), axes),
    "ReduceL2": lambda x, axes: lm.sqrt(_sum(lm.square(to_float(x)), axes)),
    "ReduceLogSum": lambda x, axes: lm.log(_sum(to_float(x), axes)),
    "ReduceLogSumExp": lambda x, axes: lm.logsumexp(to_float(x), axis=axes, keepdims=True),
    "ReduceMax": partial(_max_or_min, lm.max),
    "ReduceMean": _mean,
    "ReduceMin": partial(_max_or_min, lm.min),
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


def _reduced_axes(x: Tensor, axes: Ints | None, noop_with_empty_axes: int) -> Axes:
    if not axes:
        return () if noop_with_empty_axes else tuple(range(x.ndim))
    return tuple(dict.fromkeys(normalise_axis(axis, x.ndim) for axis in axes))


@operator("ReduceSum")
def reduce_sum(
    x: Value, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
) -> Value:
    """The result remembers its terms, in case the next operator is `Log`."""
    terms = upcast(x)
    reduced = _reduced_axes(terms, axes, noop_with_empty_axes)
    result = lm.sum(terms, axis=reduced, dtype=terms.dtype, keepdims=bool(keepdims))
    if values.is_constant(x) or not is_float(x.dtype):
        return result
    return SumResult(result, x.dtype, terms, reduced)


def _arg_reduce(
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


def _cumulative(
    function: Callable[..., Tensor], x: Tensor, axis: int, *, exclusive: int, reverse: int
) -> Tensor:
    x = lm.flip(x, axis=axis) if reverse else x
    totals = function(x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
    totals = index_axis(totals, axis, slice(x.shape[axis]))
    return lm.flip(totals, axis=axis) if reverse else totals


@operator("TopK")
def top_k(x: Tensor, k: Size, *, axis: int, largest: int, sorted: int) -> tuple[Tensor, ...]:
    """The results are always sorted, which `sorted=0` allows too."""
    return tuple(lm.top_k(x, k, axis=axis, largest=bool(largest)))


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = along_axis(lm.arange(x.shape[axis]), axis, x.ndim)
    return positions == lm.argmax(x, axis=axis, keepdims=True)


def _softmax_on_axis(function: Callable[..., Tensor], x: Tensor, *, axis: int) -> Tensor:
    return function(x, axis=normalise_axis(axis, x.ndim))


def _softmax_from_axis(function: Callable[..., Tensor], x: Tensor, *, axis: int) -> Tensor:
    """Before opset 13, all the axes from `axis` on count as one."""
    if normalise_axis(axis, x.ndim) == x.ndim - 1:
        return function(x, axis=-1)
    return function(flatten(x, axis=axis), axis=-1).reshape(x.shape)


for _name, _reduction in _REDUCTIONS.items():
    operator(_name)(partial(_reduce, _reduction))
operator("ArgMax")(partial(_arg_reduce, lm.argmax))
operator("ArgMin")(partial(_arg_reduce, lm.argmin))
operator("CumSum")(partial(_cumulative, lm.cumulative_sum))
operator("CumProd")(partial(_cumulative, lm.cumulative_prod))
_SOFTMAXES: Any = {"Softmax": lm.softmax, "LogSoftmax": _log_softmax, "Hardmax": _hardmax}
for _name, _softmax in _SOFTMAXES.items():
    operator(_name)(partial(_softmax_from_axis, _softmax))
    operator(_name, since=13)(partial(_softmax_on_axis, _softmax))
