"""Views along one axis, from which other operations are composed. None of them is public."""

from lumora.graph import Node, primitives
from lumora.graph.index import Index, Shape
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_axis, replace_axis
from lumora.ops.promotion import Operand, tensor


def axis_or_flat(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and one of its axes. With no axis given, the tensor is flattened."""
    x = tensor(name, x)
    return (x.reshape(x.size), 0) if axis is None else (x, as_axis(name, axis, x.ndim))


def broadcast_from(x: Node, first: int, shape: Shape) -> Node:
    """`x` broadcast to `shape`, with its own axes from `first` on."""
    ones = (1,) * (len(shape) - first - len(x.shape)) if x.shape else ()
    return primitives.broadcast(primitives.reshape(x, x.shape + ones), shape)


def on_axis(values: Tensor, axis: int, rank: int) -> Tensor:
    """`values` with trailing axes of size 1, so that it broadcasts from `axis` on among `rank`."""
    return values.reshape(*values.shape, *[1] * (rank - axis - values.ndim))


def slice_axis(x: Tensor, axis: int, start: Index, length: Index) -> Tensor:
    """The `length` elements of `axis` from `start` on."""
    starts, shape = replace_axis((0,) * x.ndim, axis, start), replace_axis(x.shape, axis, length)
    return Tensor(primitives.slice_(x.node, starts, shape, (1,) * x.ndim))


def pad_axis(x: Tensor, axis: int, before: Index, after: Index, fill: float) -> Tensor:
    starts, ends = (replace_axis((0,) * x.ndim, axis, width) for width in (before, after))
    return Tensor(primitives.pad(x.node, starts, ends, fill))
