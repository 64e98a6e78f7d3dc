"""Regions that would each compute the same large sum again become one, with several results."""

from collections import defaultdict
from graphlib import CycleError, TopologicalSorter

from lumora.compiler.fusion.index_maps import output_axes
from lumora.compiler.fusion.regions import FusionGroup, Panels, build
from lumora.compiler.ir import expr as ex
from lumora.graph import index as ix
from lumora.graph.index import Shape
from lumora.graph.node import Node


def join(
    regions: dict[Node, FusionGroup],
    reads: dict[Node, list[Node]],
    stored: set[Node],
    panels: Panels,
) -> None:
    """A later region takes an earlier one along. That leaves `regions`, and `reads` its leader."""
    sharers = defaultdict(list)
    for node, built in regions.items():
        for total in built.sums if node.op != "scatter" else ():
            sharers[total].append(node)
    for total, nodes in sharers.items():
        while nodes:
            leader, along = nodes.pop(), dict[Node, Shape]()
            for x in reversed(nodes) if _is_alone(leader, regions) else ():
                if not _is_alone(x, regions) or not (at := _position(x, leader, total, regions)):
                    continue
                both = build(leader, stored, panels, along | {x: at})
                changes = {x: [leader], leader: both.operands[len(both.region.targets) :]}
                saves = _work(both) < 0.9 * (_work(regions[leader]) + _work(regions[x]))
                if saves and _covers(both.region) and _has_order(reads | changes):
                    regions[leader], along[x] = both, at
                    reads |= changes
                    del regions[x]


def _is_alone(node: Node, regions: dict[Node, FusionGroup]) -> bool:
    return node in regions and len(regions[node].region.targets) == 1


def _position(x: Node, leader: Node, total: Node, regions: dict[Node, FusionGroup]) -> Shape | None:
    """Which element of `x` needs the part of `total` that each of the leader's does."""
    own, led = regions[x].sums[total], regions[leader].sums[total]
    used = set().union(*map(ix.free, led))
    spare = (a.index for a in output_axes(leader.shape) if a.high and a not in used)
    mine, pairs = tuple(a.index for a in output_axes(x.shape)), dict(zip(own, led, strict=True))
    if (own, x.shape) == (led, leader.shape):
        return mine
    at = tuple(0 if i == 0 else pairs[i] if i in pairs else next(spare, 0) for i in mine)
    return None if any(v.name.startswith("r") for i in at for v in ix.free(i)) else at


def _work(built: FusionGroup) -> int:
    sums = (x for x in built.region.exprs if x.op == "sum")
    return sum(ex.volume({*ex.axes_of(x), *x.attr}) for x in sums)


def _covers(region: ex.Region) -> bool:
    """Whether every element of the last result is written."""
    first, *_, last = region.targets
    moving = [pair for pair in zip(last.at, last.buffer.shape, strict=True) if pair != (0, 1)]
    axes = {(axis.index, axis.extent) for axis in region.axes}
    is_whole = (last.at, last.buffer.shape) == (first.at, first.buffer.shape)
    is_whole = is_whole or len(axes.intersection(moving)) == len(moving)
    return is_whole and all(ix.low(axis.extent) > 0 for axis in region.axes)


def _has_order(reads: dict[Node, list[Node]]) -> bool:
    try:
        TopologicalSorter(reads).prepare()
    except CycleError:
        return False
    return True
