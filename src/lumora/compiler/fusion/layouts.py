"""Gives intermediates and weights their layouts. `ir/packing.py` moves a weight's values to match.

A layout is an index map on an edge. Each kernel reads and writes any layout directly, so a
conversion is never a kernel of its own: its price is in the strides of the kernels around it.
"""

from collections.abc import Iterable

from lumora.compiler.fusion.dataflow import Dataflow
from lumora.compiler.fusion.regions import Innermost, Layouts, build_group
from lumora.graph.node import ARGUMENTS, Node

ROW_MAJOR = "row-major"


def free_intermediates(dataflow: Dataflow, results: Iterable[Node]) -> list[Node]:
    """The nodes whose layout nobody sees but the kernels of this block."""
    fixed = {*results}
    for node, operands in dataflow.predecessors.items():
        if node.op == "scatter":  # It may take over its base's memory.
            fixed |= {node, node.inputs[0]}
        elif node.op in ("scan", "result"):
            fixed.update(operands)
    written = (x for group in dataflow.groups.values() for x in (group.nodes[0], *group.siblings))
    return [x for x in written if x not in fixed and x.op not in ARGUMENTS]


def layout_decision(node: Node) -> str:
    """Arrays of one shape share a decision, so repeated layers share their kernels."""
    return f"layout {node.dtype.name}{list(node.shape)}"


def legal_layouts(node: Node, width: int) -> dict[str, Innermost]:
    """Any static axis may go innermost, as a whole or in blocks of `width`."""
    found = {}
    for axis, size in enumerate(node.shape[:-1]):
        if isinstance(size, int) and size > 1 and any(n != 1 for n in node.shape[axis + 1 :]):
            found[f"axis {axis} last"] = Innermost(axis, size)
            if size > width and size % width == 0:
                found[f"axis {axis} blocked"] = Innermost(axis, width)
    return found


def lay_out(dataflow: Dataflow, layouts: Layouts) -> Dataflow:
    """Rebuilds each kernel that touches one of these nodes, so that it indexes the new layout."""
    groups = dict(dataflow.groups)
    for root, group in groups.items():
        if not layouts.keys().isdisjoint(group.nodes):
            groups[root] = build_group(root, set(group.nodes), layouts, group.siblings)
    return dataflow._replace(groups=groups)
