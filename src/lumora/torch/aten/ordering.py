"""Sorting, order statistics and binary search."""

from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, at_least_1d, translates


@translates("sort sort.stable")
def sort(
    op: AtenOp, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = None
) -> tuple[Tensor, Tensor]:
    indices = lm.argsort(at_least_1d(x), axis=dim, descending=descending)
    values = lm.take_along_axis(at_least_1d(x), indices, axis=dim)
    return lm.reshape(values, op.shape), lm.reshape(indices, op.shape)


@translates("topk")
def top_k(
    op: AtenOp, x: Tensor, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True
) -> list[Tensor]:
    found = lm.top_k(at_least_1d(x), k, axis=dim, largest=largest)
    return [lm.reshape(part, op.shape) for part in found]


@translates("searchsorted.Tensor searchsorted.Scalar")
def search_sorted(
    op: AtenOp, rows: Any, values: Any, *, right: bool = False, side: Any = None, sorter: Any = None
) -> Tensor:
    side = side or ("right" if right else "left")
    return lm.searchsorted(*op.promoted_operands(rows, values), side=side, sorter=sorter)


@translates("bucketize.Tensor bucketize.Scalar")
def bucketize(op: AtenOp, values: Any, boundaries: Tensor, *, right: bool = False) -> Tensor:
    values, boundaries = op.promoted_operands(values, boundaries)
    return lm.searchsorted(boundaries, values, side="right" if right else "left")


def _kth_smallest(op: AtenOp, x: Tensor, dim: int, rank: Any) -> list[Tensor]:
    """The value and the index of the element that sorts to position `rank`, counted from 0."""
    shape = [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
    index = lm.take_along_axis(lm.argsort(x, axis=dim), lm.broadcast_to(rank, shape), axis=dim)
    return [lm.reshape(y, op.shape) for y in (lm.take_along_axis(x, index, axis=dim), index)]


@translates("kthvalue")
def kthvalue(op: AtenOp, x: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    return _kth_smallest(op, at_least_1d(x), dim, k - 1)


@translates("median median.dim nanmedian nanmedian.dim")
def median(op: AtenOp, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of the two middle elements. A NaN, which sorts last, wins except in `nanmedian`."""
    x, axis = (lm.reshape(x, (x.size,)), 0) if dim is None else (at_least_1d(x), dim)
    non_nan_count = lm.sum(~lm.isnan(x), axis=axis, keepdims=True)
    rank = lm.maximum(non_nan_count - 1, 0) // 2
    if "nanmedian" not in str(op.node.target):
        rank = lm.where(non_nan_count < x.shape[axis], non_nan_count, rank)
    found = _kth_smallest(op, x, axis, rank)
    return found[0] if dim is None else found


@translates("mode")
def mode(op: AtenOp, x: Tensor, dim: int = -1, keepdim: bool = False) -> list[Tensor]:
    """The least of the most frequent values, and its last position."""
    x = at_least_1d(x)
    rows = lm.sort(lm.moveaxis(x, dim, -1), axis=-1)
    ends = lm.searchsorted(rows, rows, side="right")
    counts = lm.where(lm.isnan(rows), 1, ends - lm.searchsorted(rows, rows, side="left"))
    rank = lm.take_along_axis(ends, lm.argmax(counts, axis=-1, keepdims=True), axis=-1) - 1
    return _kth_smallest(op, x, dim, lm.moveaxis(rank, -1, dim))


@translates("nonzero_static")
def nonzero_static(op: AtenOp, x: Tensor, *, size: Any, fill_value: int = -1) -> Tensor:
    if 0 in (x.size, x.ndim):
        return lm.full(op.shape, fill_value)
    running_count = lm.cumulative_sum(lm.reshape(x != 0, (x.size,)))
    flat = rest = lm.searchsorted(running_count, lm.arange(size), side="right")
    coordinates: list[Tensor] = []
    for length in reversed(x.shape):
        rest, coordinates = rest // length, [rest % length, *coordinates]
    return lm.where((flat < x.size)[:, None], lm.stack(coordinates, axis=1), fill_value)
