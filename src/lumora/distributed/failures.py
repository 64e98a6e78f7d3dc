"""Keeping an out-of-range index on one rank from changing a state on any rank.

The ranks vote once in each call. If every index that can fail follows from the integer arguments,
a small program checks them, and the vote comes first. Otherwise it comes last: whole updates are
deferred until after it, and scatters save what they overwrite so that they can be rolled back.
"""

from lumora.graph import Graph, Node, check_indices, rewrite, walk


def plan_vote(graph: Graph) -> tuple[Graph | None, bool]:
    """A precheck if one is possible, and whether updates must be deferred instead.

    The precheck takes some of the graph's arguments, and returns whether all indices are in range.
    """
    in_range = check_indices(graph.results).in_range if graph.updates else None
    if in_range is None:
        return None, False
    if any(x.op in ("state", "scan") or x.dtype.kind not in "biu" for x in walk([in_range])):
        return None, True

    def drop_marks(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        return inputs[0] if node.op == "call" else None

    new = rewrite([in_range], drop_marks)
    return Graph(tuple(x for x in graph.inputs if x in new), (new[in_range],)), False
