"""A block after fusion: its kernels, and what each of them has to wait for."""

from collections.abc import Collection
from typing import NamedTuple

from lumora.compiler.fusion.regions import FusionGroup, build_group
from lumora.compiler.fusion.scans import BasicBlock
from lumora.graph.node import ARGUMENTS, Node


class Dataflow(NamedTuple):
    groups: dict[Node, FusionGroup]  # By their first result.
    # For each node that the block writes to memory, in order, the nodes that must come first.
    predecessors: dict[Node, list[Node]]


def build_dataflow(block: BasicBlock, materialised: Collection[Node]) -> Dataflow:
    """One kernel for each materialised node."""
    snapshots = {snapshot.inputs: snapshot for snapshot in block.snapshots}
    groups, predecessors = {}, {}
    for node in block.nodes:
        if node.op in ("scan", "result"):
            predecessors[node] = list(node.inputs)
        elif node in materialised and node.op not in ARGUMENTS:
            groups[node] = build_group(node, materialised, layouts={}, siblings={})
            predecessors[node] = groups[node].operands
        if node.op == "scatter":
            base, _, *indices = node.inputs
            predecessors[node].append(base)
            # Once its snapshot is taken, the scatter can write in place.
            if snapshot := snapshots.get((base, *indices)):
                predecessors[node].append(snapshot)
    return Dataflow(groups, predecessors)
