"""Joining, splitting and repeating: `concat`, `stack`, `roll`, `tile` and their like.

`concat` is made of padding and selects, or of scatters if there are many parts.
"""

from collections.abc import Sequence

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.graph.index import Index
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops import axes
from lumora.ops.axes import Axes, as_axis, as_shape, as_sizes, broadcast_shapes, replace_axis
from lumora.ops.creation import arange, zeros
from lumora.ops.indexing import take
from lumora.ops.lifting import primitive
from lumora.ops.promotion import Operand, cast, common_type, for_compute, tensor
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape
from lumora.ops.views import axis_or_flat, broadcast_from, on_axis, pad_axis, slice_axis

# A chain of selects fuses with its neighbours, but reads every part for each element. With more
# parts than this, they are scattered into one buffer instead, a group at a time.
_MAX_SELECTED_PARTS, _GROUP = 16, 8


def _tensors(name: str, arrays: Sequence[Operand]) -> list[Tensor]:
    given = isinstance(arrays, Sequence) and len(arrays) > 0
    check(given, f"{name}: needs a list or tuple of at least one array", DTypeError)
    return [tensor(name, x) for x in arrays]


def concat(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    located = [axis_or_flat("concat", x, axis) for x in _tensors("concat", arrays)]
    parts, axis = [x for x, _ in located], located[0][1]
    if len({(x.ndim, replace_axis(x.shape, axis)) for x in parts}) > 1:
        problem = f"concat: cannot join {[x.shape for x in parts]} along axis {axis}"
        shape = axes.common_shape([replace_axis(x.shape, axis, 1) for x in parts], problem)
        parts = [broadcast_to(x, replace_axis(shape, axis, x.shape[axis])) for x in parts]
    dtype = common_type(parts)
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return cast(parts[0], dtype)
    wide = [Tensor(for_compute("concat", x, dtype)) for x in parts]
    if len(parts) <= _MAX_SELECTED_PARTS:
        return cast(_concat_by_select(wide, axis), dtype)
    join = _concat_equal_parts if len({x.shape for x in parts}) == 1 else _concat_by_scatter
    return cast(join(wide, axis), dtype)


def _concat_by_select(parts: list[Tensor], axis: int) -> Tensor:
    """Each part is padded to the full length, and each position selects its own part."""
    total = sum(x.shape[axis] for x in parts)
    position = on_axis(Tensor(primitives.arange(total)), axis, parts[0].ndim)
    start: Index = 0
    placed = []
    for x in parts:
        end = start + x.shape[axis]
        placed.append((pad_axis(x, axis, start, total - end, 0), end))
        start = end
    joined = placed.pop()[0]
    for x, end in reversed(placed):
        joined = primitive("select", position < end, x, joined)
    return joined


def _concat_by_scatter(parts: list[Tensor], axis: int) -> Tensor:
    """A few parts at a time are written into their place in one buffer."""
    shape = replace_axis(parts[0].shape, axis, sum(x.shape[axis] for x in parts))
    joined = zeros(shape, parts[0].dtype).node
    start: Index = 0
    for first in range(0, len(parts), _GROUP):
        group = _concat_by_select(parts[first : first + _GROUP], axis)
        leading = group.shape[: axis + 1]
        ranges = [*map(primitives.arange, leading[:-1]), primitives.arange(leading[-1], start)]
        indices = [broadcast_from(positions, i, leading) for i, positions in enumerate(ranges)]
        joined, start = primitives.scatter("set", joined, group.node, indices), start + leading[-1]
    return Tensor(joined)


def _concat_equal_parts(parts: list[Tensor], axis: int) -> Tensor:
    """Each group fills a row, whose number is data so that all groups share one kernel."""
    filled = parts + parts[-1:] * (-len(parts) % _GROUP)
    starts = range(0, len(filled), _GROUP)
    groups = [_concat_by_select(filled[i : i + _GROUP], axis) for i in starts]
    rows = zeros((len(groups), *groups[0].shape), parts[0].dtype).node
    for number, group in enumerate(groups):
        rows = primitives.scatter("set", rows, group.node, [primitives.weight(np.array(number))])
    shape, size = parts[0].shape, parts[0].shape[axis]
    joined = reshape(moveaxis(Tensor(rows), 0, axis), replace_axis(shape, axis, len(filled) * size))
    return slice_axis(joined, axis, 0, len(parts) * size)


def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    parts = _tensors("stack", arrays)
    if len({x.shape for x in parts}) > 1:
        shapes = [x.shape for x in parts]
        shape = axes.common_shape(shapes, f"stack: the shapes {shapes} differ")
        parts = [broadcast_to(x, shape) for x in parts]
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in parts], axis)


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    given = [tensor("broadcast_arrays", x) for x in arrays]
    shape = broadcast_shapes("broadcast_arrays", [(), *(x.shape for x in given)])
    return [broadcast_to(x, shape) for x in given]


def meshgrid(*arrays: Operand, indexing: str = "xy") -> list[Tensor]:
    """Each vector spread along its own axis. With "xy", the first two change places."""
    check(indexing in ("xy", "ij"), f"meshgrid: {indexing!r} is not xy or ij", DTypeError)
    vectors = [reshape(x, x.size) for x in (tensor("meshgrid", x) for x in arrays)]
    order = list(range(len(vectors)))
    if indexing == "xy":
        order[:2] = order[:2][::-1]
    shape = tuple([vectors[axis].size for axis in order])
    return [Tensor(broadcast_from(x.node, order[i], shape)) for i, x in enumerate(vectors)]


def roll(x: Operand, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Elements that pass the end come back at the start. With no axis, `x` rolls as if flat."""
    x = tensor("roll", x)
    if axis is None:
        return reshape(roll(reshape(x, x.size), shift, axis=0), x.shape)
    rolled = [as_axis("roll", i, x.ndim) for i in (axis if isinstance(axis, Sequence) else [axis])]
    shifts = as_sizes("roll", shift)
    shifts = shifts * len(rolled) if len(shifts) == 1 else shifts
    check(len(shifts) == len(rolled), f"roll: the shifts {shift} do not fit the axes {axis}")
    for places, i in zip(shifts, rolled, strict=True):
        size = x.shape[i]
        if not (isinstance(size, int) and isinstance(places, int)):
            x = take(x, (arange(size) - places) % size, i)
        elif size and (cut := -places % size):
            x = concat([slice_axis(x, i, cut, size - cut), slice_axis(x, i, 0, cut)], i)
    return x


def tile(x: Operand, repetitions: Sequence[int], /) -> Tensor:
    x, times = tensor("tile", x), as_shape("tile", repetitions)
    pairs = axes.aligned(times, x.shape)
    apart = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = broadcast_to(apart, [n for pair in pairs for n in pair])
    return reshape(copies, [n * size for n, size in pairs])


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = tensor("unstack", x)
    rows = moveaxis(x, as_axis("unstack", axis, x.ndim), 0)
    check(isinstance(rows.shape[0], int), f"unstack: axis {axis} of {x.shape} has no fixed length")
    return tuple(rows)
