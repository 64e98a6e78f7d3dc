"""A graph as a sequence of regions and loops over storage that is not yet placed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from lumora.compiler.fusion.boundaries import cut
from lumora.compiler.fusion.horizontal import join
from lumora.compiler.fusion.regions import FusionGroup, Panels, build
from lumora.compiler.fusion.weight_layout import choose_panels
from lumora.compiler.target import Target
from lumora.graph import index as ix
from lumora.graph import primitives
from lumora.graph.index import Index, Var
from lumora.graph.node import ARGUMENTS, SNAPSHOT, Graph, Node, make, walk
from lumora.graph.rewriting import rebuild

LARGE_BYTES = 1 << 16
# The length of a loop that ends early is only a bound, often 2**63 - 1. Costs are estimated for at
# most this many iterations, so that the bound does not decide how long the search takes.
ASSUMED_ITERATIONS = 64


@dataclass(eq=False)
class Storage:
    """Memory for one value at a time: the launch's argument `slot`, or a part of the arena."""

    nbytes: int
    slot: int | None = None
    writable: bool = True
    merged: Storage | None = None  # The storage that took this one's place.

    @property
    def final(self) -> Storage:
        return self.merged.final if self.merged else self


class Task(NamedTuple):
    built: FusionGroup
    storage: list[Storage]  # One for each of the region's buffers. Those written come first.


class TaskLoop(NamedTuple):
    turn: Var
    length: Index
    body: list[Task | TaskLoop]
    carried: list[Storage]
    condition: Storage | None  # The carry that ends the loop early, if there is one.


class Partition(NamedTuple):
    steps: list[Task | TaskLoop]
    panels: Panels
    open: list[Node]  # See `Cuts`.


def arguments(graph: Graph) -> list[Node]:
    """What a launch is given memory for, after the arena and the outputs."""
    return [*graph.inputs, *(node for node in graph.nodes() if node.op in ("state", "weight"))]


def loop_lengths(graph: Graph) -> list[Index]:
    loops = [node.attr for node in graph.leaves("scan")]
    return [length for loop in loops for length in (loop.length, *loop_lengths(loop.body))]


def tasks(steps: Sequence[Task | TaskLoop], turns: int = 1) -> Iterator[tuple[Task, int]]:
    """Each task, with an estimate of how often it runs."""
    for step in steps:
        if isinstance(step, Task):
            yield step, turns
        else:
            most = ix.high(step.length)
            iterations = min(most, ASSUMED_ITERATIONS) if step.condition else most
            yield from tasks(step.body, turns * iterations)


def partition(graph: Graph, target: Target, flipped: Collection[str] = ()) -> Partition:
    """`flipped` names the open decisions to store or recompute that go against the default."""
    unpacked = _Planner({}, flipped, target.light).plan(graph)
    regions = (task.built for task, _ in tasks(unpacked.steps))
    panels = choose_panels(regions, target) if target.has_panels else {}
    return _Planner(panels, flipped, target.light).plan(graph) if panels else unpacked


def _fresh(node: Node, slot: int | None = None, writable: bool = True) -> Storage:
    return Storage(max(ix.high(ix.count(node.shape)), 0) * node.dtype.itemsize, slot, writable)


