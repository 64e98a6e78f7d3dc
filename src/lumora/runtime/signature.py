"""A call's arguments, split into what selects a compiled program and what that program reads."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import DTypeError, ShapeError
from lumora.graph import trees
from lumora.graph.device_array import to_memory
from lumora.graph.dtypes import DType
from lumora.graph.index import Index, Shape, Var
from lumora.graph.node import AnyArray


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
    if not 1 <= size <= dim.max:
        raise ShapeError(f"the size {dim.name} is {size}, but its Dim allows 1 to {dim.max}")
    ends = [0, *(end for end in dim.buckets if end < dim.max), int(dim.max)]
    return Var(dim.name, max(e for e in ends if e < size) + 1, min(e for e in ends if e >= size))


class ArrayType(NamedTuple):
    dtype: DType
    shape: Shape
    weak: bool = False


@dataclass
class CallArguments:
    """`kinds` has an `ArrayType` for each of `arrays`, and `(type, value)` for any other leaf."""

    kinds: list[Any] = field(default_factory=list)
    arrays: list[AnyArray] = field(default_factory=list)
    sizes: dict[Var, int] = field(default_factory=dict)

    def add(self, name: str, value: Any, marks: Any, depth: int = 0) -> trees.Structure:
        """Take in one argument. `marks` is its entry in `dynamic`."""
        if (items := trees.children(value, depth)) is None:
            self._add_leaf(name, value, marks)
            return None
        # Marks either mirror the container, or hold for each array in it.
        shared = isinstance(marks, Mapping) and all(isinstance(m, Dim) for m in marks.values())
        each = None if shared and all(isinstance(k, int) for k in marks) else trees.children(marks)
        inner = {key: marks if each is None else each.get(key) for key in items}
        parts = [self.add(name, x, inner[key], depth + 1) for key, x in items.items()]
        return type(value), tuple(items), tuple(parts)

    def _add_leaf(self, name: str, value: Any, marks: Any) -> None:
        if isinstance(marks, Dim):
            if not isinstance(value, numbers.Integral):
                remedy = "so mark its axes: {0: Dim(...)}"
                raise DTypeError(f"dynamic: {name} is no integer, {remedy}")
            self.kinds.append((int, self._bind(marks, int(value))))
        elif type(value) is float:
            self.arrays.append(np.array(value))
            self.kinds.append(ArrayType(self.arrays[-1].dtype, (), weak=True))
        elif isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
            array = to_memory(value)
            shape: list[Index] = list(array.shape)
            for axis, dim in (trees.children(marks) or {}).items():
                if not isinstance(axis, int) or not -array.ndim <= axis < array.ndim:
                    raise ShapeError(f"dynamic: {name}, of shape {array.shape}, has no axis {axis}")
                if dim is not None:
                    shape[axis] = self._bind(dim, array.shape[axis])
            self.arrays.append(array)
            self.kinds.append(ArrayType(array.dtype, tuple(shape)))
        elif getattr(value, "__hash__", None) is None:
            raise DTypeError(f"{name}: a {type(value).__name__} is neither an array nor hashable")
        else:
            self.kinds.append((type(value), value))

    def _bind(self, dim: Dim, size: int) -> Index:
        for var, known in self.sizes.items():
            if var.name == dim.name:
                if known != size:
                    raise ShapeError(f"the size {dim.name} is both {known} and {size} in one call")
                return var.index
        var = bucket_of(dim, size)
        self.sizes[var] = size
        return var.index
