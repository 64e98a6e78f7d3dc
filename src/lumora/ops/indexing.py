"""Reading and updating by index."""

from dataclasses import dataclass
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import dtypes, primitives
from lumora.graph.index import Index, Shape
from lumora.graph.node import Node
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import broadcast_shapes, replaced
from lumora.ops.creation import progression
from lumora.ops.lifting import cast
from lumora.ops.promotion import KINDS, Operand, as_type, carried, common_type, operand, tensor
from lumora.ops.shapes import along
from lumora.ops.subscripts import Range, Subscript, index_array, resolve


def getitem(x: Operand, subscript: Any) -> Tensor:
    x = tensor("index", x)
    resolved = resolve(subscript, x.shape)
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
    ranges: list[Range] = []
    shape: list[Index] = []
    arrays = {}
    for item in resolved.items:
        if isinstance(item, Tensor):
            arrays[len(shape)], item = item.node, Range(0, x.shape[len(ranges)], 1)
        if item is None:
            shape.append(1)
        elif isinstance(item, Range):
            ranges.append(item)
            shape.append(item.length)
        else:
            ranges.append(Range(item, 1, 1))
    x = primitives.slice_(x, *zip(*ranges, strict=True)) if ranges else x
    return primitives.reshape(x, tuple(shape)), arrays


def take(x: Operand, indices: Operand, /, axis: int | None = None) -> Tensor:
    x, axis = along("take", x, axis)
    return getitem(x, (*[slice(None)] * axis, index_array("take", indices)))


def take_along_axis(x: Operand, indices: Operand, /, axis: int | None = -1) -> Tensor:
    x, axis = along("take_along_axis", x, axis)
    indices = index_array("take_along_axis", indices)
    if indices.ndim != x.ndim:
        check(False, f"take_along_axis: the ranks of {x.shape} and indices {indices.shape} differ")
    shape = broadcast_shapes("take_along_axis", [replaced(x.shape, axis, 1), indices.shape])
    grid = [
        _spread(indices.node, 0, shape) if i == axis else _spread(primitives.arange(n), i, shape)
        for i, n in enumerate(x.shape)
    ]
    return Tensor(primitives.gather(x.node, grid))


def _spread(x: Node, first: int, shape: Shape) -> Node:
    """`x` broadcast to `shape`, with its own axes from `first` on."""
    ones = (1,) * (len(shape) - first - len(x.shape)) if x.shape else ()
    return primitives.broadcast(primitives.reshape(x, x.shape + ones), shape)


def _leading_indices(x: Tensor, resolved: Subscript) -> list[Node]:
    """An index array for each axis up to the last that is not taken whole.

    A permuted view of `x` would need fewer, but could not be updated in place.
    """
    items, sizes, shape = list(resolved.items), list(x.shape), resolved.shape
    while items and isinstance(items[-1], Range) and items[-1] == (0, sizes[-1], 1):
        items, sizes, shape = items[:-1], sizes[:-1], shape[:-1]
    indices, kept, end = [], 0, resolved.place + len(resolved.block)
    for item in items:
        if isinstance(item, Range):
            axis = kept if kept < resolved.place else kept + len(resolved.block)
            indices.append(_spread(progression(*item).node, axis, shape))
        elif item is not None:
            array = tensor("index", item)
            indices.append(_spread(array.node, end - array.ndim, shape))
        kept += item is None or isinstance(item, Range)
    return indices


@dataclass(frozen=True, eq=False)
class At:
    """`x.at[index]`: the elements to change in a new version of `x`."""

    x: Tensor
    subscript: Any = ...

    def __getitem__(self, subscript: Any) -> "At":
        return At(self.x, subscript)

    def set(self, values: Operand) -> Tensor:
        """`values` are cast to the type of `x`. Where an index repeats, the last one wins."""
        x = tensor("at.set", self.x)
        return self._scatter("set", x, as_type("at.set", values, x.dtype))

    def add(self, values: Operand) -> Tensor:
        """Where an index repeats, all of its values are added."""
        x, values = tensor("at.add", self.x), operand("at.add", values)
        given, inner = common_type([values])[0], carried(x.dtype)
        fits = x.dtype != dtypes.bool_ and (KINDS[given] != "f" or KINDS[x.dtype] == "f")
        check(fits, f"at.add: cannot add {given} to {x.dtype}", DTypeError)
        return cast(self._scatter("add", cast(x, inner), as_type("at.add", values, inner)), x.dtype)

    def _scatter(self, mode: str, x: Tensor, values: Tensor) -> Tensor:
        resolved = resolve(self.subscript, x.shape)
        shape = resolved.shape
        pairs = zip(values.shape[::-1], shape[::-1], strict=False)
        if values.ndim > len(shape) or any(size not in (1, room) for size, room in pairs):
            check(False, f"at.{mode}: cannot put values of shape {values.shape} into {shape}")
        spread = primitives.broadcast(values.node, shape)
        if indices := _leading_indices(x, resolved):
            return Tensor(primitives.scatter(mode, x.node, spread, indices))
        whole = Tensor(primitives.reshape(spread, x.shape))
        return whole if mode == "set" else x + whole
