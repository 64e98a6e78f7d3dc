"""Choosing pipeline stage boundaries for a graph that has none marked.

The activations are ordered by depth. Each stage gets about the same bytes of weights, and among
the depths that allow that, its boundary is the one that the fewest bytes of activations cross.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from lumora.distributed.comm_ops import max_bytes
from lumora.distributed.marks import StageBoundary, mark_boundary, mark_of
from lumora.graph import Graph, Node, rewrite, walk

# How far a boundary may move from an even split, as a fraction of one stage's weights. It has to
# reach the end of a layer, where only the residual stream crosses.
_MAX_IMBALANCE = 1 / 4


def has_stage_boundaries(graph: Graph) -> bool:
    return any(isinstance(mark_of(x), StageBoundary) for x in graph.nodes(deep=True))


def add_stage_boundaries(roots: Sequence[Node], stages: int) -> tuple[Node, ...]:
    """`roots`, with a mark on each value that passes from one stage to another."""
    if stages == 1 or has_stage_boundaries(Graph((), tuple(roots))):
        return tuple(roots)
    depths, weight_uses = _depths(roots)
    boundaries = _choose_boundaries(*_bytes_by_depth(depths, weight_uses), stages)
    if len(boundaries) < stages - 1:
        found = f"this program has work for only {len(boundaries) + 1} of {stages} pipeline stages"
        warnings.warn(f"{found}: mark its stages with distributed.stage", stacklevel=1)
    stage_of = {x: sum(last < depth for last in boundaries) for x, depth in depths.items()}

    def mark_crossings(node: Node, inputs: tuple[Node, ...]) -> Node:
        marked = list(inputs)
        for i, x in enumerate(_data_inputs(node)):
            if x in stage_of and stage_of[x] != stage_of[node]:
                marked[i] = mark_boundary(inputs[i], stage_of[x], stage_of[node])
        return node.with_inputs(marked)

    new = rewrite(roots, mark_crossings)
    return tuple(new[x] for x in roots)


def _data_inputs(node: Node) -> tuple[Node, ...]:
    """A call's value is its first input. The others only serve differentiation."""
    return node.inputs[:1] if node.op == "call" else node.inputs


def _depths(roots: Sequence[Node]) -> tuple[dict[Node, int], dict[Node, list[int]]]:
    """The depth of each activation, and the depths at which each weight or state is used.

    An activation depends on both an input and a weight. Any stage can compute the other nodes.
    """
    depths: dict[Node, int] = {}
    from_inputs: set[Node] = set()
    weights_under: dict[Node, set[Node]] = {}  # For each node that is not an activation.
    weight_uses = defaultdict[Node, list[int]](list)
    for node in walk(roots):
        operands = _data_inputs(node)
        if node.op == "input" or not from_inputs.isdisjoint(operands):
            from_inputs.add(node)
        weights = {weight for x in operands for weight in weights_under.get(x, ())}
        operand_depths = [depths[x] for x in operands if x in depths]
        if node in from_inputs and (weights or operand_depths):
            step = 0 if node.op in ("call", "result") else 1  # These two do no work.
            depths[node] = max(operand_depths, default=0) + step
            for weight in weights:
                weight_uses[weight].append(depths[node])
        else:
            weights_under[node] = {node} if node.op in ("weight", "state") else weights
    return depths, weight_uses


def _bytes_by_depth(
    depths: dict[Node, int], weight_uses: dict[Node, list[int]]
) -> tuple[list[float], list[int]]:
    """For a boundary after each depth: the weight bytes before it, and the bytes that cross it."""
    length = max(depths.values(), default=0) + 2
    weight_changes, crossing_changes = [0.0] * length, [0] * length
    for weight, uses in weight_uses.items():
        for depth in (min(uses), max(uses)):  # Tied weights are used at both ends of a model.
            weight_changes[depth] += max_bytes(weight) / 2
    last_read = dict(depths)
    for node, depth in depths.items():
        for x in depths.keys() & _data_inputs(node):
            last_read[x] = max(last_read[x], depth)
    for node, depth in depths.items():
        crossing_changes[depth] += max_bytes(node)
        crossing_changes[last_read[node]] -= max_bytes(node)
    return list(accumulate(weight_changes)), list(accumulate(crossing_changes))


def _choose_boundaries(weights_before: list[float], crossing: list[int], stages: int) -> list[int]:
    """The last depth of each stage but the final one. There are fewer if the weights run out."""
    boundaries: list[int] = []
    total, share, assigned = weights_before[-1], weights_before[-1] / stages, 0.0
    for stage in range(1, stages):
        candidates = [depth for depth, x in enumerate(weights_before) if assigned < x < total]
        if not candidates:
            break
        imbalance = {depth: abs(weights_before[depth] - stage * share) for depth in candidates}
        limit = max(min(imbalance.values()), _MAX_IMBALANCE * share)
        balanced = [depth for depth in candidates if imbalance[depth] <= limit]
        boundaries.append(min(balanced, key=lambda depth: (crossing[depth], imbalance[depth])))
        assigned = weights_before[boundaries[-1]]
    return boundaries
