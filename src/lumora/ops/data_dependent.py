"""Functions whose result has a shape that depends on the values.

Each computes its result at the largest size that it can have, counts the part that is in use, and
takes that count as a size with `read_size`.
"""

from typing import NamedTuple

from lumora.graph import MAX_DATA_SIZE, dtypes
from lumora.graph.index import Affine, count, high
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.graph.tracing import scan
from lumora.ops import reductions
from lumora.ops.axes import as_shape, common_shape, replace_axis
from lumora.ops.creation import arange, zeros
from lumora.ops.cumulative import cumulative_sum
from lumora.ops.indexing import index_array, read_size, take
from lumora.ops.logic import where
from lumora.ops.promotion import Operand, as_type, cast, tensor
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape
from lumora.ops.sorting import argsort, searchsorted
from lumora.ops.views import axis_or_flat, pad_axis, slice_axis


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def nonzero(x: Operand, /) -> tuple[Tensor, ...]:
    """The coordinates of the elements that are not zero, in row-major order: a vector an axis."""
    mask = as_type("nonzero", x, dtypes.bool_)
    check(mask.ndim > 0, "nonzero: needs at least one axis")
    positions, coordinates = _true_positions(reshape(mask, mask.size)), []
    for size in mask.shape[:0:-1]:
        coordinates.append(positions if size == 0 else positions % size)
        positions = positions if size == 0 else positions // size
    return positions, *coordinates[::-1]


def _true_positions(mask: Tensor) -> Tensor:
    """Stream compaction: a true element's place is the number of true ones before it."""
    size = mask.shape[0]
    found = read_size(reductions.sum(mask), max=high(size))
    places = where(mask, cumulative_sum(mask, dtype=dtypes.int64) - 1, size)  # The last is spare.
    return slice_axis(zeros(size + 1, dtypes.int64).at[places].set(arange(size)), 0, 0, found)


def unique_all(x: Operand, /, *, axis: int | None = None) -> UniqueAll:
    """The distinct values in order, where each first occurs, which each element is, and counts.

    Each NaN is distinct. With an `axis`, whole slices along it are compared, first element first.
    """
    x = tensor("unique_all", x)
    rows = reshape(x, x.size) if axis is None else moveaxis(x, axis, 0)
    size = rows.shape[0]
    order = _row_order(rows)
    ordered = rows[order]
    earlier = ordered[where(arange(size) < 1, 0, arange(size) - 1)]
    differs = reductions.any(ordered != earlier, tuple(range(1, rows.ndim)))
    is_first = differs | (arange(size) < 1)
    starts = _true_positions(is_first)
    groups = cumulative_sum(is_first, dtype=dtypes.int64) - 1
    inverse = zeros(size, dtypes.int64).at[order].set(groups)
    ends = pad_axis(starts - size, 0, 0, 1, 0)[1:] + size
    if axis is None:
        return UniqueAll(ordered[starts], order[starts], reshape(inverse, x.shape), ends - starts)
    return UniqueAll(moveaxis(ordered[starts], 0, axis), order[starts], inverse, ends - starts)


def _row_order(rows: Tensor) -> Tensor:
    """A stable lexicographic order: sorted by each column in turn, the last one first."""
    if rows.ndim == 1:
        return argsort(rows)
    columns = reshape(rows, (rows.shape[0], count(rows.shape[1:]))).mT

    def refine(order: Tensor, column: Tensor) -> tuple[Tensor, None]:
        return order[argsort(column[order])], None

    return scan(refine, arange(rows.shape[0]), columns, reverse=True)[0]


def unique_counts(x: Operand, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Operand, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Operand, /) -> Tensor:
    return unique_all(x).values


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Repeat each element. `repeats` is one count, or a count for each."""
    x, axis = axis_or_flat("repeat", x, axis)
    size = x.shape[axis]
    if not isinstance(repeats, int | Affine):
        counts = cast(index_array("repeat", repeats), dtypes.int64)
        if counts.ndim > 1 or counts.size != 1:
            problem = f"repeat: cannot repeat {size} elements by counts of shape {counts.shape}"
            counts = broadcast_to(counts, common_shape([(size,), counts.shape], problem))
            return take(x, _repeated_positions(counts), axis)
        repeats = read_size(counts)
    (times,) = as_shape("repeat", [repeats])
    copies = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, times))
    return reshape(copies, replace_axis(x.shape, axis, size * times))


def _repeated_positions(counts: Tensor) -> Tensor:
    """Each position, as many times as its count. A bad count is reported in the total's place."""
    lowest, highest = reductions.min(counts, initial=0), reductions.max(counts, initial=0)
    total = where(highest > MAX_DATA_SIZE, highest, reductions.sum(counts))
    length = read_size(where(lowest < 0, lowest, total))
    return searchsorted(cumulative_sum(counts), arange(length), side="right")
