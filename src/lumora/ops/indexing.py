"""Reading by index, with NumPy's rules: `x[...]`, `take` and `take_along_axis`."""

import numbers
from typing import Any, NamedTuple

from lumora.errors import BoundsError, DTypeError
from lumora.graph import (
    Node,
    data_sizes,
    depends_on_data,
    dtypes,
    greatest,
    least,
    primitives,
    require,
)
from lumora.graph.data_sizes import MAX_DATA_SIZE
from lumora.graph.index import Affine, Index, Shape, high, low
from lumora.graph.primitives import check
from lumora.graph.tensor import METHODS, Tensor
from lumora.ops.axes import as_int, as_size, broadcast_shapes, common_shape, replace_axis
from lumora.ops.creation import range_length
from lumora.ops.promotion import Operand, as_type, tensor
from lumora.ops.views import axis_or_flat, broadcast_from


class AxisSlice(NamedTuple):
    """A slice with its bounds resolved."""

    start: Index
    length: Index
    step: int


class Subscript(NamedTuple):
    """A subscript resolved against a shape.

    `items` has a range, a position or an index array for each axis, and `None` for each new axis.
    Ranges and new axes give the result the sizes `kept`. The arrays broadcast together to the shape
    `block`, which is inserted among those sizes at the axis `place`.
    """

    items: list[AxisSlice | Index | Tensor | None]
    kept: Shape
    block: Shape
    place: int

    @property
    def shape(self) -> Shape:
        return (*self.kept[: self.place], *self.block, *self.kept[self.place :])


def resolve(subscript: Any, shape: Shape) -> Subscript:
    given = _without_masks(subscript if isinstance(subscript, tuple) else (subscript,), shape)
    ellipses = sum(item is ... for item in given)
    unindexed = len(shape) - sum(item is not None for item in given) + ellipses
    if ellipses > 1 or unindexed < 0:
        problem = "more than one ..." if ellipses > 1 else f"{len(shape) - unindexed} indices"
        check(False, f"index: {problem} for the shape {shape}", BoundsError)
    items: list[AxisSlice | Index | Tensor | None] = []
    picks: list[int] = []  # Where the integers and arrays stand in the subscript.
    sizes, place = iter(shape), 0
    for number, item in enumerate(given if ellipses else (*given, ...)):
        if item is None:
            items.append(None)
        elif item is ...:
            items += [AxisSlice(0, next(sizes), 1) for _ in range(unindexed)]
        elif isinstance(item, slice):
            items.append(_range(item, next(sizes)))
        else:
            place = place if picks else len(items)  # The first of them fixes the place.
            picks.append(number)
            items.append(_position_or_array(item, next(sizes)))
    kept = [1 if x is None else x.length for x in items if x is None or isinstance(x, AxisSlice)]
    block = broadcast_shapes("index", [(), *(x.shape for x in items if isinstance(x, Tensor))])
    # The arrays' axes stay in place only if nothing stands between arrays and integers.
    adjacent = not picks or picks[-1] - picks[0] < len(picks)
    return Subscript(items, tuple(kept), block, place if adjacent else 0)


def index_array(name: str, indices: Operand) -> Tensor:
    empty = isinstance(indices, list | tuple) and not indices
    array = as_type(name, indices, dtypes.int64) if empty else tensor(name, indices)
    if array.dtype not in dtypes.INTEGERS:
        check(False, f"{name}: needs integers, not {array.dtype}", DTypeError)
    return array


def read_size(x: Operand, /, *, max: int = MAX_DATA_SIZE) -> Index:
    """One integer of a tensor as a size, from 0 to `max`, for shapes, slices and ranges.

    In a compiled function the launch ends here, and the rest runs for the bucket of that size.
    """
    x = index_array("read_size", x)
    check(x.size == 1, f"read_size: needs one integer, not the shape {x.shape}")
    check(as_int("read_size", max) >= 0, f"read_size: the maximum {max} is negative")
    value = primitives.cast(primitives.reshape(x.node, ()), dtypes.int64)
    return data_sizes.read_size(value, min(int(max), MAX_DATA_SIZE))


def _without_masks(items: tuple[Any, ...], shape: Shape) -> tuple[Any, ...]:
    """As in NumPy, a mask stands for the coordinates of its true elements."""
    if not any(map(is_mask, items)):
        return items
    given = [tensor("index", x) if is_mask(x) else x for x in items]
    widths = [x.ndim if is_mask(x) else int(x is not None and x is not ...) for x in given]
    result, axis = [], 0
    for item, width in zip(given, widths, strict=True):
        if is_mask(item):
            own = shape[axis : axis + width]
            problem = f"index: a mask of shape {item.shape} does not fit the sizes {own}"
            result += METHODS["nonzero"](item.reshape(common_shape([own, item.shape], problem)))
        else:
            result.append(item)
        axis += len(shape) - sum(widths) if item is ... else width
    return tuple(result)


