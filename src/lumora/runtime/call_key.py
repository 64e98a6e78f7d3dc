"""A cheap key for a call's arguments, by which a repeated call skips working out its signature.

Calls with equal keys have the same signature and the same dynamic sizes.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from lumora.graph import trees
from lumora.graph.device_array import to_memory
from lumora.graph.node import AnyArray
from lumora.graph.tensor import Tensor, held_array

_STATIC_TYPES = frozenset({int, bool, str, type(None)})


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
            key += kind, value
