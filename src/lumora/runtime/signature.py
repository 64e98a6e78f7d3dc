"""Flattening a call's arguments into its signature, which selects a program, and its arrays."""

import numbers
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import DTypeError, ShapeError
from lumora.graph import trees
from lumora.graph.device_array import to_memory
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import AnyArray
from lumora.runtime.object_state import object_state


@dataclass(frozen=True)
class Dim:
    """A size from 1 to `max` that may change from call to call.

    `buckets` are the upper ends of the ranges below `max` that each get a program of their own.
    """

    name: str
    max: int
    buckets: tuple[int, ...] = (1, 16)

    def __post_init__(self) -> None:
        if not isinstance(self.max, numbers.Integral) or self.max < 1:
            raise ShapeError(f"Dim {self.name!r}: max must be a positive integer, not {self.max!r}")
        object.__setattr__(self, "buckets", tuple(sorted(self.buckets)))


@cache
def bucket_of(dim: Dim, size: int) -> Var:
    """The symbolic size that ranges over the bucket of `dim` in which `size` falls."""
    if not 1 <= size <= dim.max:
        remedy = ": split the input, or compile or export with a larger maximum" if size else ""
        raise ShapeError(
            f"the size {dim.name} is {size}, but its Dim allows 1 to {dim.max}{remedy}"
        )
    ends = [0, *(end for end in dim.buckets if end < dim.max), int(dim.max)]
    return Var(dim.name, max(e for e in ends if e < size) + 1, min(e for e in ends if e >= size))


class ArrayType(NamedTuple):
    """An argument that the program reads as it runs. A Python float is a weakly typed scalar."""

    dtype: DType
    shape: Shape
    weak: bool = False


class StaticValue(NamedTuple):
    """An argument that is traced into the graph. Its type distinguishes `1` from `True`."""

    type: type
    value: Any
    state: Hashable = None  # From `object_state`.


class CallArguments:
    """One call's arguments. `nesting` and `leaves` are its signature.

    `arrays` has the value of each `ArrayType` in `leaves`, and `sizes` that of each dynamic size.
    """

    def __init__(self, arguments: Mapping[str, Any], marks: Mapping[str, Any]) -> None:
        """`marks` is the `dynamic` option of `compile`, by parameter name."""
        self.leaves: list[ArrayType | StaticValue] = []
        self.arrays: list[AnyArray] = []
        self.sizes: dict[Var, int] = {}
        self.nesting = {name: self._add(name, x, marks.get(name)) for name, x in arguments.items()}

    def leaves_now(self) -> tuple[ArrayType | StaticValue, ...]:
        """`leaves`, with the attributes that their objects have by now."""
        return tuple(
            x._replace(state=object_state(x.value)) if isinstance(x, StaticValue) else x
            for x in self.leaves
        )

    def bind_size(self, dim: Dim, size: int) -> Index:
        """Record that `dim` is `size` in this call. Returns what the graph uses for it."""
        for var, known in self.sizes.items():
            if var.name == dim.name:
                if known != size:
                    raise ShapeError(f"the size {dim.name} is both {known} and {size} in one call")
                return var.index
        var = bucket_of(dim, size)
        self.sizes[var] = size
        return var.index

    def _add(self, name: str, value: Any, marks: Any, depth: int = 0) -> trees.Structure:
        if (items := trees.children(value, depth)) is None:
            self.leaves.append(self._leaf(name, value, marks))
            return None
        # Marks either mirror the container, or apply to every array in it.
        mirrored = None if _is_axis_mapping(marks) else trees.children(marks)
        parts = [
            self._add(name, item, marks if mirrored is None else mirrored.get(key), depth + 1)
            for key, item in items.items()
        ]
        return type(value), tuple(items), tuple(parts)

    def _leaf(self, name: str, value: Any, marks: Any) -> ArrayType | StaticValue:
        if isinstance(marks, Dim):
            if not isinstance(value, numbers.Integral):
                remedy = "so mark its axes: {0: Dim(...)}"
                raise DTypeError(f"dynamic: {name} is not an integer, {remedy}")
            return StaticValue(int, self.bind_size(marks, int(value)))
        if type(value) is float:
            self.arrays.append(np.array(value))
            return ArrayType(self.arrays[-1].dtype, (), weak=True)
        if isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
            array = to_memory(value)
            shape: list[Index] = list(array.shape)
            for axis, dim in _marked_axes(name, marks).items():
                if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
                    raise ShapeError(f"dynamic: {name}, of shape {array.shape}, has no axis {axis}")
                if dim is not None:
                    shape[axis] = self.bind_size(dim, array.shape[axis])
            self.arrays.append(array)
            return ArrayType(array.dtype, tuple(shape))
        if getattr(value, "__hash__", None) is None:
            raise DTypeError(f"{name}: a {type(value).__name__} is neither an array nor hashable")
        return StaticValue(type(value), value, object_state(value))


def _marked_axes(name: str, marks: Any) -> dict[Any, Dim | None]:
    """An array's `marks`, by axis."""
    axes = trees.children(marks)
    if axes is None or not all(dim is None or isinstance(dim, Dim) for dim in axes.values()):
        example = "{0: Dim('batch', max=64)}"
        raise DTypeError(f"dynamic: mark the axes of {name} as in {example}, not as {marks!r}")
    return axes


def _is_axis_mapping(marks: Any) -> bool:
    """Whether `marks` has the form `{axis: Dim}`."""
    return isinstance(marks, Mapping) and all(
        isinstance(axis, int) and isinstance(dim, Dim) for axis, dim in marks.items()
    )
