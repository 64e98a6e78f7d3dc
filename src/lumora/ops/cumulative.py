"""Running totals along an axis, in linear time, and the differences that undo them."""

from typing import Any

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.index import ceil_div, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.arithmetic import add, multiply
from lumora.ops.axes import as_axis, as_int, replaced
from lumora.ops.creation import arange, ones
from lumora.ops.joining import concat
from lumora.ops.lifting import cast, scalar
from lumora.ops.logic import maximum, where
from lumora.ops.padding import pad_axis
from lumora.ops.promotion import Operand, carried, tensor
from lumora.ops.reductions import reversed_order, total_type
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape, span

_BLOCK = 16
_COMBINE = {"sum": add, "prod": multiply, "max": maximum}


def _running(kind: str, x: Tensor, axis: int) -> Tensor:
    """Each element's total within its block, combined with the running total of earlier blocks."""
    size, identity = x.shape[axis], dtypes.identity(kind, x.dtype)
    if high(size) <= _BLOCK:
        positions = reshape(arange(size), (size, *[1] * (x.ndim - axis - 1)))
        later = expand_dims(positions, 1) < positions
        terms = where(later, scalar(identity, x.dtype), expand_dims(x, axis))
        return Tensor(primitives.reduce(kind, terms.node, [axis + 1]))
    count = ceil_div(size, _BLOCK)
    padded = pad_axis(x, axis, 0, count * _BLOCK - size, identity)
    blocks = reshape(padded, replaced(x.shape, axis, count, _BLOCK))
    totals = _running(kind, Tensor(primitives.reduce(kind, blocks.node, [axis + 1])), axis)
    earlier = span(pad_axis(totals, axis, 1, 0, identity), axis, 0, count)
    result = _COMBINE[kind](expand_dims(earlier, axis + 1), _running(kind, blocks, axis + 1))
    return span(reshape(result, padded.shape), axis, 0, size)


def _product_in_order(x: Tensor, axis: int) -> Tensor:
    """A block's own product may overflow where no running one does, as in 0, 1, 2, 3, ..."""
    rows = moveaxis(x, axis, 0)
    _, products = scan(lambda total, row: (total * row,) * 2, ones(rows.shape[1:], x.dtype), rows)
    return moveaxis(products, 0, axis)


def _accumulate(kind: str, x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    if x.dtype == dtypes.bool_:
        if kind == "prod":
            return ~_accumulate("max", ~x, axis)
        return cast(_running("max", cast(x, dtypes.uint8), axis), x.dtype)
    wide = cast(x, carried(x.dtype))
    in_order = kind == "prod" and wide.dtype in dtypes.FLOATS
    return cast(_product_in_order(wide, axis) if in_order else _running(kind, wide, axis), x.dtype)


def _located(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    x = tensor(name, x)
    x = x if x.ndim else reshape(x, 1)
    check(axis is not None or x.ndim == 1, f"{name}: needs an axis for the shape {x.shape}")
    return x, as_axis(name, axis or 0, x.ndim)


def _totals(kind: str, x: Operand, axis: int | None, dtype: Any, include_initial: bool) -> Tensor:
    name = f"cumulative_{kind}"
    x, axis = _located(name, x, axis)
    totals = _accumulate(kind, cast(x, total_type(name, x, dtype)), axis)
    return pad_axis(totals, axis, int(include_initial), 0, kind == "prod")


def cumulative_sum(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """Its rounding error grows with the logarithm of the length."""
    return _totals("sum", x, axis, dtype, include_initial)


def cumulative_prod(
    x: Operand, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    return _totals("prod", x, axis, dtype, include_initial)


def cumulative_max(x: Operand, /, *, axis: int | None = None) -> Tensor:
    """The largest value so far, which is NaN from the first NaN on."""
    return _accumulate("max", *_located("cumulative_max", x, axis))


def cumulative_min(x: Operand, /, *, axis: int | None = None) -> Tensor:
    """The smallest value so far, which is NaN from the first NaN on."""
    x, axis = _located("cumulative_min", x, axis)
    return reversed_order(_accumulate("max", reversed_order(x), axis))


def diff(
    x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None
) -> Tensor:
    """Differences between neighbours, taken `n` times. For truth values, whether they differ."""
    x = tensor("diff", x)
    axis = as_axis("diff", axis, x.ndim)
    check(as_int("diff", n) >= 0, f"diff: cannot take differences {n} times", DTypeError)
    parts = [tensor("diff", part) for part in (prepend, x, append) if part is not None]
    edge = replaced(x.shape, axis, 1)
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, high(x.shape[axis]))):
        before, after = (span(x, axis, start, x.shape[axis] - 1) for start in (0, 1))
        x = after ^ before if x.dtype == dtypes.bool_ else after - before
    return x
