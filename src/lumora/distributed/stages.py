"""Where a model is cut into stages: with equal weights on each, where the least crosses."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

from lumora.distributed.layouts import most_bytes
from lumora.distributed.marks import Move, mark_of, moved
from lumora.graph import Graph, Node, make, walk

_SLACK = 1 / 4  # Of a stage's weights: how far a cut may stray from an even share.


def has_moves(graph: Graph) -> bool:
    return any(isinstance(mark_of(x), Move) for x in graph.nodes(deep=True))


def cut_in_stages(roots: Sequence[Node], stages: int) -> tuple[Node, ...]:
    """`roots`, with a mark on each value that passes from one stage to another."""
    if stages == 1 or has_moves(Graph((), tuple(roots))):
        return tuple(roots)
    depths, first_use, last_use = _depths(roots)
    end = max(depths.values(), default=0) + 2
    weights, crossing = [0.0] * end, [0] * end
    for leaf in first_use:  # Tied weights are used at both ends.
        weights[first_use[leaf]] += most_bytes(leaf) / 2
        weights[last_use[leaf]] += most_bytes(leaf) / 2
    read_until = dict(depths)
    for node, depth in depths.items():
        for x in filter(depths.__contains__, _operands(node)):
            read_until[x] = max(read_until[x], depth)
    for node, depth in depths.items():
        crossing[depth] += most_bytes(node)
        crossing[read_until[node]] -= most_bytes(node)
    cuts = _cuts([*accumulate(weights)], [*accumulate(crossing)], stages)
    if len(cuts) < stages - 1:
        problem = f"this program has work for only {len(cuts) + 1} of {stages} pipeline stages"
        warnings.warn(f"{problem}: mark its stages with distributed.stage", stacklevel=1)
    return _marked(roots, {x: sum(cut < depth for cut in cuts) for x, depth in depths.items()})


def _operands(node: Node) -> tuple[Node, ...]:
    """The other operands of a call only tell its gradient where to go."""
    return node.inputs[:1] if node.op == "call" else node.inputs


def _depths(roots: Sequence[Node]) -> tuple[dict[Node, int], dict[Node, int], dict[Node, int]]:
    """The depth of each node that comes from both inputs and weights, and of each weight's uses."""
    depths: dict[Node, int] = {}
    from_inputs: set[Node] = set()
    held: dict[Node, set[Node]] = {}
    uses = defaultdict[Node, list[int]](list)
    for node in walk(roots):
        operands = _operands(node)
        if node.op == "input" or not from_inputs.isdisjoint(operands):
            from_inputs.add(node)
        leaves = {leaf for x in operands for leaf in held.get(x, ())}
        before = [depths[x] for x in operands if x in depths]
        if node in from_inputs and (leaves or before):
            depths[node] = max(before, default=0) + (node.op not in ("call", "result"))
            for leaf in leaves:
                uses[leaf].append(depths[node])
        else:
            held[node] = {node} if node.op in ("weight", "state") else leaves
    return depths, {x: min(at) for x, at in uses.items()}, {x: max(at) for x, at in uses.items()}


def _cuts(weights: list[float], crossing: list[int], stages: int) -> list[int]:
    """The last depth of each stage. Both lists have a figure for a cut after each depth."""
    cuts, share, taken = list[int](), weights[-1] / stages, 0.0
    for stage in range(1, stages):
        misses = {
            i: abs(x - stage * share) for i, x in enumerate(weights) if taken < x < weights[-1]
        }
        if not misses:
            break
        allowed = max(min(misses.values()), _SLACK * share)
        near = [depth for depth, miss in misses.items() if miss <= allowed]
        cuts.append(min(near, key=lambda depth: (crossing[depth], misses[depth])))
        taken = weights[cuts[-1]]
    return cuts


def _marked(roots: Sequence[Node], stages: dict[Node, int]) -> tuple[Node, ...]:
    new: dict[Node, Node] = {}
    for node in walk(roots):
        inputs, own = [new[x] for x in node.inputs], stages.get(node)
        for i, x in enumerate(_operands(node)):
            if own is not None and stages.get(x, own) != own:
                inputs[i] = moved(new[x], stages[x], own)
        new[node] = make(node.op, tuple(inputs), node.dtype, node.shape, node.attr, node.line)
    return tuple(new[x] for x in roots)
