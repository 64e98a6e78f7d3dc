"""The error for a launch that met an index out of range.

Kernels only set a flag, so the error lists every place that indexes, with the size of its axis.
"""

from lumora.errors import BoundsError
from lumora.graph.index import Sizes, concrete
from lumora.graph.node import Graph, indices_of

_MAX_LINES = 8  # A large model indexes in many places, and the message should stay readable.
_USUAL_CAUSES = (
    "a class label that is negative or not below the number of classes, a token id beyond the "
    "vocabulary, or a position past the end of a table or cache"
)


def bounds_error(graph: Graph, sizes: Sizes, where: str = "") -> BoundsError:
    """`sizes` are the dynamic sizes of the call that failed. `where` may name a rank."""
    axis_sizes: dict[str, set[int]] = {}
    for node in graph.nodes(deep=True):
        if indices := indices_of(node):
            indexed = concrete(node.inputs[0].shape[: len(indices)], sizes)
            axis_sizes.setdefault(node.line, set()).update(indexed)
    places = [
        f"{line} (axis size {' or '.join(map(str, sorted(indexed)))})"
        for line, indexed in axis_sizes.items()
    ]
    if len(places) > _MAX_LINES:
        places[_MAX_LINES:] = [f"and {len(places) - _MAX_LINES} more"]
    lines = f"one of {', '.join(places)}" if len(places) > 1 else "".join(places)
    problem = "an index is outside its axis" + (f", {where}," if where else "")
    return BoundsError(f"{problem} at {lines}. Usual causes: {_USUAL_CAUSES}")
