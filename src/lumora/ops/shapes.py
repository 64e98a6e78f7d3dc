"""Views of one tensor: reshaping, transposing, broadcasting, flipping and sliding windows."""

from collections.abc import Sequence
from typing import Any

from lumora.graph import are_equal, depends_on_data, primitives, require
from lumora.graph.index import count, divide
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import Axes, as_axes, as_axis, as_int, as_shape, as_sizes, replace_axis
from lumora.ops.promotion import Operand, copied, tensor


def reshape(x: Operand, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """One size may be -1, and is then worked out."""
    x, shape = tensor("reshape", x), as_sizes("reshape", shape)
    if shape.count(-1) == 1:
        axis = shape.index(-1)
        others = count(as_shape("reshape", replace_axis(shape, axis)))
        if depends_on_data(others) and depends_on_data(divide(x.size, others)[1]):
            require(others - 1, f"reshape: the -1 in {shape} could be any size")
        size, remainder = (0, 1) if others == 0 else divide(x.size, others)
        if remainder != 0 and not depends_on_data(remainder):
            check(False, f"reshape: cannot make {x.shape} into {shape}")
        shape = replace_axis(shape, axis, size)
    result = Tensor(primitives.reshape(x.node, as_shape("reshape", shape)))
    return copied(result) if copy else result


def permute_dims(x: Operand, /, axes: Sequence[int]) -> Tensor:
    x = tensor("permute_dims", x)
    return Tensor(primitives.permute(x.node, as_axes("permute_dims", axes, x.ndim)))


def moveaxis(x: Operand, source: Axes, destination: Axes, /) -> Tensor:
    x = tensor("moveaxis", x)
    old, new = as_axes("moveaxis", source, x.ndim), as_axes("moveaxis", destination, x.ndim)
    check(len(old) == len(new), f"moveaxis: cannot move the axes {source} to {destination}")
    moved = dict(zip(new, old, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in old)
    order = tuple([moved[axis] if axis in moved else next(others) for axis in range(x.ndim)])
    return Tensor(primitives.permute(x.node, order))


def expand_dims(x: Operand, /, axis: int | Sequence[int] = 0) -> Tensor:
    x = tensor("expand_dims", x)
    rank = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, sizes = as_axes("expand_dims", axis, rank), iter(x.shape)
    shape = tuple([1 if i in new else next(sizes) for i in range(rank)])
    return Tensor(primitives.reshape(x.node, shape))


def squeeze(x: Operand, /, axis: int | Sequence[int]) -> Tensor:
    x = tensor("squeeze", x)
    removed = as_axes("squeeze", axis, x.ndim)
    for size in (x.shape[i] for i in removed if x.shape[i] != 1):
        problem = f"squeeze: axis {axis} of {x.shape} is not of size 1"
        check(are_equal(size, 1, problem), problem)
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in removed])


def broadcast_to(x: Operand, /, shape: Any) -> Tensor:
    x = tensor("broadcast_to", x)
    return Tensor(primitives.broadcast(x.node, as_shape("broadcast_to", shape)))


def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    x = tensor("flip", x)
    axes = [i for i in as_axes("flip", axis, x.ndim) if x.shape[i] not in (0, 1)]
    starts = tuple(size - 1 if i in axes else 0 for i, size in enumerate(x.shape))
    steps = tuple(-1 if i in axes else 1 for i in range(x.ndim))
    return Tensor(primitives.slice_(x.node, starts, x.shape, steps))


def sliding_window(
    x: Operand, /, size: int, axis: int = -1, *, step: int = 1, dilation: int = 1
) -> Tensor:
    """Windows of `size` elements: `axis` counts them, and a new last axis runs through each."""
    x = tensor("sliding_window", x)
    settings = [as_int("sliding_window", n) for n in (size, step, dilation)]
    return Tensor(primitives.window(x.node, as_axis("sliding_window", axis, x.ndim), *settings))
