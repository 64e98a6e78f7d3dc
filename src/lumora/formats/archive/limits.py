"""What a file may hold. The writer refuses what the reader would."""

import re
from collections.abc import Collection, Sequence
from math import prod

from lumora.errors import ShapeError
from lumora.formats.archive.function import Variant
from lumora.graph import index as ix

MOST_DIMS = 64
MOST_ARRAY_BYTES = 1 << 40
# Sizes are equal if their text is, so a name must not look like arithmetic.
_DIM_NAME = re.compile(r"[A-Za-z_]\w{0,63}", re.ASCII)


def check_dims(names: Collection[str]) -> None:
    if len(names) > MOST_DIMS:
        raise ShapeError(f"a file holds {MOST_DIMS} dimensions, not {len(names)}")
    for name in names:
        if not _DIM_NAME.fullmatch(name):
            raise ShapeError(f"a dimension's name must be an ASCII identifier, not {name!r:.70}")


def check_arrays(variants: Sequence[Variant]) -> None:
    """Only these are sure to be stored: a product within the graph may be far larger."""
    for graph, _ in variants:
        for node in (*graph.inputs, *graph.results):
            shape = [*map(ix.high, node.shape)]
            if prod(shape) * node.dtype.itemsize > MOST_ARRAY_BYTES:
                raise ShapeError(f"an input or an output may reach {shape}, which is over 1 TiB")
