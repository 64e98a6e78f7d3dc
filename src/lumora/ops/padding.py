"""`pad`: with a constant, or with the tensor's own elements."""

from collections.abc import Sequence
from typing import Any

from lumora.errors import DTypeError
from lumora.graph import primitives, require
from lumora.graph.index import Index, Shape
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import as_sizes
from lumora.ops.creation import arange
from lumora.ops.indexing import take
from lumora.ops.lifting import const_value
from lumora.ops.logic import clip, minimum, where
from lumora.ops.promotion import Operand, as_type, tensor
from lumora.ops.shapes import broadcast_to

_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")


def pad(
    x: Operand, pad_width: Any, *, mode: str = "constant", constant_values: Operand = 0
) -> Tensor:
    """`pad_width` is one width, one `(before, after)`, or such a pair for each axis.

    The modes are NumPy's. As there, a width may exceed the size of its axis.
    """
    x = tensor("pad", x)
    check(mode in _MODES, f"pad: the mode {mode!r} is none of {_MODES}", DTypeError)
    nested = isinstance(pad_width, Sequence) and all(isinstance(w, Sequence) for w in pad_width)
    pairs = [as_sizes("pad", pair) for pair in (pad_width if nested else [pad_width])]
    pairs = pairs * x.ndim if len(pairs) == 1 else pairs
    fits = len(pairs) == x.ndim and all(len(pair) in (1, 2) for pair in pairs)
    check(fits, f"pad: the widths {pad_width} do not fit the shape {x.shape}")
    before, after = tuple(pair[0] for pair in pairs), tuple(pair[-1] for pair in pairs)
    if mode != "constant":
        return _pad_by_gather(x, before, after, mode)
    fill = as_type("pad", constant_values, x.dtype)
    check(fill.ndim == 0, f"pad: needs one value to fill with, not the shape {fill.shape}")
    if const_value(fill) is not None:
        return Tensor(primitives.pad(x.node, before, after, const_value(fill)))
    inside = primitives.pad(broadcast_to(True, x.shape).node, before, after)
    padded = Tensor(primitives.pad(x.node, before, after))
    return where(Tensor(inside), padded, fill)


def _source_position(mode: str, position: Tensor, size: Index) -> Tensor:
    """The element that stands at each `position`, which may lie outside the axis."""
    if mode == "edge":
        return clip(position, 0, size - 1)
    if mode == "wrap":
        return position % size
    # "symmetric" repeats the end elements, and "reflect" does not.
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    phase = position % period
    return minimum(phase, (period - 1 if mode == "symmetric" else period) - phase)


def _pad_by_gather(x: Tensor, before: Shape, after: Shape, mode: str) -> Tensor:
    """Padding in the modes that repeat elements, as a gather along each axis."""
    for axis, size in enumerate(x.shape):
        if (before[axis], after[axis]) != (0, 0):
            for width in (before[axis], after[axis]):
                require(width, f"pad: the width {width} is negative")
            require(size - 1, f"pad: axis {axis} of {x.shape} has no element to repeat")
            positions = arange(-before[axis], size + after[axis])
            x = take(x, _source_position(mode, positions, size), axis)
    return x