@dataclass
class _Planner:
    panels: Panels
    flipped: Collection[str]
    light: int
    homes: dict[Node, Storage] = field(default_factory=dict)
    open: list[Node] = field(default_factory=list)
    loops: int = 0

    def plan(self, graph: Graph) -> Partition:
        changed = dict(graph.updates)
        for slot, node in enumerate(arguments(graph), 1 + len(graph.outputs)):
            self.homes[node] = _fresh(node, slot, writable=node in changed)
        outputs = [(node, _fresh(node, slot)) for slot, node in enumerate(graph.outputs, 1)]
        updates = [(new, self.homes[state]) for state, new in graph.updates]
        return Partition(self.block(outputs, updates), self.panels, self.open)

    def block(
        self, outputs: list[tuple[Node, Storage]], updates: list[tuple[Node, Storage]]
    ) -> list[Task | TaskLoop]:
        """Steps that leave each node's value in its storage. `updates` overwrite what is read."""
        # Row-major memory is the same whatever its shape.
        goals = [(x.inputs[0] if x.op == "reshape" else x, to) for x, to in outputs + updates]
        roots = [node for node, _ in goals]
        nodes = walk(roots)
        snapshots = {x.inputs: x for x in nodes if x.op == "gather" and x.attr == SNAPSHOT}
        stored, choices = cut(nodes, [*roots, *snapshots.values()], self.flipped, self.light)
        self.open += choices
        computed = [node for node in nodes if node in stored and node not in self.homes]
        outside_loops = [x for x in computed if x.op not in ("scan", "result")]
        regions = {x: build(x, stored, self.panels, {}) for x in outside_loops}
        reads = {node: _reads(node, regions) for node in computed}
        for node in (x for x in computed if x.op == "scatter"):
            if snapshot := snapshots.get((node.inputs[0], *node.inputs[2:])):
                reads[node].append(snapshot)  # It comes first, so the scatter can write in place.
        join(regions, reads, stored, self.panels)
        computed = _in_order(reads)
        last_reader = {x: node for node in computed for x in reads[node]}
        steps: list[Task | TaskLoop] = []
        results: dict[Node, list[Storage]] = {}
        for node in computed:
            if node.op == "scan":
                results[node] = self.scan(node, steps)
            if node.op == "result":
                self.homes[node] = results[node.inputs[0]][node.attr]
            if node not in regions:
                continue
            self.homes |= {x: _fresh(x) for x in regions[node].operands if x not in self.homes}
            if node.op == "scatter":
                base = node.inputs[0]
                is_wanted = base in roots or base in regions[node].operands
                if self.homes[base].writable and last_reader[base] is node and not is_wanted:
                    self.homes[node] = self.homes[base]
                else:
                    steps.append(self.copy(base, self.homes[base], self.homes[node]))
            steps.append(Task(regions[node], [self.homes[x] for x in regions[node].operands]))
        return steps + self.deliver(goals, [to for _, to in updates], steps)

    def deliver(
        self,
        goals: list[tuple[Node, Storage]],
        overwritten: list[Storage],
        steps: list[Task | TaskLoop],
    ) -> list[Task]:
        """Have each value computed where it is wanted if that is safe, or else copy it there."""
        first_write: dict[Storage, int] = {}
        last_use: dict[Storage, float] = {}
        for i, step in enumerate(steps):
            for task, _ in tasks([step]):
                for storage in task.storage[: len(task.built.region.targets)]:
                    first_write.setdefault(storage.final, i)
                # A value may replace the very elements that it is computed from.
                apart = _read_apart(task) if step is task else task.storage
                last_use.update({storage.final: i - 0.5 for storage in task.storage})
                last_use.update({storage.final: i for storage in apart})
        last_use.update(dict.fromkeys((self.homes[node] for node, _ in goals), len(steps)))
        early, late = [], []
        for node, to in goals:
            home = self.homes[node]
            is_free = home.slot is None and home.merged is None and home not in overwritten
            if is_free and first_write.get(home, -1) > last_use.get(to, -1):
                home.merged = to
            elif home is not to and to not in overwritten:
                early.append(self.copy(node, home, to))
            elif home is not to:
                if home in overwritten:  # As in a swap: save it before anything is overwritten.
                    saved = _fresh(node)
                    early.append(self.copy(node, home, saved))
                    home = saved
                late.append(self.copy(node, home, to))
        return early + late

    def copy(self, node: Node, source: Storage, to: Storage) -> Task:
        return Task(build(node, set(), self.panels, {}, copy=True), [to, source])

    def scan(self, node: Node, steps: list[Task | TaskLoop]) -> list[Storage]:
        """Stacked results are carries too, into which each turn scatters one row."""
        loop, body = node.attr, node.attr.body
        self.loops += 1
        turn = Var(f"turn{self.loops}", 0, max(ix.high(loop.length) - 1, 0))
        row = loop.length - 1 - turn.index if loop.reverse else turn.index
        stand_ins: dict[Node, Node] = {}
        for i, (inner, outer) in enumerate(zip(body.inputs, node.inputs, strict=True)):
            if i < loop.carries:
                stand_ins[inner] = primitives.placeholder(outer.dtype, outer.shape)
                self.homes[stand_ins[inner]] = _fresh(outer)
                steps.append(self.copy(outer, self.homes[outer], self.homes[stand_ins[inner]]))
                continue
            # A weight stays itself, so that the body's kernels can choose its layout.
            is_weight = outer.op == "weight"
            whole = outer if is_weight else primitives.placeholder(outer.dtype, outer.shape)
            self.homes.setdefault(whole, Storage(0, writable=False, merged=self.homes[outer]))
            if i < loop.carries + loop.sequences:
                where = (row, *[0] * len(inner.shape)), (1,) * len(outer.shape)
                whole = make("slice", (whole,), outer.dtype, (1, *inner.shape), where, outer.line)
                whole = make("reshape", (whole,), outer.dtype, inner.shape, None, outer.line)
            stand_ins[inner] = whole
        results = list(rebuild(body.outputs, stand_ins))
        homes = [self.homes[stand_ins[x]] for x in body.inputs[: loop.carries]]
        for i, y in enumerate(results[loop.carries :], loop.carries):
            stack = primitives.placeholder(y.dtype, (loop.length, *y.shape))
            position = primitives.reshape(primitives.arange(1, row), ())
            results[i] = make("scatter", (stack, y, position), y.dtype, stack.shape, "set", y.line)
            homes.append(self.homes.setdefault(stack, _fresh(stack)))
        outside = self.homes
        self.homes = {x: outside[x] for x in walk(results) if x.op in ARGUMENTS}
        inside = self.block([], [*zip(results, homes, strict=True)])
        condition = homes[0] if loop.ends_early else None
        steps.append(TaskLoop(turn, loop.length, inside, homes, condition))
        self.homes = outside
        return homes


