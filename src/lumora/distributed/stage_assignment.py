"""Assigning each node to a pipeline stage, with a send and receive wherever a value changes stage.

What is computed from a boundary mark runs on the mark's target stage. A cotangent crosses the same
boundary in reverse, so the backward pass needs nothing more. A node that depends on no mark is
rematerialised on each stage that needs it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lumora.distributed import comm_ops
from lumora.distributed.comm_ops import FREE_VIEWS, bundle, max_bytes, strip_views, unbundle
from lumora.distributed.marks import mark_of
from lumora.distributed.stage_boundaries import has_stage_boundaries
from lumora.errors import ShapeError
from lumora.graph import Graph, Node, make, rewrite, walk

ALL_STAGES = -1  # As a state's owner: every stage keeps its own copy.
# Step counters and random keys are this small. Updating them on every stage beats sending them.
_MAX_REPLICATED_BYTES = 256


class StageResult(NamedTuple):
    """A value that `stage` must produce. `key` is its output number, or the state that it updates.

    In a scan's body, the carries take the place of states.
    """

    key: int | Node
    stage: int
    node: Node


@dataclass(frozen=True, eq=False)
class HostLoop:
    """The attribute of a `loop` node: a scan whose body communicates, and so runs from Python.

    For each input of the node, `operands` has its position in the scan, and its stage.
    """

    loop: Any
    results: list[StageResult]
    operands: list[tuple[int, int]]
    spans_stages: bool


class StageAssignment:
    """The stages of a graph's nodes. `results` then rewrites the graph to match.

    `updates` has the new value of each state, and `owners` the stages of the states that an earlier
    program placed. `tags` supplies a message tag for each send.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        updates: Mapping[Node, Node],
        owners: Mapping[Node, int],
        stages: Sequence[int],
        tags: Iterator[int],
    ) -> None:
        self._stages, self._tags, self._roots = stages, tags, [*outputs, *updates.values()]
        self._order = walk(self._roots)
        self._computed_on: dict[Node, int] = {}
        self._read_on: dict[Node, int] = {}  # Where its readers run. It differs only for a mark.
        self._bodies: dict[Node, StageAssignment] = {}  # For scans that span stages.
        for node in self._order:
            self._assign(node)
        self._goals: list[StageResult] = [
            StageResult(i, self._computed_on.get(x, stages[0]), x) for i, x in enumerate(outputs)
        ]
        self.owners = self._choose_owners(updates) | dict(owners)
        self._computed_on |= {x: stage for x, stage in self.owners.items() if stage != ALL_STAGES}
        for state, new in updates.items():
            holders = stages if self.owners[state] == ALL_STAGES else [self.owners[state]]
            self._goals += [StageResult(state, stage, new) for stage in holders]
        self._needed_on = self._find_needs(self._goals)

    def results(self) -> list[StageResult]:
        """The outputs and updates, with the sends and receives under them."""
        new = rewrite(self._roots, self._rewrite_node)
        return [goal._replace(node=unbundle(new[goal.node])[goal.stage]) for goal in self._goals]

    def _assign(self, node: Node) -> None:
        if boundary := mark_of(node):
            last = max(boundary.source, boundary.target)
            if last not in self._stages:
                problem = f"stage {last} is marked, but the last of this mesh is {self._stages[-1]}"
                raise ShapeError(f"{problem}: give it more pipeline ranks ({node.line})")
            self._computed_on[node] = self._read_on.get(node.inputs[0], boundary.source)
            self._read_on[node] = boundary.target
        elif node.op == "scan" and has_stage_boundaries(node.attr.body):
            self._bodies[node] = self._assign_body(node, self._stages)
        elif node.op == "result" and node.inputs[0] in self._bodies:
            stage = self._bodies[node.inputs[0]]._result_stage(node)
            self._computed_on[node] = self._read_on[node] = stage
        elif assigned := [x for x in node.inputs if x in self._read_on]:
            # The node joins its largest operand, so that the smaller ones are sent.
            largest = max(assigned, key=lambda x: max_bytes(strip_views(x)))
            self._computed_on[node] = self._read_on[node] = self._read_on[largest]

    def _choose_owners(self, updates: Mapping[Node, Node]) -> dict[Node, int]:
        """A state lives where its new value is computed, or else where it is first needed."""
        assigned = {state: new for state, new in updates.items() if new in self._read_on}
        goals = [StageResult(state, self._read_on[new], new) for state, new in assigned.items()]
        needed_on = self._find_needs(self._goals + goals)
        replicable = set[Node]()
        for node in self._order:
            is_small = max_bytes(node) <= _MAX_REPLICATED_BYTES and node.op != "scan"
            if is_small and node not in self._read_on and replicable.issuperset(node.inputs):
                replicable.add(node)
        owners = {}
        for state, new in ({x: x for x in self._order if x.op == "state"} | dict(updates)).items():
            first = min(needed_on[new] or needed_on[state] or self._stages)
            owners[state] = ALL_STAGES if new in replicable else self._read_on.get(new, first)
        return owners

    def _find_needs(self, goals: Sequence[StageResult]) -> defaultdict[Node, set[int]]:
        """The stages on which each node's value is needed."""
        needed_on = defaultdict[Node, set[int]](set)
        for goal in goals:
            needed_on[goal.node].add(goal.stage)
        for node in reversed(self._order):
            if node in self._bodies:
                for position, stage in self._bodies[node]._operand_stages(node):
                    needed_on[node.inputs[position]].add(stage)
            else:
                for x in node.inputs:
                    needed_on[x].update(self._producers(node, needed_on[node]))
        return needed_on

    def _producers(self, node: Node, needed_on: set[int]) -> list[int]:
        """The stages that compute the node: its own, or else all that need it."""
        is_pinned = node in self._computed_on and node.op not in FREE_VIEWS
        return [self._computed_on[node]] if is_pinned and needed_on else sorted(needed_on)

    def _rewrite_node(self, node: Node, inputs: tuple[Node, ...]) -> Node:
        """A bundle with the node's value on each stage that needs it."""
        if node in self._bodies:
            loop = self._bodies[node]._host_loop(node, inputs)
            return bundle(node, dict.fromkeys(self._stages, loop))
        producers = self._producers(node, self._needed_on[node])
        copies = {stage: self._copy_on(stage, node, inputs) for stage in producers}
        for stage in sorted(self._needed_on[node] - set(producers)):
            route = comm_ops.SendRecv(producers[0], stage, next(self._tags))
            copies[stage] = comm_ops.send_recv(copies[route.source], route)
        return bundle(node, copies)

    def _copy_on(self, stage: int, node: Node, inputs: tuple[Node, ...]) -> Node:
        if node.op == "scan" and any(x.op == "exchange" for x in node.attr.body.nodes(deep=True)):
            return self._assign_body(node, [stage])._host_loop(node, inputs)
        operands = [unbundle(x)[stage] for x in inputs]
        return operands[0] if mark_of(node) else node.with_inputs(operands)

    def _assign_body(self, scan: Node, stages: Sequence[int]) -> "StageAssignment":
        body: Graph = scan.attr.body
        carries = dict(zip(body.inputs[: scan.attr.carries], body.outputs, strict=False))
        return StageAssignment(body.outputs[len(carries) :], carries, {}, stages, self._tags)

    # The remaining methods are called on the assignment of a scan's body.

    def _result_stage(self, result: Node) -> int:
        loop = result.inputs[0].attr
        if result.attr >= loop.carries:
            return self._goals[result.attr - loop.carries].stage
        owner = self.owners[loop.body.inputs[result.attr]]
        return self._stages[0] if owner == ALL_STAGES else owner

    def _operand_stages(self, scan: Node) -> list[tuple[int, int]]:
        """The position of each operand of the scan, paired with each stage that needs it."""
        pairs = []
        for position, x in enumerate(scan.attr.body.inputs):
            carried_on = [goal.stage for goal in self._goals if goal.key is x]
            pairs += [(position, stage) for stage in carried_on or sorted(self._needed_on[x])]
        return pairs

    def _host_loop(self, scan: Node, inputs: tuple[Node, ...]) -> Node:
        operands = self._operand_stages(scan)
        attr = HostLoop(scan.attr, self.results(), operands, len(self._stages) > 1)
        copies = tuple(unbundle(inputs[position])[stage] for position, stage in operands)
        return make("loop", copies, scan.dtype, (), attr, scan.line)
