"""The limits of a `.lumora` file, and checks for the untrusted JSON values in one.

The limits bound the time and memory that opening a file takes. The writer refuses what the reader
would. A failed check raises `ValueError`, which the reader reports as a damaged file.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from math import prod
from typing import Any

from lumora.errors import ShapeError
from lumora.graph import depends_on_data, dtypes
from lumora.graph import index as ix
from lumora.graph.node import Graph

MAX_MANIFEST_BYTES = 128 << 20
MAX_SIDE_BYTES = 128 << 20
MAX_VARIANTS = 81  # Four dimensions with the default three buckets each.
MAX_AXES = 64  # As in NumPy.
MAX_ELEMENTS = 1 << 56  # Offsets in bytes then fit in 63 bits.
MAX_ARRAY_BYTES = 1 << 40
_MAX_DIMS = 64
SIDE_FILE_NAME = re.compile(r"(\w[\w.-]{0,99}/)?\w[\w.-]{0,99}", re.ASCII)
# Sizes are equal if their text is, so a name must not look like arithmetic.
_DIM_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)
_DTYPES = {dtype.name: dtype for dtype in dtypes.ALL}


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def as_int(x: Any, low: int = 0, high: int = MAX_ELEMENTS) -> int:
    expect(type(x) is int and low <= x <= high, f"{x!r:.30} is not from {low} to {high}")
    return int(x)


def as_text(x: Any) -> str:
    """Text that is safe to show in a message."""
    expect(
        isinstance(x, str) and len(x) <= 1000 and x.isprintable(), f"{x!r:.30} is not a valid name"
    )
    return str(x)


def as_dtype(name: Any) -> dtypes.DType:
    expect(name in _DTYPES, f"there is no data type {name!r:.30}")
    return _DTYPES[name]


def item_at(items: Sequence[Any], position: Any) -> Any:
    """`items[position]`, refusing a negative position."""
    return items[as_int(position, 0, len(items) - 1)]


def check_dim_names(names: Collection[str]) -> None:
    if len(names) > _MAX_DIMS:
        raise ShapeError(f"a file holds {_MAX_DIMS} dimensions, not {len(names)}")
    for name in names:
        if not _DIM_NAME.fullmatch(name):
            raise ShapeError(f"a dimension's name must be an ASCII identifier, not {name!r:.70}")


def bound_before_data(size: ix.Index) -> int:
    """A size's upper bound. A data-dependent one counts as 1: it is checked when it is known."""
    return 1 if depends_on_data(size) else ix.high(size)


def check_array_sizes(graphs: Iterable[Graph]) -> None:
    """Only inputs and results are limited: a far larger product may never be materialised."""
    for graph in graphs:
        for node in (*graph.inputs, *graph.results):
            shape = [bound_before_data(size) for size in node.shape]
            if prod(shape) * node.dtype.itemsize > MAX_ARRAY_BYTES:
                raise ShapeError(f"an input or an output may reach {shape}, which is over 1 TiB")
