"""The plan: plain data that a back end runs as one launch."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from math import inf
from typing import Any, NamedTuple

from lumora.compiler.fusion.boundaries import THRIFTY, kind_of
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Buffer, Region, volume
from lumora.compiler.ir.plan import ARENA, KernelRun, Plan, PlanLoop
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.planning import dependencies
from lumora.compiler.planning.arena import Lifetime, place
from lumora.compiler.planning.dependencies import Footprint, Touch
from lumora.compiler.planning.tasks import (
    Partition,
    Storage,
    Task,
    TaskLoop,
    loop_lengths,
    partition,
    tasks,
)
from lumora.compiler.target import Target
from lumora.errors import LumoraError
from lumora.graph.index import Index, Var
from lumora.graph.node import Graph

SPARED_BYTES = 4 << 20  # Up to this size, a dead buffer keeps its memory for one more wave.


@dataclass
class Phase:
    """A kernel that does a region's work, or a part of it."""

    kernel: int
    region: Region
    program: TileProgram

    @cached_property
    def footprints(self) -> dict[Buffer, Footprint]:
        return dependencies.footprints(self.program)

    @cached_property
    def streams(self) -> list[tuple[int, int]]:
        loads = [x for x in self.region.exprs if x.op == "load" and x.free == ex.axes_of(x)]
        read = {x.attr.buffer: volume(ex.axes_of(x)) * x.dtype.itemsize for x in loads}
        weights = [(i, b) for i, b in enumerate(self.region.buffers) if b.scope == "weight"]
        return [(i, b.nbytes) for i, b in weights if 2 * read.get(b, 0) > b.nbytes]


class _Pending(NamedTuple):
    """A run whose memory is not yet placed."""

    phase: Phase
    used: list[Storage]
    written: list[int]


class _PendingLoop(NamedTuple):
    turn: int
    length: int
    body: list[_Pending | _PendingLoop]
    condition: Storage | None


def make_plan(
    steps: Sequence[Task | TaskLoop],
    phases: Mapping[str, Sequence[Phase]],
    sizes: Sequence[Var | Index],
) -> Plan:
    """`sizes` are what a call supplies: its dynamic sizes, then its loops' lengths."""
    planner = _Planner(phases, list(sizes))
    pending, arena_bytes = planner.order(steps), planner.place()
    return Plan(planner.link(pending), arena_bytes, len(planner.sizes))


def fitting(
    graph: Graph, target: Target, flipped: frozenset[str], limit: float
) -> tuple[Partition, frozenset[str]]:
    """Reverses more decisions, those that save most first, until the arena is within `limit`."""

    @cache
    def arena_bytes(flipped: frozenset[str]) -> int:
        steps, sizes = partition(graph, target, flipped).steps, [*loop_lengths(graph)]
        regions = (task.built.region for task, _ in tasks(steps))
        planner = _Planner({x.key: [Phase(0, x, None)] for x in regions}, sizes)  # type: ignore[arg-type]
        planner.order(steps)
        return planner.place()

    parts = partition(graph, target, flipped)
    while limit < inf and (needed := arena_bytes(flipped)) > limit:
        others = (flipped ^ {kind} for kind in [THRIFTY, *sorted({*map(kind_of, parts.open)})])
        flipped = min(flipped, *others, key=arena_bytes)
        if arena_bytes(flipped) == needed:
            raise LumoraError(f"memory is {limit:,} bytes, but this needs {needed:,}: raise it")
        parts = partition(graph, target, flipped)
    return parts, flipped


