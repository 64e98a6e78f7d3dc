"""Producer fusion: where there are windows, a kernel with one reader may become part of it.

The reader's tiles then compute what they need of it, halo included: see `tiling/halos.py`. That
keeps a wide intermediate in the cache, at the price of some repeated work.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from lumora.compiler.fusion.boundaries import MAX_DEPTH, decision_name
from lumora.compiler.fusion.dataflow import Dataflow
from lumora.compiler.fusion.regions import FusionGroup, Layouts, build_group
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.windows import has_windows
from lumora.graph.node import Node

MAX_CHAIN = 3  # The most kernels fused into one. Their depths add up, and later passes recurse.


class Edge(NamedTuple):
    producer: Node
    reader: Node

    @property
    def name(self) -> str:
        return f"fuse {decision_name(self.producer)} into {decision_name(self.reader)}"


def fusable_edges(dataflow: Dataflow, pinned: Collection[Node]) -> Iterator[Edge]:
    """`pinned` nodes must be in memory."""
    groups, readers = dataflow.groups, defaultdict(list)
    for node, operands in dataflow.predecessors.items():
        for operand in operands:
            readers[operand].append(node)
    for node, producer in groups.items():
        reader = groups.get(readers[node][0]) if len(readers[node]) == 1 else None
        if reader is None or node in pinned or not (_is_plain(producer) and _is_plain(reader)):
            continue
        if producer.has_gathers:  # Under a reader's padding, its indices would leave their range.
            continue
        # At a second position, the producer would be evaluated twice.
        buffer = reader.region.buffers[reader.nodes.index(node)]
        reads = [x for x in reader.region.exprs if x.op == "load" and x.attr.buffer == buffer]
        if len(reads) == 1 and (has_windows(producer.region) or has_windows(reader.region)):
            yield Edge(node, reader.nodes[0])


def _is_plain(group: FusionGroup) -> bool:
    region = group.region
    has_gathers = any(x.op == "load" and x.parts for x in region.exprs)
    is_simple = not (
        group.siblings or region.sizes or has_gathers or group.nodes[0].op == "scatter"
    )
    return is_simple and len(region.exprs) <= 2 * MAX_DEPTH and not _repeats_sums(region)


def _repeats_sums(region: Region) -> bool:
    """A norm reads its input in several passes, and each would compute the producer again."""
    return len({x.attr for x in ex.reductions(region.values)}) > 1


def fused_chains(edges: Collection[Edge]) -> dict[Node, list[Node]]:
    """For each kernel, the producers that are fused into it. `edges` are in topological order."""
    chains: dict[Node, list[Node]] = {}
    for edge in edges:
        members = [*chains.get(edge.reader, ()), *chains.get(edge.producer, ()), edge.producer]
        if len(members) < MAX_CHAIN:
            chains[edge.reader] = members
            chains.pop(edge.producer, None)
    return chains


def build_chain(
    groups: Mapping[Node, FusionGroup], root: Node, members: Collection[Node], layouts: Layouts
) -> FusionGroup:
    in_memory = {x for member in (root, *members) for x in groups[member].nodes} - {*members}
    return build_group(root, in_memory, layouts, groups[root].siblings)


def fuse_producers(
    dataflow: Dataflow, edges: Collection[Edge], chosen: Collection[str]
) -> Dataflow:
    groups, predecessors = dict(dataflow.groups), dict(dataflow.predecessors)
    for root, members in fused_chains([x for x in edges if x.name in chosen]).items():
        groups[root] = build_chain(dataflow.groups, root, members, {})
        predecessors[root] = groups[root].operands
        for member in members:
            del groups[member], predecessors[member]
    return Dataflow(groups, predecessors)
