"""Checks of the axes and sizes that users pass, and the broadcasting of shapes."""

import numbers
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from lumora.errors import DTypeError
from lumora.graph import require
from lumora.graph.data_sizes import are_equal, simpler
from lumora.graph.index import Affine, Index, Shape
from lumora.graph.primitives import check

Axes: TypeAlias = int | Sequence[int] | None


def as_int(name: str, value: Any) -> int:
    if type(value) is not int and not isinstance(value, numbers.Integral):
        check(False, f"{name}: needs an integer, not {value!r}", DTypeError)
    return int(value)


def as_size(name: str, value: Any) -> Index:
    return value if type(value) is int or isinstance(value, Affine) else as_int(name, value)


def as_sizes(name: str, sizes: Any) -> Shape:
    """One integer or symbolic size, or several, as a tuple."""
    return tuple([as_size(name, n) for n in (sizes if isinstance(sizes, Sequence) else [sizes])])


def as_shape(name: str, sizes: Any) -> Shape:
    """Like `as_sizes`, but no size may be negative."""
    shape = as_sizes(name, sizes)
    for size in shape:
        if not isinstance(size, int) or size < 0:
            require(size, f"{name}: the shape {shape} has a negative size")
    return shape


def as_axis(name: str, axis: Any, rank: int) -> int:
    """An axis counted from the front. A negative one counts from the end."""
    axis = as_int(name, axis)
    if not -rank <= axis < rank:
        check(False, f"{name}: there is no axis {axis} in {rank} dimensions")
    return axis % rank


def as_axes(name: str, axes: Axes, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front. `None` stands for all."""
    if axes is None:
        return tuple(range(rank))
    given = axes if isinstance(axes, Sequence) else [axes]
    found = tuple([as_axis(name, axis, rank) for axis in given])
    if len(set(found)) != len(found):
        check(False, f"{name}: the axes {axes} repeat")
    return found


def aligned(a: Shape, b: Shape) -> list[tuple[Index, Index]]:
    """The sizes of two shapes in pairs, after giving the shorter one leading axes of size 1."""
    return list(zip_longest(a[::-1], b[::-1], fillvalue=1))[::-1]


def broadcast_shapes(name: str, shapes: Sequence[Shape]) -> Shape:
    result = shapes[0]
    for shape in shapes[1:]:
        if not shape or not result or shape == result:
            result = result or shape
            continue
        pairs = aligned(result, shape)
        for a, b in pairs:
            if a != b and a != 1 and b != 1:
                problem = f"{name}: cannot broadcast {' with '.join(map(str, shapes))}"
                check(are_equal(a, b, problem), problem)
        result = tuple([b if a == 1 else a if b in (1, a) else simpler(a, b) for a, b in pairs])
    return result


def common_shape(shapes: Sequence[Shape], problem: str) -> Shape:
    """The shape that all must share. Sizes that depend on data are checked at run time."""
    result = shapes[0]
    for shape in shapes[1:]:
        check(len(shape) == len(result), problem)
        pairs = list(zip(result, shape, strict=True))
        check(all(are_equal(a, b, problem) for a, b in pairs), problem)
        result = tuple([simpler(a, b) for a, b in pairs])
    return result


def replace_axis(shape: Shape, axis: int, *sizes: Index) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
