"""A cheap key for a call's arguments, by which a repeated call skips working out its signature.

Calls with equal keys have the same signature and the same dynamic sizes.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from lumora.graph import trees
from lumora.graph.device_array import to_memory
from lumora.graph.index import Affine, Sizes, Var
from lumora.graph.node import AnyArray
from lumora.graph.tensor import Tensor, held_array
from lumora.runtime.object_state import object_state
from lumora.runtime.signature import ArrayType, CallArguments, StaticValue

_STATIC_TYPES = frozenset({int, bool, str, type(None)})


def without_sizes(key: tuple[Any, ...]) -> tuple[Any, ...]:
    """`key` with each array's rank in place of its shape. An array's entries are dtype, shape."""
    parts = list(key)
    for i in range(0, len(parts) - 1, 2):
        if isinstance(parts[i], np.dtype):
            parts[i + 1] = len(parts[i + 1])
    return tuple(parts)


class ShapePattern(NamedTuple):
    """The shapes of a call's arrays, with a variable for each dynamic size, and its `sizes`.

    A loop such as decoding has a new length at every call. Matching this pattern finds the new
    sizes without working out the signature again.
    """

    shapes: list[tuple[int | Var, ...]]
    sizes: Sizes

    @classmethod
    def of(cls, call: CallArguments) -> "ShapePattern | None":
        """None if an integer argument gives a size."""
        if any(isinstance(x, StaticValue) and isinstance(x.value, Affine) for x in call.leaves):
            return None
        arrays = (x for x in call.leaves if isinstance(x, ArrayType))
        shapes = [
            tuple(n if isinstance(n, int) else next(iter(n.free)) for n in x.shape) for x in arrays
        ]
        return cls(shapes, call.sizes)

    def match(self, arrays: Iterable[AnyArray]) -> Sizes | None:
        """The sizes of a call with these arrays, if it has the same signature."""
        found: dict[Var, int] = {}
        for shape, array in zip(self.shapes, arrays, strict=True):
            for wanted, size in zip(shape, array.shape, strict=True):
                if isinstance(wanted, int):
                    if size != wanted:
                        return None
                elif (
                    not wanted.low <= size <= wanted.high or found.setdefault(wanted, size) != size
                ):
                    return None
        return {**self.sizes, **found}


def add_to_key(
    values: Iterable[Any], key: list[Any], arrays: list[AnyArray], depth: int = 0
) -> None:
    """Appends two entries to `key` for each container and leaf, and their arrays to `arrays`.

    It classifies values as `CallArguments` does, but tries the commonest types first.
    """
    for value in values:
        kind = type(value)
        if kind is np.ndarray and (dtype := value.dtype).isnative:
            key += dtype, value.shape
            arrays.append(value)
        elif kind is Tensor and (array := held_array(value)) is not None:
            key += array.dtype, array.shape
            arrays.append(array)
        elif kind in _STATIC_TYPES:
            key += kind, value
        elif kind is float:
            key += kind, None
            arrays.append(np.array(value))
        elif (kind is list or kind is tuple) and depth < trees.MAX_DEPTH:
            key += kind, len(value)
            add_to_key(value, key, arrays, depth + 1)
        elif (items := trees.children(value, depth)) is not None:
            key += kind, tuple(items)
            add_to_key(items.values(), key, arrays, depth + 1)
        elif isinstance(value, np.generic) or hasattr(value, "__dlpack__"):
            array = to_memory(value)
            key += array.dtype, array.shape
            arrays.append(array)
        else:
            key += kind, (value, object_state(value))