def _read_apart(task: Task) -> list[Storage]:
    """What a task writes, and what it reads anywhere but at the element that it writes."""
    region = task.built.region
    to, *others = region.targets
    loads = [x.attr for x in region.exprs if x.op == "load"]
    place = None if others or region.serial else to.buffer.offset(to.at)
    apart = {b for b, at, _ in loads if b.offset(at) != place}
    pairs = zip(region.buffers, task.storage, strict=True)
    return [home for b, home in pairs if b in apart or b.dtype != to.buffer.dtype or b is to.buffer]


def _reads(node: Node, regions: Mapping[Node, FusionGroup]) -> list[Node]:
    if node not in regions:
        return list(node.inputs)
    return [*regions[node].operands[1:], *node.inputs[: node.op == "scatter"]]


def _in_order(reads: Mapping[Node, list[Node]]) -> list[Node]:
    """As given, but what shrinks a large result comes as soon as it can, so that that may die."""
    readers: dict[Node, list[Node]] = defaultdict(list)
    for node, operands in reads.items():
        for x in operands:
            readers[x].append(node)
    done: dict[Node, None] = {}
    waiting = list(reads)[::-1]
    while waiting:
        if absent := [x for x in reads[waiting[-1]] if x in reads and x not in done]:
            waiting += absent
        elif (node := waiting.pop()) not in done:
            done[node] = None
            ready = [x for x in readers[node] if all(y in done or y not in reads for y in reads[x])]
            if (nbytes := _fresh(node).nbytes) > LARGE_BYTES:
                waiting += [x for x in reversed(ready) if _fresh(x).nbytes < nbytes]
    return list(done)
