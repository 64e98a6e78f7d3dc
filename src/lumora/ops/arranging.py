"""Rearranging functions: `roll`, `repeat`, `tile`, `unstack`, `meshgrid` and `broadcast_arrays`."""

from collections.abc import Sequence

import numpy as np

from lumora.errors import DTypeError
from lumora.graph.dtypes import Array
from lumora.graph.index import Affine
from lumora.graph.primitives import check
from lumora.graph.tensor import Tensor
from lumora.ops.axes import (
    Axes,
    aligned,
    as_axis,
    as_shape,
    as_sizes,
    broadcast_shapes,
    replace_axis,
)
from lumora.ops.creation import arange
from lumora.ops.data_dependent import refuse
from lumora.ops.indexing import take
from lumora.ops.joining import concat
from lumora.ops.promotion import Operand, tensor
from lumora.ops.shapes import broadcast_to, expand_dims, moveaxis, reshape
from lumora.ops.subscripts import index_array
from lumora.ops.views import axis_or_flat, broadcast_from, slice_axis


def broadcast_arrays(*arrays: Operand) -> list[Tensor]:
    given = [tensor("broadcast_arrays", x) for x in arrays]
    shape = broadcast_shapes("broadcast_arrays", [(), *(x.shape for x in given)])
    return [broadcast_to(x, shape) for x in given]


def meshgrid(*arrays: Operand, indexing: str = "xy") -> list[Tensor]:
    """Each vector spread along its own axis. With "xy", the first two change places."""
    check(indexing in ("xy", "ij"), f"meshgrid: {indexing!r} is not xy or ij", DTypeError)
    vectors = [reshape(x, x.size) for x in (tensor("meshgrid", x) for x in arrays)]
    axes = list(range(len(vectors)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple([vectors[axis].size for axis in axes])
    return [Tensor(broadcast_from(x.node, axes[i], shape)) for i, x in enumerate(vectors)]


def roll(x: Operand, /, shift: int | Sequence[int], *, axis: Axes = None) -> Tensor:
    """Elements that pass the end come back at the start. With no axis, `x` rolls as if flat."""
    x = tensor("roll", x)
    if axis is None:
        return reshape(roll(reshape(x, x.size), shift, axis=0), x.shape)
    axes = [as_axis("roll", i, x.ndim) for i in (axis if isinstance(axis, Sequence) else [axis])]
    shifts = as_sizes("roll", shift)
    shifts = shifts * len(axes) if len(shifts) == 1 else shifts
    check(len(shifts) == len(axes), f"roll: the shifts {shift} do not fit the axes {axis}")
    for places, i in zip(shifts, axes, strict=True):
        size = x.shape[i]
        if not (isinstance(size, int) and isinstance(places, int)):
            x = take(x, (arange(size) - places) % size, i)
        elif size and (cut := -places % size):
            x = concat([slice_axis(x, i, cut, size - cut), slice_axis(x, i, 0, cut)], i)
    return x


def repeat(x: Operand, repeats: Operand, /, axis: int | None = None) -> Tensor:
    """Repeat each element. `repeats` is one count, or a count for each, known when tracing."""
    x, axis = axis_or_flat("repeat", x, axis)
    size = x.shape[axis]
    if not isinstance(repeats, int | Affine):
        counts = _known_counts(repeats)
        fits = counts.shape in ((), (1,), (size,)) and bool((counts >= 0).all())
        check(fits, f"repeat: cannot repeat {size} elements {counts} times")
        if counts.size != 1:
            return take(x, tensor("repeat", np.repeat(np.arange(counts.size), counts)), axis)
        repeats = counts.item()
    (times,) = as_shape("repeat", [repeats])
    copies = broadcast_to(expand_dims(x, axis + 1), replace_axis(x.shape, axis, size, times))
    return reshape(copies, replace_axis(x.shape, axis, size * times))


def _known_counts(repeats: Operand) -> Array:
    counts = index_array("repeat", repeats)
    try:
        return np.asarray(counts, np.int64)
    except DTypeError:
        advice = "give the counts as a list, or take x at lm.searchsorted of their cumulative sum"
    refuse("repeat", advice)


def tile(x: Operand, repetitions: Sequence[int], /) -> Tensor:
    x, times = tensor("tile", x), as_shape("tile", repetitions)
    pairs = aligned(times, x.shape)
    apart = reshape(x, [n for _, size in pairs for n in (1, size)])
    copies = broadcast_to(apart, [n for pair in pairs for n in pair])
    return reshape(copies, [n * size for n, size in pairs])


def unstack(x: Operand, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    x = tensor("unstack", x)
    rows = moveaxis(x, as_axis("unstack", axis, x.ndim), 0)
    check(isinstance(rows.shape[0], int), f"unstack: axis {axis} of {x.shape} has no fixed length")
    return tuple(rows)
