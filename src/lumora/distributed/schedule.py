"""One rank's steps, in an order that all ranks agree on.

Every exchange has a level: the most rounds of exchanges that must follow it. All ranks go through
the levels from the highest down, so none waits for another that waits for it. Exchanges of one
level start together, which is what gathers a model's gradients in buckets.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lumora.distributed.exchanges import Collective, Transfer
from lumora.distributed.pipeline import Held, HostLoop
from lumora.distributed.segments import COMMIT, Segment, segments
from lumora.graph import Node, check_indices, primitives, rebuild, walk


class Exchange(NamedTuple):
    """A transfer has only an `operand` on its source, and only a `result` on its target."""

    what: Collective | Transfer
    operand: Node | None
    result: Node | None


class Round(NamedTuple):
    exchanges: list[Exchange]


class Loop(NamedTuple):
    """`operands` and `results` are by their numbers in the scan."""

    scan: HostLoop
    body: "Schedule"
    operands: dict[int, Node]
    results: dict[int, Node]


Step: TypeAlias = Segment | Round | Loop


class Schedule(NamedTuple):
    """`spent` has the values that each step is the last to read.

    In a loop, the first `forward` steps of a turn may run before the turn before it has ended.
    `commit` has the updates that wait for the ranks' vote, and `in_range` says that it cannot fail.
    """

    steps: list[Step]
    spent: list[list[Node]]
    results: dict[int | Node, Node]
    forward: int
    commit: Segment | None
    in_range: Node | None


def schedule(
    results: Sequence[Held], stage: int, leaves: Mapping[Node, Node], defers_updates: bool = False
) -> Schedule:
    """`leaves` has the weight or state that stands in for each input or state of the graph."""
    roots = rebuild([x.node for x in results], leaves)
    own = {x.key: root for x, root in zip(results, roots, strict=True) if x.stage == stage}
    order = walk(roots)
    levels, mine = _levels(order), _reached(order, list(own.values()), stage)
    crossings = [x for x in order if x in mine and x.op in ("exchange", "loop")]
    arriving = [x for x in order if x in mine and _is_arriving(x, stage)]
    stand_ins = {x: primitives.placeholder(x.dtype, x.shape) for x in arriving}
    sent = [x for node in crossings for x in _operands(node, stage).values()]
    needed = [*sent, *own.values()]
    values, in_range = rebuild(needed, stand_ins), None
    if defers_updates:
        values, in_range = check_indices(values)
    plain = dict(zip(needed, values, strict=True))

    rounds, loops = defaultdict[int, list[Exchange]](list), defaultdict[int, list[Loop]](list)
    due, held = list[tuple[Node, int]](), dict[Node, int]()
    for node in crossings:
        level, operands = levels[node], {i: plain[x] for i, x in _operands(node, stage).items()}
        if node.op == "exchange":
            rounds[level].append(Exchange(node.attr, operands.get(0), stand_ins.get(node)))
        else:
            given = {x.attr: stand_ins[x] for x in arriving if x.inputs[0] is node}
            loops[level].append(loop := _loop(node.attr, stage, operands, given))
            for x in operands.values():
                held[x] = min(held.get(x, level), level)
            operands = loop.operands
        due += [(x, level + 1) for x in operands.values()]
    states = [key for key in own if isinstance(key, Node) and key.op == "state"]
    updates = {leaves[key]: plain[own.pop(key)] for key in states}
    kept = {key: plain[x] for key, x in own.items()}
    final = [*kept.values(), *([in_range] if in_range else [])]
    computed = segments(due + [(x, 0) for x in final], updates, held, defers_updates)
    commit = computed.get(COMMIT)

    steps, forward = list[Step](), 0
    turning = _turning_level(order, levels, [x.key for x in results])
    for level in range(max(levels.values(), default=0), -1, -1):
        forward = len(steps) if level == turning else forward
        steps += [Round(rounds[level])] if rounds[level] else []
        steps += loops[level] + ([computed[level]] if level in computed else [])
    spent = _spent(steps, {*final, *(commit.reads if commit else [])})
    return Schedule(steps, spent, kept, forward, commit, in_range)


def _spent(steps: Sequence[Step], kept: set[Node]) -> list[list[Node]]:
    spent = []
    for step in reversed(steps):
        if isinstance(step, Round):
            reads = {x.operand for x in step.exchanges if x.operand}
        else:
            reads = set(step.reads if isinstance(step, Segment) else step.operands.values())
        spent.append(list(reads - kept))
        kept |= reads
    return spent[::-1]


def _levels(order: list[Node]) -> defaultdict[Node, int]:
    levels = defaultdict[Node, int](int)
    for node in reversed(order):
        level = levels[node] + (node.op in ("exchange", "loop"))
        for x in node.inputs:
            levels[x] = max(levels[x], level)
    return levels


def _operands(node: Node, stage: int) -> dict[int, Node]:
    """Those that lie on this stage."""
    if node.op == "loop":
        pairs = zip(node.attr.operands, node.inputs, strict=True)
        return {number: x for (number, where), x in pairs if where == stage}
    is_elsewhere = isinstance(node.attr, Transfer) and node.attr.source != stage
    return {} if is_elsewhere else dict(enumerate(node.inputs))


def _reached(order: list[Node], own: list[Node], stage: int) -> set[Node]:
    """What this stage computes or takes part in: for its own results, or for another's."""
    mine = set(own)
    for node in reversed(order):
        is_sent = isinstance(node.attr, Transfer) and node.attr.source == stage
        if node in mine or is_sent or (node.op == "loop" and node.attr.spans_stages):
            mine.update([node, *_operands(node, stage).values()])
    return mine


def _is_arriving(node: Node, stage: int) -> bool:
    if node.op == "result":
        return node.inputs[0].op == "loop"
    return node.op == "exchange" and getattr(node.attr, "target", stage) == stage


def _loop(scan: HostLoop, stage: int, operands: dict[int, Node], results: dict[int, Node]) -> Loop:
    """A weight or a state stays itself in the body, where its kernels can choose its layout."""
    inputs, first = scan.loop.body.inputs, scan.loop.carries + scan.loop.sequences
    fixed = {i: x for i, x in operands.items() if i >= first and x.op in ("weight", "state")}
    body = schedule(scan.results, stage, {inputs[i]: x for i, x in fixed.items()})
    return Loop(scan, body, {i: x for i, x in operands.items() if i not in fixed}, results)


def _turning_level(
    order: list[Node], levels: Mapping[Node, int], keys: Sequence[int | Node]
) -> int | None:
    """Where the first value goes back to an earlier stage, unless a carry is read before that."""
    backward = [
        levels[x]
        for x in order
        if (x.op == "loop" and x.attr.spans_stages)
        or (isinstance(x.attr, Transfer) and x.attr.target < x.attr.source)
    ]
    carried = [levels.get(key, 0) for key in keys if isinstance(key, Node)]
    return max(backward) if backward and max(carried, default=0) <= max(backward) else None
