"""Reductions and running totals."""

from collections.abc import Callable
from functools import partial
from typing import Any

import lumora as lm
from lumora.torch.aten.table import Site, at_least_1d, translates


def _axes(x: lm.Tensor, dim: Any) -> Any:
    """An empty list stands for all axes."""
    return None if dim is None or dim == [] or not x.ndim else dim


def _reduce(
    function: Callable[..., lm.Tensor], site: Site, x: Any, dim: Any = None, keepdim: bool = False
) -> lm.Tensor:
    return lm.reshape(function(site.operand(x), axis=_axes(x, dim)), site.shape)


def _position(
    function: Callable[..., lm.Tensor], site: Site, x: Any, dim: Any = None, keepdim: bool = False
) -> lm.Tensor:
    return lm.reshape(function(x, axis=_axes(x, dim)), site.shape)


def _extreme(name: str, site: Site, *args: Any) -> tuple[lm.Tensor, lm.Tensor]:
    return _reduce(getattr(lm, name), site, *args), _position(
        getattr(lm, f"arg{name}"), site, *args
    )


def _accumulate(function: Callable[..., lm.Tensor], site: Site, x: Any, dim: int) -> lm.Tensor:
    return lm.reshape(function(at_least_1d(site.operand(x)), axis=dim), site.shape)


def _running_extreme(name: str, site: Site, x: Any, dim: int) -> tuple[lm.Tensor, lm.Tensor]:
    """The index is that of the last element to reach the extreme."""
    x = at_least_1d(x)
    values = getattr(lm, f"cumulative_{name}")(x, axis=dim)
    positions = lm.reshape(lm.arange(x.shape[dim]), (-1, *[1] * (x.ndim - 1 - dim % x.ndim)))
    indices = lm.cumulative_max(lm.where((x == values) | lm.isnan(x), positions, 0), axis=dim)
    return lm.reshape(values, site.shape), lm.reshape(indices, site.shape)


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
    translates(f"arg{_name}")(partial(_position, getattr(lm, f"arg{_name}")))
    translates(f"{_name}.dim")(partial(_extreme, _name))
    translates(f"cum{_name}")(partial(_running_extreme, _name))
translates("cumsum")(partial(_accumulate, lm.cumulative_sum))
translates("cumprod")(partial(_accumulate, lm.cumulative_prod))


@translates("any any.dim any.dims")
def any_(site: Site, x: lm.Tensor, dim: Any = None, keepdim: bool = False) -> lm.Tensor:
    return lm.reshape(lm.any(x, axis=dim if x.ndim else None), site.shape)


@translates("var.correction")
def variance(
    site: Site, x: lm.Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False
) -> lm.Tensor:
    correction = 1 if correction is None else correction
    return _reduce(partial(lm.var, correction=correction), site, x, dim)


@translates("var_mean.correction")
def moments(site: Site, x: lm.Tensor, dim: Any = None, **settings: Any) -> list[lm.Tensor]:
    return [variance(site, x, dim, **settings), _reduce(lm.mean, site, x, dim)]


@translates("logcumsumexp")
def running_logsumexp(site: Site, x: lm.Tensor, dim: int) -> lm.Tensor:
    def step(total: lm.Tensor, row: lm.Tensor) -> tuple[lm.Tensor, lm.Tensor]:
        return (lm.logaddexp(total, row),) * 2

    rows = lm.moveaxis(at_least_1d(site.operand(x)), dim, 0)
    totals = lm.scan(step, lm.full(rows.shape[1:], -lm.inf, dtype=rows.dtype), rows)[1]
    return lm.reshape(lm.moveaxis(totals, 0, dim), site.shape)


@translates("_softmax")
def softmax(site: Site, x: lm.Tensor, dim: int, half_to_float: bool) -> lm.Tensor:
    return lm.softmax(site.operand(x), axis=_axes(x, dim))


@translates("_log_softmax")
def log_softmax(site: Site, x: lm.Tensor, dim: int, half_to_float: bool) -> lm.Tensor:
    return lm.log_softmax(site.operand(x), axis=_axes(x, dim))
