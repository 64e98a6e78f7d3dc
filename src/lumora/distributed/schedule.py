"""Ordering one rank's computation and communication so that no two ranks deadlock.

A node's level is the longest chain of communication that depends on it. All ranks go through the
levels from the highest down to 0. The exchanges of one level start together, which is also what
lets a model's gradients be all-reduced in buckets.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from lumora.distributed.comm_ops import Collective, SendRecv
from lumora.distributed.segments import COMMIT, ComputeStep, split_into_segments
from lumora.distributed.stage_assignment import HostLoop, StageResult
from lumora.graph import Node, check_indices, primitives, rebuild, walk

_COMM_OPS = ("exchange", "loop")


class Exchange(NamedTuple):
    """A `SendRecv` has only an `operand` on its source stage, and only a `result` on its target."""

    op: Collective | SendRecv
    operand: Node | None
    result: Node | None


class CommStep(NamedTuple):
    exchanges: list[Exchange]

    @property
    def reads(self) -> list[Node]:
        return [x.operand for x in self.exchanges if x.operand]


class LoopStep(NamedTuple):
    """`operands` and `results` are keyed by their positions in the scan."""

    scan: HostLoop
    body: "RankSchedule"
    operands: dict[int, Node]
    results: dict[int, Node]

    @property
    def reads(self) -> list[Node]:
        return list(self.operands.values())


RankStep: TypeAlias = ComputeStep | CommStep | LoopStep


class RankSchedule(NamedTuple):
    steps: list[RankStep]
    dead_after: list[set[Node]]  # The values that each step is the last to read.
    results: dict[int | Node, Node]  # By output number, or in a loop by carry.
    forward_steps: int  # In a loop, this many steps may run before the previous iteration ends.
    commit: ComputeStep | None  # The updates that are deferred until the ranks have voted.
    in_range: Node | None  # Whether all indices are in range, so that `commit` cannot fail.


def build_schedule(
    results: Sequence[StageResult], stage: int, leaves: Mapping[Node, Node], defer: bool = False
) -> RankSchedule:
    """The steps of this `stage`. With `defer`, updates of states wait for the ranks' vote.

    `leaves` has the weight or state that takes the place of each state or loop operand.
    """
    roots = rebuild([x.node for x in results], leaves)
    own = {x.key: root for x, root in zip(results, roots, strict=True) if x.stage == stage}
    order = walk(roots)
    levels, involved = _levels(order), _involving(stage, order, set(own.values()))
    comm_nodes = [x for x in involved if x.op in _COMM_OPS]

    # Replacing what is received with placeholders leaves graphs with no communication in them.
    incoming = [x for x in involved if _is_received(x, stage)]
    received = {x: primitives.placeholder(x.dtype, x.shape) for x in incoming}
    sent = [x for node in comm_nodes for x in _operands_on(stage, node).values()]
    needed = [*sent, *own.values()]
    values, in_range = rebuild(needed, received), None
    if defer:
        values, in_range = check_indices(values)
    local = dict(zip(needed, values, strict=True))

    exchanges = defaultdict[int, list[Exchange]](list)
    loops = defaultdict[int, list[LoopStep]](list)
    # Each value to send, with the last level that may compute it. Levels count down, so
    # `level + 1` runs just before `level`.
    deadlines: list[tuple[Node, int]] = []
    loop_reads: list[tuple[Node, int]] = []  # What each loop reads, and the level that runs it.
    for node in comm_nodes:
        level, operands = levels[node], {i: local[x] for i, x in _operands_on(stage, node).items()}
        if node.op == "exchange":
            exchanges[level].append(Exchange(node.attr, operands.get(0), received.get(node)))
            deadlines += [(x, level + 1) for x in operands.values()]
        else:
            loop_results = {x.attr: received[x] for x in incoming if x.inputs[0] is node}
            loop = _loop_step(node.attr, stage, operands, loop_results)
            loops[level].append(loop)
            deadlines += [(x, level + 1) for x in loop.reads]
            loop_reads += [(x, level) for x in operands.values()]

    states = [key for key in own if isinstance(key, Node) and key.op == "state"]
    updates = {leaves[state]: local[own.pop(state)] for state in states}
    outputs = {key: local[x] for key, x in own.items()}
    final = [*outputs.values(), in_range] if in_range else list(outputs.values())
    segments = split_into_segments(deadlines + [(x, 0) for x in final], updates, loop_reads, defer)

    # Each level communicates, then runs its loops, and then computes.
    steps, forward_steps = list[RankStep](), 0
    backward_level = _first_backward_level(order, levels, results)
    for level in range(max(levels.values(), default=0), -1, -1):
        if level == backward_level:
            forward_steps = len(steps)
        if exchanges[level]:
            steps.append(CommStep(exchanges[level]))
        steps += loops[level]
        if level in segments:
            steps.append(segments[level])
    commit = segments.get(COMMIT)
    dead_after = _last_uses(steps, {*final, *commit.reads} if commit else set(final))
    return RankSchedule(steps, dead_after, outputs, forward_steps, commit, in_range)


def _last_uses(steps: Sequence[RankStep], live: set[Node]) -> list[set[Node]]:
    """Liveness analysis, from the values that are `live` after the last step."""
    dead_after = []
    for step in reversed(steps):
        dead_after.append(set(step.reads) - live)
        live.update(step.reads)
    return dead_after[::-1]


def _levels(order: list[Node]) -> defaultdict[Node, int]:
    levels = defaultdict[Node, int](int)
    for node in reversed(order):
        level = levels[node] + 1 if node.op in _COMM_OPS else levels[node]
        for x in node.inputs:
            levels[x] = max(levels[x], level)
    return levels


def _operands_on(stage: int, node: Node) -> dict[int, Node]:
    """The node's operands that this stage supplies, by position."""
    if node.op == "loop":
        pairs = zip(node.attr.operands, node.inputs, strict=True)
        return {position: x for (position, supplier), x in pairs if supplier == stage}
    is_sent_by_another = isinstance(node.attr, SendRecv) and node.attr.source != stage
    return {} if is_sent_by_another else dict(enumerate(node.inputs))


