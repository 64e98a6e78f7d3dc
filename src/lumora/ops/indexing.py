"""Reading by index: `x[...]`, `take` and `take_along_axis`."""

from typing import Any

from lumora.graph import Node, primitives
from lumora.graph.index import Index
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import broadcast_shapes, replace_axis
from lumora.ops.promotion import Operand, tensor
from lumora.ops.subscripts import AxisSlice, Subscript, index_array, resolve
from lumora.ops.views import axis_or_flat, broadcast_from


def getitem(x: Operand, subscript: Any) -> Tensor:
    x = tensor("index", x)
    return pick(x, resolve(subscript, x.shape))


def pick(x: Tensor, resolved: Subscript) -> Tensor:
    """The elements of `x` that a resolved subscript selects: a view, then a gather if it has
    arrays.
    """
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