def is_mask(item: Any) -> bool:
    if isinstance(item, list):
        return bool(item) and tensor("index", item).dtype == dtypes.bool_
    return str(getattr(item, "dtype", "")).endswith("bool") and item.ndim > 0


def _position_or_array(item: Any, size: Index) -> Index | Tensor:
    """A position counted from the front and checked, or an index array."""
    if isinstance(item, bool) or not isinstance(item, numbers.Integral | Affine):
        return index_array("index", item)
    given = as_size("index", item)
    position = given + size if high(given) < 0 else given
    for margin in (position, size - 1 - position):
        if low(margin) < 0:
            message = f"index: {given} is outside an axis of size {size}"
            check(high(margin) >= 0, message, BoundsError)
            require(margin, message)
    return position


def _range(item: slice, size: Index) -> AxisSlice:
    step = 1 if item.step is None else as_int("slice", item.step)
    check(step != 0, "slice: the step is zero")
    # Bounds are clamped to this range. Going backwards, -1 stands for "before element 0".
    first, last = (0, size) if step > 0 else (-1, size - 1)
    start, stop = (first, last) if step > 0 else (last, first)
    start = start if item.start is None else _bound(item.start, size, first, last)
    stop = stop if item.stop is None else _bound(item.stop, size, first, last)
    length = range_length("slice", start, stop, step)
    return AxisSlice(0 if length == 0 else start, length, 1 if length in (0, 1) else step)


def _bound(item: Any, size: Index, first: Index, last: Index) -> Index:
    """A slice's bound, clamped. One that involves a `Dim` must need no clamping."""
    if isinstance(item, Tensor):
        advice = "index with start + lm.arange(length), or make it a size with lm.read_size"
        check(False, f"slice: a tensor cannot be a bound: {advice}", DTypeError)
    given = as_size("slice", item)
    if depends_on_data(given, size):
        return _clamped(given, size, first, last)
    bound = given + size if high(given) < 0 else given
    if high(bound - first) <= 0:
        return first
    if low(bound - last) >= 0:
        return last
    if isinstance(given, Affine) or isinstance(size, Affine):
        message = f"slice: the bound {given} lies outside a size of {size}"
        for margin in (bound, last - bound):
            require(margin, message)
    return bound


def _clamped(given: Index, size: Index, first: Index, last: Index) -> Index:
    """As Python clamps a bound, whatever its sign turns out to be."""
    is_negative = -greatest(least(given, 0), -1)
    return least(greatest(given + is_negative * size, first), last)


def getitem(x: Operand, subscript: Any) -> Tensor:
    x = tensor("index", x)
    return pick(x, resolve(subscript, x.shape))


def pick(x: Tensor, resolved: Subscript) -> Tensor:
    """The elements that a resolved subscript selects: a view, then a gather if it has arrays."""
    node, arrays = _view(x.node, resolved)
    if not arrays:
        return Tensor(node)
    others = [axis for axis in range(len(node.shape)) if axis not in arrays]
    indices = [primitives.broadcast(array, resolved.block) for array in arrays.values()]
    picked = Tensor(primitives.gather(primitives.permute(node, (*arrays, *others)), indices))
    rank, end = len(resolved.block), len(resolved.block) + resolved.place
    order = (*range(rank, end), *range(rank), *range(end, picked.ndim))
    return Tensor(primitives.permute(picked.node, order))


def _view(x: Node, resolved: Subscript) -> tuple[Node, dict[int, Node]]:
    """`x` indexed by all but the arrays, and the array for each axis of that view that has one."""
    ranges: list[AxisSlice] = []
    shape: list[Index] = []
    arrays = {}
    for item in resolved.items:
        if isinstance(item, Tensor):
            arrays[len(shape)] = item.node
            item = AxisSlice(0, x.shape[len(ranges)], 1)  # The view keeps this whole axis.
        if item is None:
            shape.append(1)
        elif isinstance(item, AxisSlice):
            ranges.append(item)
            shape.append(item.length)
        else:
            ranges.append(AxisSlice(item, 1, 1))
    x = primitives.slice_(x, *zip(*ranges, strict=True)) if ranges else x
    return primitives.reshape(x, tuple(shape)), arrays


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    x, axis = axis_or_flat("take", x, axis)
    return getitem(x, (*[slice(None)] * axis, index_array("take", indices)))


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Tensor:
    x, axis = axis_or_flat("take_along_axis", x, axis)
    indices = index_array("take_along_axis", indices)
    if indices.ndim != x.ndim:
        check(False, f"take_along_axis: the ranks of {x.shape} and indices {indices.shape} differ")
    shape = broadcast_shapes("take_along_axis", [replace_axis(x.shape, axis, 1), indices.shape])
    grid = [
        broadcast_from(indices.node, 0, shape)
        if i == axis
        else broadcast_from(primitives.arange(n), i, shape)
        for i, n in enumerate(x.shape)
    ]
    return Tensor(primitives.gather(x.node, grid))
