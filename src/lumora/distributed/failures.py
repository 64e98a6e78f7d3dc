"""How a mesh keeps a bad index on one rank from changing a state on any.

The ranks vote once in each call. If every index that can fail follows from the integer arguments,
a small program checks them and the vote comes first. Otherwise it comes last: whole updates wait
for it in a segment of their own, and scatters save what they overwrite, to be undone.
"""

from typing import NamedTuple

from lumora.errors import BoundsError
from lumora.graph import Graph, Node, check_indices, make, walk


class Protection(NamedTuple):
    """At most one is set. `precheck` takes some of the arguments, and gives one boolean."""

    precheck: Graph | None = None
    defers_updates: bool = False


def protection_for(graph: Graph) -> Protection:
    if not graph.updates or (in_range := check_indices(graph.results).in_range) is None:
        return Protection()
    nodes = walk([in_range])
    if any(x.op in ("state", "scan") or x.dtype.kind not in "biu" for x in nodes):
        return Protection(defers_updates=True)
    unmarked: dict[Node, Node] = {}
    for x in nodes:
        inputs = tuple(unmarked[operand] for operand in x.inputs)
        is_mark = x.op == "call"
        unmarked[x] = inputs[0] if is_mark else make(x.op, inputs, x.dtype, x.shape, x.attr, x.line)
    arguments = tuple(x for x in graph.inputs if x in unmarked)
    return Protection(Graph(arguments, (unmarked[in_range],)))


def bad_index(graph: Graph) -> BoundsError:
    """For a rank whose kernels have not met the index themselves."""
    indexing = (x for x in graph.nodes(deep=True) if x.op in ("gather", "scatter"))
    lines = ", ".join(list(dict.fromkeys(x.line for x in indexing))[:8])
    return BoundsError(
        f"an index is outside its axis, on this rank or another (at one of: {lines})"
    )
