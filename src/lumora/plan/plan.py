"""The plan: plain data that a back end runs as one launch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lumora.graph.index import Index, Var
from lumora.plan.arena import Lifetime, place
from lumora.plan.tasks import Storage, Task, TaskLoop
from lumora.rewrite.expr import Region

ARENA = 0  # The slot of the arena.


class Run(NamedTuple):
    """All tiles of one kernel. Unless it `waits`, it may overlap with the run before it."""

    kernel: int
    operands: Sequence[tuple[int, int]]  # A slot, and an offset into its memory.
    sizes: Sequence[int]  # Positions among the launch's sizes.
    waits: bool


class Repeat(NamedTuple):
    """A loop. `turn` and `length` are positions among the launch's sizes."""

    turn: int
    length: int
    body: Sequence[Run | Repeat]


class Plan(NamedTuple):
    steps: Sequence[Run | Repeat]
    arena_bytes: int
    size_count: int

    @classmethod
    def from_json(cls, fields: list[Any]) -> Plan:
        def read(steps: list[Any]) -> list[Run | Repeat]:
            return [Run(*s) if len(s) == 4 else Repeat(s[0], s[1], read(s[2])) for s in steps]

        return cls(read(fields[0]), *fields[1:])

    def __str__(self) -> str:
        return "\n".join([f"arena of {self.arena_bytes} bytes", *_lines(self.steps, "")])


def _lines(steps: Sequence[Run | Repeat], indent: str) -> Iterator[str]:
    for step in steps:
        if isinstance(step, Run):
            operands = ", ".join(f"{slot}+{offset}" for slot, offset in step.operands)
            yield f"{indent}{'then' if step.waits else 'with'} kernel{step.kernel}({operands})"
        else:
            yield f"{indent}repeat size{step.length} times"
            yield from _lines(step.body, indent + "  ")


class Phase(NamedTuple):
    """A kernel that does a region's work, or a part of it."""

    kernel: int
    region: Region


def make_plan(
    steps: Sequence[Task | TaskLoop],
    phases: Mapping[str, Sequence[Phase]],
    sizes: Sequence[Var | Index],
) -> Plan:
    """`sizes` are what a call supplies: its dynamic sizes, then its loops' lengths."""
    sizes = list(sizes)
    lifetimes: dict[Storage, Lifetime] = {}
    pending: list[tuple[list[tuple[int, int]], list[Storage]]] = []
    wave = 0

    def order(steps: Sequence[Task | TaskLoop]) -> list[Run | Repeat]:
        nonlocal wave
        ordered: list[Run | Repeat] = []
        read: set[Storage] | None = None
        written: set[Storage] = set()
        for step in steps:
            if isinstance(step, TaskLoop):
                sizes.append(step.turn)
                turn, start = len(sizes) - 1, wave + 1
                ordered.append(Repeat(turn, sizes.index(step.length), order(step.body)))
                read = None
                carried = {storage.final for storage in step.carried}
                for storage, life in lifetimes.items():
                    # What enters a loop, or is carried through it, is needed in every turn.
                    if life.last >= start and (life.first < start or storage in carried):
                        life.first, life.last = min(life.first, start), wave
                continue
            homes = dict(zip(step.built.region.buffers, step.storage, strict=True))
            for kernel, region in phases[step.built.region.key]:
                used = [homes.setdefault(b, Storage(b.nbytes)).final for b in region.buffers]
                writes = {homes[target.buffer].final for target in region.targets}
                waits = read is None or bool(writes & read) or not written.isdisjoint(used)
                if waits or read is None:
                    wave, read, written = wave + 1, set(), set()
                read.update(used)
                written.update(writes)
                for storage in used:
                    lifetimes.setdefault(storage, Lifetime(storage.nbytes, wave, wave)).last = wave
                operands: list[tuple[int, int]] = []  # Filled in once the arena is laid out.
                pending.append((operands, used))
                ordered.append(Run(kernel, operands, [*map(sizes.index, region.sizes)], waits))
        return ordered

    ordered = order(steps)
    temporary = [storage for storage in lifetimes if storage.slot is None]
    offsets, arena_bytes = place([lifetimes[storage] for storage in temporary])
    places = dict(zip(temporary, offsets, strict=True))
    for operands, used in pending:
        operands += [(storage.slot or ARENA, places.get(storage, 0)) for storage in used]
    return Plan(ordered, arena_bytes, len(sizes))
