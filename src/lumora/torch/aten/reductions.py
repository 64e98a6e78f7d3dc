"""Reductions, cumulative operations and softmax."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, at_least_1d, translates


def _axes(x: Tensor, dim: Any) -> Any:
    """PyTorch's `dim` as Lumora's `axis`. An empty list stands for all axes."""
    return None if dim is None or dim == [] or not x.ndim else dim


def _reduce(function: Any, op: AtenOp, x: Any, dim: Any = None, keepdim: bool = False) -> Tensor:
    return lm.reshape(function(op.operand(x), axis=_axes(x, dim)), op.shape)


def _arg_reduce(function: Any, op: AtenOp, x: Any, dim: Any = None, keepdim: Any = False) -> Tensor:
    """Unlike `_reduce`, it does not convert `x` to the result's dtype, which is that of indices."""
    return lm.reshape(function(x, axis=_axes(x, dim)), op.shape)


def _max_or_min(name: str, op: AtenOp, *args: Any) -> tuple[Tensor, Tensor]:
    values = _reduce(getattr(lm, name), op, *args)
    return values, _arg_reduce(getattr(lm, f"arg{name}"), op, *args)


def _cumulative(function: Callable[..., Tensor], op: AtenOp, x: Any, dim: int) -> Tensor:
    return lm.reshape(function(at_least_1d(op.operand(x)), axis=dim), op.shape)


def _cumulative_max_or_min(name: str, op: AtenOp, x: Any, dim: int) -> tuple[Tensor, Tensor]:
    """The index is that of the last element to reach the extreme."""
    x = at_least_1d(x)
    values = getattr(lm, f"cumulative_{name}")(x, axis=dim)
    positions = lm.reshape(lm.arange(x.shape[dim]), (-1, *[1] * (x.ndim - 1 - dim % x.ndim)))
    indices = lm.cumulative_max(lm.where((x == values) | lm.isnan(x), positions, 0), axis=dim)
    return lm.reshape(values, op.shape), lm.reshape(indices, op.shape)


_REDUCTIONS = {
    "sum sum.dim_IntList": lm.sum,
    "prod prod.dim_int": lm.prod,
    "mean mean.dim": lm.mean,
    "amax max": lm.max,
    "amin min": lm.min,
    "logsumexp": lm.logsumexp,
}
for _names, _function in _REDUCTIONS.items():
    translates(_names)(partial(_reduce, _function))
for _name in ("max", "min"):
    translates(f"arg{_name}")(partial(_arg_reduce, getattr(lm, f"arg{_name}")))
    translates(f"{_name}.dim")(partial(_max_or_min, _name))
    translates(f"cum{_name}")(partial(_cumulative_max_or_min, _name))
translates("cumsum")(partial(_cumulative, lm.cumulative_sum))
translates("cumprod")(partial(_cumulative, lm.cumulative_prod))


@translates("_is_all_true")
def all_(op: AtenOp, x: Tensor) -> Tensor:
    return lm.all(x)


@translates("any any.dim any.dims _is_any_true")
def any_(op: AtenOp, x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return lm.reshape(lm.any(x, axis=dim if x.ndim else None), op.shape)


@translates("var.correction")
def variance(
    op: AtenOp, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> Tensor:
    correction = 1 if correction is None else correction
    return _reduce(partial(lm.var, correction=correction), op, x, dim)


@translates("var_mean.correction")
def variance_and_mean(op: AtenOp, x: Tensor, dim: Any = None, **settings: Any) -> list[Tensor]:
    return [variance(op, x, dim, **settings), _reduce(lm.mean, op, x, dim)]


@translates("logcumsumexp")
def logcumsumexp(op: AtenOp, x: Tensor, dim: int) -> Tensor:
    def step(total: Tensor, row: Tensor) -> tuple[Tensor, Tensor]:
        total = lm.logaddexp(total, row)
        return total, total

    rows = lm.moveaxis(at_least_1d(op.operand(x)), dim, 0)
    totals = lm.scan(step, lm.full(rows.shape[1:], -lm.inf, dtype=rows.dtype), rows)[1]
    return lm.reshape(lm.moveaxis(totals, 0, dim), op.shape)


def _softmax(function: Any, op: AtenOp, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return function(op.operand(x), axis=_axes(x, dim))


translates("_softmax")(partial(_softmax, lm.softmax))
translates("_log_softmax")(partial(_softmax, lm.log_softmax))
