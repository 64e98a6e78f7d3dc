"""Moving elements about: views of one tensor, and joins of several."""

from collections.abc import Sequence
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import primitives
from lumora.graph.index import Index, Shape, count, divide
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import Axes, as_axes, as_axis, as_int, as_shape, as_sizes, replaced
from lumora.ops.lifting import cast, known, primitive
from lumora.ops.logic import where
from lumora.ops.promotion import Operand, as_type, carry, common_type, tensor


def reshape(x: Operand, /, shape: Any) -> Tensor:
    """One size may be -1, and is then worked out."""
    x, shape = tensor("reshape", x), as_sizes("reshape", shape)
    if shape.count(-1) == 1:
        axis = shape.index(-1)
        others = count(as_shape("reshape", replaced(shape, axis)))
        size, left = (0, 1) if others == 0 else divide(x.size, others)
        if left != 0:
            check(False, f"reshape: cannot make {x.shape} into {shape}")
        shape = replaced(shape, axis, size)
    return Tensor(primitives.reshape(x.node, as_shape("reshape", shape)))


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
    gone = as_axes("squeeze", axis, x.ndim)
    if any(x.shape[i] != 1 for i in gone):
        check(False, f"squeeze: axis {axis} of {x.shape} is not of size 1")
    return reshape(x, [size for i, size in enumerate(x.shape) if i not in gone])


def broadcast_to(x: Operand, /, shape: Any) -> Tensor:
    x = tensor("broadcast_to", x)
    return Tensor(primitives.broadcast(x.node, as_shape("broadcast_to", shape)))


def flip(x: Operand, /, axis: Axes = None) -> Tensor:
    x = tensor("flip", x)
    axes = [i for i in as_axes("flip", axis, x.ndim) if x.shape[i] not in (0, 1)]
    starts = tuple(size - 1 if i in axes else 0 for i, size in enumerate(x.shape))
    steps = tuple(-1 if i in axes else 1 for i in range(x.ndim))
    return Tensor(primitives.slice_(x.node, starts, x.shape, steps))


def along(name: str, x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """A tensor and one of its axes. With no axis given, the tensor is flattened."""
    x = tensor(name, x)
    return (reshape(x, (x.size,)), 0) if axis is None else (x, as_axis(name, axis, x.ndim))


def repeat(x: Operand, repeats: Index, /, axis: int | None = None) -> Tensor:
    """Each element `repeats` times over."""
    x, axis = along("repeat", x, axis)
    (repeats,), size = as_shape("repeat", [repeats]), x.shape[axis]
    copies = broadcast_to(expand_dims(x, axis + 1), replaced(x.shape, axis, size, repeats))
    return reshape(copies, replaced(x.shape, axis, size * repeats))


def pad(x: Operand, pad_width: Any, *, constant_values: Operand = 0) -> Tensor:
    """`pad_width` is one width, one `(before, after)`, or such a pair for each axis."""
    x = tensor("pad", x)
    nested = isinstance(pad_width, Sequence) and all(isinstance(w, Sequence) for w in pad_width)
    pairs = [as_sizes("pad", pair) for pair in (pad_width if nested else [pad_width])]
    pairs = pairs * x.ndim if len(pairs) == 1 else pairs
    fits = len(pairs) == x.ndim and all(len(pair) in (1, 2) for pair in pairs)
    check(fits, f"pad: the widths {pad_width} do not fit the shape {x.shape}")
    before, after = tuple(pair[0] for pair in pairs), tuple(pair[-1] for pair in pairs)
    fill = as_type("pad", constant_values, x.dtype)
    check(fill.ndim == 0, f"pad: needs one value to fill with, not the shape {fill.shape}")
    if known(fill) is not None:
        return Tensor(primitives.pad(x.node, before, after, known(fill)))
    inside = primitives.pad(broadcast_to(True, x.shape).node, before, after)
    padded = Tensor(primitives.pad(x.node, before, after))
    return where(Tensor(inside), padded, fill)


def sliding_window(
    x: Operand, /, size: int, axis: int = -1, *, step: int = 1, dilation: int = 1
) -> Tensor:
    """Windows of `size` elements: `axis` counts them, and a new last axis runs through each."""
    x = tensor("sliding_window", x)
    settings = [as_int("sliding_window", n) for n in (size, step, dilation)]
    return Tensor(primitives.window(x.node, as_axis("sliding_window", axis, x.ndim), *settings))


def _tensors(name: str, arrays: Sequence[Operand]) -> list[Tensor]:
    given = isinstance(arrays, Sequence) and len(arrays) > 0
    check(given, f"{name}: needs a list or tuple of at least one array", DTypeError)
    return [tensor(name, x) for x in arrays]


def concat(arrays: Sequence[Operand], /, axis: int | None = 0) -> Tensor:
    located = [along("concat", x, axis) for x in _tensors("concat", arrays)]
    parts, axis = [x for x, _ in located], located[0][1]
    if len({(x.ndim, replaced(x.shape, axis)) for x in parts}) > 1:
        check(False, f"concat: cannot join {[x.shape for x in parts]} along axis {axis}")
    dtype, total = common_type(parts)[0], sum(x.shape[axis] for x in parts)
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    if len(parts) == 1:
        return cast(parts[0], dtype)
    none: Shape = (0,) * parts[0].ndim
    position = primitives.reshape(primitives.arange(total), (total, *(1,) * (len(none) - axis - 1)))
    start: Index = 0
    placed = []
    for x in parts:
        end = start + x.shape[axis]
        widths = replaced(none, axis, start), replaced(none, axis, total - end)
        placed.append((Tensor(primitives.pad(carry("concat", x, dtype), *widths)), end))
        start = end
    joined = placed.pop()[0]
    for x, end in reversed(placed):
        joined = primitive("select", Tensor(position) < end, x, joined)
    return cast(joined, dtype)


def stack(arrays: Sequence[Operand], /, axis: int = 0) -> Tensor:
    parts = _tensors("stack", arrays)
    if len({x.shape for x in parts}) > 1:
        check(False, f"stack: the shapes {[x.shape for x in parts]} differ")
    axis = as_axis("stack", axis, parts[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in parts], axis)