@dataclass
class _Planner:
    phases: Mapping[str, Sequence[Phase]]
    sizes: list[Var | Index]
    lifetimes: dict[Storage, Lifetime] = field(default_factory=dict)
    offsets: dict[Storage, int] = field(default_factory=dict)
    edges: list[int] = field(default_factory=list)  # They cut the arena into cells.
    wave: int = 0

    def order(self, steps: Sequence[Task | TaskLoop]) -> list[Any]:
        """Finds lifetimes, in waves of runs that do not depend on one another."""
        ordered: list[Any] = []
        read: set[Storage] | None = None
        written: set[Storage] = set()
        for step in steps:
            if isinstance(step, TaskLoop):
                self.sizes.append(step.turn)
                turn, start, read = len(self.sizes) - 1, self.wave + 1, None
                length, body = self.sizes.index(step.length), self.order(step.body)
                ordered.append(_PendingLoop(turn, length, body, step.condition))
                carried = {storage.final for storage in step.carried}
                for storage, life in self.lifetimes.items():
                    # What enters a loop, or is carried through it, is needed in every turn.
                    if life.last >= start and (life.first < start or storage in carried):
                        life.first, life.last = min(life.first, start), self.wave
                continue
            homes = dict(zip(step.built.region.buffers, step.storage, strict=True))
            for phase in self.phases[step.built.region.key]:
                buffers = phase.region.buffers
                used = [homes.setdefault(b, Storage(b.nbytes)).final for b in buffers]
                targets = [buffers.index(target.buffer) for target in phase.region.targets]
                writes = {used[i] for i in targets}
                if read is None or writes & read or not written.isdisjoint(used):
                    self.wave, read, written = self.wave + 1, set(), set()
                read.update(used)
                written.update(writes)
                for storage in used:
                    life = Lifetime(storage.nbytes, self.wave, self.wave)
                    # If the next wave took its memory, all of it would wait for all of this one.
                    grace = storage.nbytes <= SPARED_BYTES
                    self.lifetimes.setdefault(storage, life).last = self.wave + grace
                ordered.append(_Pending(phase, used, targets))
        return ordered

    def place(self) -> int:
        """Gives the arena's size."""
        temporary = [storage for storage in self.lifetimes if storage.slot is None]
        offsets, arena_bytes = place([self.lifetimes[storage] for storage in temporary])
        self.offsets, self.edges = dict(zip(temporary, offsets, strict=True)), sorted({*offsets})
        return arena_bytes

    def link(self, pending: Sequence[Any]) -> list[KernelRun | PlanLoop]:
        steps: list[KernelRun | PlanLoop] = []
        for is_loop, group in groupby(pending, lambda step: isinstance(step, _PendingLoop)):
            if is_loop:
                steps += map(self.loop, group)
            else:
                steps += self.runs(list(group))
        return steps

    def loop(self, pending: _PendingLoop) -> PlanLoop:
        condition = self.operand(pending.condition.final) if pending.condition else None
        return PlanLoop(pending.turn, pending.length, self.link(pending.body), condition)

    def operand(self, storage: Storage) -> tuple[int, int]:
        return storage.slot or ARENA, self.offsets.get(storage, 0)

    def runs(self, pending: list[_Pending]) -> Iterator[KernelRun]:
        bands = [dependencies.band_size(run.phase.program) for run in pending]
        waits = dependencies.waits([*zip(map(self.touches, pending), bands, strict=True)])
        banded = {i - wait.back for i, own in enumerate(waits) for wait in own if wait.width}
        for i, (phase, used, written) in enumerate(pending):
            operands = [*map(self.operand, used)]
            sizes, band = [*map(self.sizes.index, phase.region.sizes)], bands[i] * (i in banded)
            yield KernelRun(phase.kernel, operands, sizes, waits[i], band, phase.streams, written)

    def touches(self, run: _Pending) -> list[Touch]:
        region, footprints = run.phase.region, run.phase.footprints
        touched = {x.attr.buffer for x in region.exprs if x.op == "load"}
        return [
            Touch(self.cells(run.used[i]), i in run.written, footprints[buffer])
            for i, buffer in enumerate(region.buffers)
            if buffer in touched
        ]

    def cells(self, storage: Storage) -> Sequence[int]:
        if storage.slot is not None:
            return [-storage.slot]
        start, edges = self.offsets[storage], self.edges
        return range(bisect_left(edges, start), bisect_left(edges, start + storage.nbytes))