def _involving(stage: int, order: list[Node], own_results: set[Node]) -> list[Node]:
    """The nodes that this stage computes or takes part in, for its own results or another's."""
    involved = set(own_results)
    for node in reversed(order):
        is_sent = isinstance(node.attr, SendRecv) and node.attr.source == stage
        if node in involved or is_sent or (node.op == "loop" and node.attr.spans_stages):
            involved.update([node, *_operands_on(stage, node).values()])
    return [node for node in order if node in involved]


def _is_received(node: Node, stage: int) -> bool:
    """Whether communication, and not a compiled program, gives this stage the node's value."""
    if node.op == "result":
        return node.inputs[0].op == "loop"
    is_sent_elsewhere = isinstance(node.attr, SendRecv) and node.attr.target != stage
    return node.op == "exchange" and not is_sent_elsewhere


def _loop_step(
    scan: HostLoop, stage: int, operands: dict[int, Node], results: dict[int, Node]
) -> LoopStep:
    """A captured weight or state is not passed in: the body's kernels must choose its layout."""
    inputs, first_captured = scan.loop.body.inputs, scan.loop.carries + scan.loop.sequences
    bound = [i for i, x in operands.items() if i >= first_captured and x.op in ("weight", "state")]
    body = build_schedule(scan.results, stage, {inputs[i]: operands[i] for i in bound})
    return LoopStep(scan, body, {i: x for i, x in operands.items() if i not in bound}, results)


def _first_backward_level(
    order: list[Node], levels: Mapping[Node, int], results: Sequence[StageResult]
) -> int | None:
    """The level at which a value first goes back to an earlier stage, as a cotangent does.

    It is None if a carry is read before that, for then no step can run ahead of its iteration.
    """
    backward = [
        levels[x]
        for x in order
        if (x.op == "loop" and x.attr.spans_stages)
        or (isinstance(x.attr, SendRecv) and x.attr.target < x.attr.source)
    ]
    carries = [levels.get(x.key, 0) for x in results if isinstance(x.key, Node)]
    return max(backward) if backward and max(carries, default=0) <= max(backward) else None
