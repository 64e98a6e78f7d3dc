"""Horizontal fusion: kernels that would each compute the same reduction become one kernel.

Attention's backward pass is an example: the gradients of the keys and of the values both
recompute the scores. So does that of the queries, along the other axis: see `ir/crossing.py`.
"""

from collections import defaultdict
from collections.abc import Callable
from graphlib import CycleError, TopologicalSorter

from lumora.compiler.algebra.moments import in_one_pass, is_square
from lumora.compiler.fusion.dataflow import Dataflow
from lumora.compiler.fusion.index_maps import Position, is_reduced, output_axes
from lumora.compiler.fusion.regions import FusionGroup, build_group
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.crossing import shared_values
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import loads
from lumora.graph import index as ix
from lumora.graph.node import Node


def fuse_siblings(
    dataflow: Dataflow, is_preferred: Callable[[int, int], bool], may_cross: bool
) -> Dataflow:
    """Fuses earlier kernels into a later one, if `is_preferred(merged work, separate work)`."""
    groups, predecessors = dict(dataflow.groups), dataflow.predecessors
    sharers = defaultdict(list)
    for node, group in groups.items():
        if node.op != "scatter":
            for reduction in group.reductions:
                sharers[reduction].append(node)

    def is_unmerged(node: Node) -> bool:
        return node in groups and not groups[node].siblings

    # A kernel leads only once, so it starts with the reduction that the most kernels share.
    for reduction, nodes in sorted(sharers.items(), key=lambda item: -len(item[1])):
        while nodes:
            leader = nodes.pop()
            if not is_unmerged(leader):
                continue
            for sibling in filter(is_unmerged, reversed(nodes)):
                merged = _merge(groups[leader], groups[sibling], reduction, may_cross)
                separate_work = _work(groups[leader]) + _work(groups[sibling])
                if merged is None or not is_preferred(_work(merged), separate_work):
                    continue
                new_predecessors = predecessors | {sibling: [leader], leader: merged.operands}
                if _is_acyclic(new_predecessors):
                    groups[leader], predecessors = merged, new_predecessors
                    del groups[sibling]
    return Dataflow(groups, predecessors)


def fuse_moments(dataflow: Dataflow) -> Dataflow:
    """Fuses a mean's kernel into its variance's, so that one pass can give both."""
    groups, predecessors = dict(dataflow.groups), dict(dataflow.predecessors)
    for node, group in dataflow.groups.items():
        squares = (x.args[0] for x in group.region.exprs if x.op == "sum")
        if group.siblings or node.op == "scatter" or not any(map(is_square, squares)):
            continue
        node_of = dict(zip(group.region.buffers, group.nodes, strict=True))
        for load in loads(*group.region.values):
            mean, at = node_of[load.attr.buffer], load.attr.at
            if mean not in groups or not groups[mean].reductions or groups[mean].siblings:
                continue
            if mean.op == "scatter" or load.parts or not load.free <= {*output_axes(node.shape)}:
                continue
            merged = build_group(node, {*group.nodes, *groups[mean].nodes}, {}, {mean: at})
            new_predecessors = predecessors | {mean: [node], node: merged.operands}
            is_legal = _writes_all_of_last_result(merged.region) and in_one_pass(merged.region)
            if is_legal and _is_acyclic(new_predecessors):
                groups[node], predecessors = merged, new_predecessors
                del groups[mean]
                break
    return Dataflow(groups, predecessors)


def _merge(
    leader: FusionGroup, other: FusionGroup, reduction: Node, may_cross: bool
) -> FusionGroup | None:
    """None unless the leader's loops can write every element of the other's result."""
    position = _position(leader, other, reduction, may_cross)
    if not position or ex.loaded_values(position):  # Indices from data may miss some elements.
        return None
    siblings = {**leader.siblings, other.nodes[0]: position}
    merged = build_group(leader.nodes[0], {*leader.nodes, *other.nodes}, {}, siblings)
    return merged if _writes_all_of_last_result(merged.region) else None


def _position(
    leader: FusionGroup, other: FusionGroup, reduction: Node, may_cross: bool
) -> Position | None:
    """Which element of the other's result needs the same part of `reduction` as the leader's."""
    leader_at, leader_shape = leader.reductions[reduction], leader.nodes[0].shape
    other_at, other_shape = other.reductions[reduction], other.nodes[0].shape
    own_axes = tuple(axis.index for axis in output_axes(other_shape))
    if (other_at, other_shape) == (leader_at, leader_shape):
        return own_axes
    # Axes that index the reduction are matched through it, and the others are paired in order.
    matched = {0: 0, **{a: b for a, b in zip(other_at, leader_at, strict=True) if a != 0}}
    if may_cross:  # Where each sums over what the other keeps, the kept axes are matched.
        matched = {a: matched.get(b, b) if _is_summed(b) else b for a, b in matched.items()}
    used = {var for index in leader_at for var in ix.free(index)}
    spare = (axis.index for axis in output_axes(leader_shape) if axis.high and axis not in used)
    position = tuple(matched[axis] if axis in matched else next(spare, 0) for axis in own_axes)
    return None if any(map(_is_summed, position)) else position


def _is_summed(position: ix.Index) -> bool:
    return any(map(is_reduced, ix.free(position)))


def _work(group: FusionGroup) -> int:
    sums = (x for x in ex.walk(shared_values(group.region)) if x.op == "sum")
    return sum(ex.volume({*ex.axes_of(x), *x.attr}) for x in sums)


def _writes_all_of_last_result(region: Region) -> bool:
    first, *_, last = region.targets
    if any(ix.low(axis.extent) <= 0 for axis in region.axes):
        return False
    if (last.at, last.buffer.shape) == (first.at, first.buffer.shape):
        return True
    # Each dimension of more than one element needs a loop of its own, of the same length.
    dimensions = [pair for pair in zip(last.at, last.buffer.shape, strict=True) if pair != (0, 1)]
    loops = {(axis.index, axis.extent) for axis in region.axes}
    return len(loops.intersection(dimensions)) == len(dimensions)


def _is_acyclic(predecessors: dict[Node, list[Node]]) -> bool:
    try:
        TopologicalSorter(predecessors).prepare()
    except CycleError:
        return False
    return True
