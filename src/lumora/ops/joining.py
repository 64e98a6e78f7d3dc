"""`concat` and `stack`, from padding and selects, or from scatters if there are many parts."""

from collections.abc import Sequence

import numpy as np

from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.graph.index import Index
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, replace_axis
from lumora.ops.creation import zeros
from lumora.ops.lifting import cast, primitive
from lumora.ops.promotion import Operand, common_type, for_compute, tensor
from lumora.ops.shapes import expand_dims, moveaxis, reshape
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
        check(False, f"concat: cannot join {[x.shape for x in parts]} along axis {axis}")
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
        check(False, f"stack: the shapes {[x.shape for x in parts]} differ")
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in parts], axis)
