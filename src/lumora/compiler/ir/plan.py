"""The plan: the kernel runs and loops that a back end executes as one launch. It is plain data."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

ARENA = 0  # The slot of the arena.
ALIGNMENT = 256  # The most that any device asks of where a buffer starts.
MAX_BANDS = 32  # A run has a completion counter for each band of its tiles.


class Wait(NamedTuple):
    """For the run `back` steps earlier: for its bands `(step * c + (first .. last)) // width`.

    `c` is the waiting tile's slowest coordinate. Without a `width`, all bands are meant.
    """

    back: int
    step: int = 0
    first: int = 0
    last: int = 0
    width: int = 0


class KernelRun(NamedTuple):
    """All tiles of one kernel. Workers meet runs in order, and a tile starts after its `waits`."""

    kernel: int
    operands: Sequence[tuple[int, int]]  # A slot, and an offset into its memory.
    sizes: Sequence[int]  # Positions among the launch's sizes.
    waits: Sequence[Wait] = ()
    band_size: int = 0  # Of its slowest coordinate. With 0, all tiles are one band.
    streams: Sequence[tuple[int, int]] = ()  # Weights that it reads whole: operand and bytes.
    written: Sequence[int] = (0,)  # Operands.


class PlanLoop(NamedTuple):
    """A loop. `counter` and `length` are positions among the launch's sizes.

    Everything that came before is complete when an iteration starts, and when the loop ends.

    A `condition` is the slot and offset of a byte. The loop may be left before any iteration at
    which that byte is zero. It must be left after a bad index, or it might never end.
    """

    counter: int
    length: int
    body: Sequence[KernelRun | PlanLoop]
    condition: tuple[int, int] | None = None


class Plan(NamedTuple):
    steps: Sequence[KernelRun | PlanLoop]
    arena_bytes: int
    size_count: int
    may_fail: bool = True  # If not, every index is proved to be in range, so no caller need wait.
    share: float = 1.0  # Of the device. It is less only where the search times one kernel.

    @classmethod
    def from_json(cls, fields: list[Any]) -> Plan:
        def read(step: Any) -> KernelRun | PlanLoop:
            if len(step) == len(PlanLoop._fields):
                return PlanLoop(step[0], step[1], [*map(read, step[2])], step[3] and tuple(step[3]))
            return KernelRun(*step)._replace(waits=[Wait(*wait) for wait in step[3]])

        return cls([*map(read, fields[0])], *fields[1:])
