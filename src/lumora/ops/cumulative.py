"""Cumulative sums, products and extremes (prefix scans) in linear time, and `diff`."""

from typing import Any

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.index import ceil_div, high, least
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops.arithmetic import add, multiply
from lumora.ops.axes import as_axis, as_int, replace_axis
from lumora.ops.creation import arange, ones
from lumora.ops.lifting import scalar
from lumora.ops.logic import maximum, where
from lumora.ops.manipulation import concat
from lumora.ops.promotion import Operand, cast, compute_type, tensor
from lumora.ops.reductions import accumulator_type, reversed_order
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape
from lumora.ops.views import on_axis, pad_axis, slice_axis

_BLOCK = 16  # The work within a block is quadratic, and each level of blocks is a kernel.
_COMBINE = {"sum": add, "prod": multiply, "max": maximum}


def _prefix_scan(kind: str, x: Tensor, axis: int) -> Tensor:
    """A blocked prefix scan: the total within each block, combined with that of earlier blocks."""
    size, identity = x.shape[axis], dtypes.identity(kind, x.dtype)
    if high(size) <= _BLOCK:
        positions = on_axis(arange(size), axis, x.ndim)
        later = expand_dims(positions, 1) < positions
        terms = where(later, scalar(identity, x.dtype), expand_dims(x, axis))
        return Tensor(primitives.reduce(kind, terms.node, [axis + 1]))
    count = ceil_div(size, _BLOCK)
    padded = pad_axis(x, axis, 0, count * _BLOCK - size, identity)
    blocks = reshape(padded, replace_axis(x.shape, axis, count, _BLOCK))
    totals = _prefix_scan(kind, Tensor(primitives.reduce(kind, blocks.node, [axis + 1])), axis)
    earlier = slice_axis(pad_axis(totals, axis, 1, 0, identity), axis, 0, count)
    result = _COMBINE[kind](expand_dims(earlier, axis + 1), _prefix_scan(kind, blocks, axis + 1))
    return slice_axis(reshape(result, padded.shape), axis, 0, size)


def _product_in_order(x: Tensor, axis: int) -> Tensor:
    """Sequential, since a block's product could overflow where no prefix does: 0, 1, 2, ..."""
    rows, start = moveaxis(x, axis, 0), ones(replace_axis(x.shape, axis), x.dtype)
    _, products = scan(lambda total, row: (total * row, total * row), start, rows)
    return moveaxis(products, 0, axis)


def _accumulate(kind: str, x: Tensor, axis: int) -> Tensor:
    if x.size == 0:
        return x
    if x.dtype == dtypes.bool_:
        if kind == "prod":
            return ~_accumulate("max", ~x, axis)
        return cast(_prefix_scan("max", cast(x, dtypes.uint8), axis), x.dtype)
    wide = cast(x, compute_type(x.dtype))
    if kind == "prod" and wide.dtype in dtypes.FLOATS:
        return cast(_product_in_order(wide, axis), x.dtype)
    return cast(_prefix_scan(kind, wide, axis), x.dtype)


def _tensor_and_axis(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """`x` with at least one axis, and the axis to accumulate along."""
    x = tensor(name, x)
    x = x if x.ndim else reshape(x, 1)
    check(axis is not None or x.ndim == 1, f"{name}: needs an axis for the shape {x.shape}")
    return x, as_axis(name, axis or 0, x.ndim)


def _totals(kind: str, x: Operand, axis: int | None, dtype: Any, include_initial: bool) -> Tensor:
    name = f"cumulative_{kind}"
    x, axis = _tensor_and_axis(name, x, axis)
    totals = _accumulate(kind, cast(x, accumulator_type(name, x, dtype)), axis)
    initial = dtypes.identity(kind, totals.dtype)
    return pad_axis(totals, axis, 1, 0, initial) if include_initial else totals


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
    return _accumulate("max", *_tensor_and_axis("cumulative_max", x, axis))


def cumulative_min(x: Operand, /, *, axis: int | None = None) -> Tensor:
    """The smallest value so far, which is NaN from the first NaN on."""
    x, axis = _tensor_and_axis("cumulative_min", x, axis)
    return reversed_order(_accumulate("max", reversed_order(x), axis))


def diff(
    x: Operand, /, *, axis: int = -1, n: int = 1, prepend: Operand = None, append: Operand = None
) -> Tensor:
    """Differences between neighbours, taken `n` times. For booleans, whether they differ."""
    x = tensor("diff", x)
    axis = as_axis("diff", axis, x.ndim)
    check(as_int("diff", n) >= 0, f"diff: cannot take differences {n} times", DTypeError)
    parts = [tensor("diff", part) for part in (prepend, x, append) if part is not None]
    edge = replace_axis(x.shape, axis, 1)
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis)
    for _ in range(min(n, high(x.shape[axis]))):
        size = x.shape[axis]
        skipped = least(size, 1)  # A size that depends on data may be zero.
        before, after = (slice_axis(x, axis, start, size - skipped) for start in (0, skipped))
        x = after ^ before if x.dtype == dtypes.bool_ else after - before
    return x
