"""A graph dealt out to the stages of a pipeline, with a transfer wherever a value changes stage.

A mark draws what is computed from it to its stage, and so a gradient goes back the way that its
value came. What no mark draws is computed on each stage that needs it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lumora.distributed.exchanges import Transfer, transferred
from lumora.distributed.layouts import REARRANGING, base, most_bytes
from lumora.distributed.marks import mark_of
from lumora.distributed.stages import has_moves
from lumora.errors import ShapeError
from lumora.graph import Graph, Node, make, walk

EVERY = -1  # In the place of a stage: each has a copy of its own.
_LIGHT_BYTES = 256  # Counters and keys, which every stage sooner keeps than is sent.


class Held(NamedTuple):
    """A result on its stage. `key` is its number, or the state that it is the new value of."""

    key: int | Node
    stage: int
    node: Node


@dataclass(frozen=True, eq=False)
class HostLoop:
    """A scan with exchanges in it. `operands` has the number and stage of each that it takes."""

    loop: Any
    results: list[Held]
    operands: list[tuple[int, int]]
    spans_stages: bool


class Dealer:
    """`kept` has the new value of each state or carry, and `owners` the stages of some of them.

    Results that nothing draws are computed on the stage `first`.
    """

    def __init__(
        self,
        outputs: Sequence[Node],
        kept: Mapping[Node, Node],
        owners: Mapping[Node, int],
        stages: Sequence[int],
        tags: Iterator[int],
    ) -> None:
        self._stages, self._tags, self._first = stages, tags, stages[0]
        self._order = walk([*outputs, *kept.values()])
        self._homes: dict[Node, int] = {}
        self._pulls: dict[Node, int] = {}
        self._bodies: dict[Node, Dealer] = {}
        for node in self._order:
            self._place(node)
        self.goals: list[Held] = [
            Held(i, self._homes.get(x, self._first), x) for i, x in enumerate(outputs)
        ]
        self.owners = self._owners(kept, owners)
        self._homes |= {x: owner for x, owner in self.owners.items() if owner != EVERY}
        for leaf, new in kept.items():
            owner = self.owners[leaf]
            self.goals += [Held(leaf, x, new) for x in (stages if owner == EVERY else [owner])]
        self.wanted = self._wanted(self.goals)

    def results(self) -> list[Held]:
        on: dict[tuple[Node, int], Node] = {}
        for node in self._order:
            if node in self._bodies:
                inside = self._bodies[node]
                on |= dict.fromkeys(((node, x) for x in self._stages), inside._loop(node, on))
                continue
            made = self._made_on(node, self.wanted[node])
            for stage in made:
                on[node, stage] = self._on_stage(node, stage, on)
            for stage in sorted(self.wanted[node] - set(made)):
                transfer = Transfer(made[0], stage, next(self._tags))
                on[node, stage] = transferred(on[node, made[0]], transfer)
        return [goal._replace(node=on[goal.node, goal.stage]) for goal in self.goals]

    def _place(self, node: Node) -> None:
        if move := mark_of(node):
            if (last := max(move.source, move.target)) not in self._stages:
                problem = f"stage {last} is marked, but the last of this mesh is {self._stages[-1]}"
                raise ShapeError(f"{problem}: give it more pipeline ranks ({node.line})")
            self._homes[node] = self._pulls.get(node.inputs[0], move.source)
            self._pulls[node] = move.target
        elif node.op == "scan" and has_moves(node.attr.body):
            self._bodies[node] = self._inside(node, self._stages)
        elif node.op == "result" and (inside := self._bodies.get(node.inputs[0])):
            self._homes[node] = self._pulls[node] = inside._stage_of(node)
        elif drawn := [x for x in node.inputs if x in self._pulls]:
            largest = max(drawn, key=lambda x: most_bytes(base(x)))
            self._homes[node] = self._pulls[node] = self._pulls[largest]

    def _owners(self, kept: Mapping[Node, Node], given: Mapping[Node, int]) -> dict[Node, int]:
        """What is written lives where it is computed, and the rest where it is first read."""
        drawn = [Held(x, self._pulls[new], new) for x, new in kept.items() if new in self._pulls]
        wanted, light = self._wanted(self.goals + drawn), set[Node]()
        for node in self._order:
            is_small = most_bytes(node) <= _LIGHT_BYTES and node not in self._pulls
            if is_small and node.op != "scan" and light.issuperset(node.inputs):
                light.add(node)
        owners = {}
        for leaf, new in ({x: x for x in self._order if x.op == "state"} | dict(kept)).items():
            readers = wanted[new] or wanted[leaf] or {self._first}
            owners[leaf] = EVERY if new in light else self._pulls.get(new, min(readers))
        return owners | dict(given)

    def _wanted(self, goals: Sequence[Held]) -> defaultdict[Node, set[int]]:
        wanted = defaultdict[Node, set[int]](set)
        for goal in goals:
            wanted[goal.node].add(goal.stage)
        for node in reversed(self._order):
            if node in self._bodies:
                for number, stage in self._bodies[node]._operands(node):
                    wanted[node.inputs[number]].add(stage)
            elif wanted[node]:
                for x in node.inputs:
                    wanted[x].update(self._made_on(node, wanted[node]))
        return wanted

    def _made_on(self, node: Node, wanted: set[int]) -> list[int]:
        is_fixed = node in self._homes and node.op not in REARRANGING
        return [self._homes[node]] if is_fixed and wanted else sorted(wanted)

    def _on_stage(self, node: Node, stage: int, on: Mapping[tuple[Node, int], Node]) -> Node:
        if mark_of(node):
            return on[node.inputs[0], stage]
        if node.op == "scan" and any(x.op == "exchange" for x in node.attr.body.nodes(deep=True)):
            return self._inside(node, [stage])._loop(node, on)
        inputs = tuple(on[x, stage] for x in node.inputs)
        return make(node.op, inputs, node.dtype, node.shape, node.attr, node.line)

    def _inside(self, scan: Node, stages: Sequence[int]) -> "Dealer":
        body: Graph = scan.attr.body
        carries = dict(zip(body.inputs[: scan.attr.carries], body.outputs, strict=False))
        return Dealer(body.outputs[len(carries) :], carries, {}, stages, self._tags)

    # These three are asked of the dealer of a scan's body.

    def _stage_of(self, result: Node) -> int:
        loop = result.inputs[0].attr
        if result.attr >= loop.carries:
            return self.goals[result.attr - loop.carries].stage
        owner = self.owners[loop.body.inputs[result.attr]]
        return self._first if owner == EVERY else owner

    def _operands(self, scan: Node) -> list[tuple[int, int]]:
        found = []
        for number, x in enumerate(scan.attr.body.inputs):
            carried = [goal.stage for goal in self.goals if goal.key is x]
            found += [(number, stage) for stage in carried or sorted(self.wanted[x])]
        return found

    def _loop(self, scan: Node, on: Mapping[tuple[Node, int], Node]) -> Node:
        operands = self._operands(scan)
        attr = HostLoop(scan.attr, self.results(), operands, len(self._stages) > 1)
        inputs = tuple(on[scan.inputs[number], stage] for number, stage in operands)
        return make("loop", inputs, scan.dtype, (), attr, scan.line)
