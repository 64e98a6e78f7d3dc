"""Compact shapes. A value that repeats along an axis is described with a size of 1 there."""

from collections.abc import Iterator
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, cast

import numpy as np

from lumora.graph.dtypes import Array
from lumora.graph.index import Shape, count

CompactShape = tuple[int, ...]


def static(shape: Shape) -> CompactShape | None:
    """`shape`, unless one of its sizes is dynamic."""
    return cast(CompactShape, shape) if all(isinstance(n, int) for n in shape) else None


def merges_axes(old: Shape, new: Shape) -> bool:
    """Whether a reshape joins axes. If it only splits them, its index needs no division."""
    return not {*accumulate(old, mul)} <= {1, *accumulate(new, mul)}


def reshaped(compact: CompactShape, old: Shape, new: Shape) -> tuple[CompactShape, ...] | None:
    """The compact shapes before and after a reshape, or None if they would have a dynamic size.

    The first is `compact`, widened where an axis that repeats is merged with one that does not.
    """
    before: list[Any] = [1] * len(old)
    after: list[Any] = [1] * len(new)
    for old_run, new_run in matching_runs(old, new):
        if any(compact[axis] != 1 for axis in old_run):
            for axis in old_run:
                before[axis] = old[axis]
            for axis in new_run:
                after[axis] = new[axis]
    return None if static((*before, *after)) is None else (tuple(before), tuple(after))


def reshape_compact(values: Array, old: Shape, new: Shape, max_elements: int) -> Array | None:
    """Reshapes the array that `values` broadcasts to, and gives the result in compact form."""
    shapes = reshaped(values.shape, old, new)
    if shapes is None or prod(shapes[0]) > max_elements:
        return None
    values = np.broadcast_to(values, shapes[0]).reshape(shapes[1])
    # Splitting a merged axis may bring back one that repeats.
    for axis in range(values.ndim):
        if values.shape[axis] > 1 and (values == (first := values.take([0], axis))).all():
            values = first
    return values


def matching_runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold equally many elements."""
    old_axes = [axis for axis, size in enumerate(old) if size != 1]
    new_axes = [axis for axis, size in enumerate(new) if size != 1]
    while old_axes:
        i, j = next(
            (i, j)
            for i in range(1, len(old_axes) + 1)
            for j in range(1, len(new_axes) + 1)
            if count(old[a] for a in old_axes[:i]) == count(new[a] for a in new_axes[:j])
        )
        yield old_axes[:i], new_axes[:j]
        old_axes, new_axes = old_axes[i:], new_axes[j:]
