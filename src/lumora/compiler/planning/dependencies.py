"""Which tiles must wait for which, from the index maps by which they touch memory.

A run's tiles are grouped by their slowest coordinate into bands, each with a counter. A tile waits
for the bands that write what it reads, and for the whole of each run whose memory it overwrites.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from lumora.compiler.ir.expr import Buffer
from lumora.compiler.ir.plan import MAX_BANDS, Wait
from lumora.compiler.ir.tiles import TileProgram, stages
from lumora.graph import index as ix
from lumora.graph.index import Shape

HORIZON = 1 << 256  # A bit for each earlier run that is remembered to be complete.


class Reach(NamedTuple):
    """Along one dimension, a tile at coordinate `c` stays within `step * c + (first .. last)`."""

    step: int
    first: int
    last: int


Footprint = Mapping[tuple[Shape, int], Reach]  # By the buffer's shape, and a dimension of it.


class Touch(NamedTuple):
    """A run's use of one buffer, which takes up `cells` of memory."""

    cells: Sequence[Hashable]
    writes: bool
    footprint: Footprint


def band_size(program: TileProgram) -> int:
    """The coordinates in one band."""
    return max(ix.high(ix.ceil_div(program.grid[0][1], MAX_BANDS)), 1) if program.grid else 1


def footprints(program: TileProgram) -> dict[Buffer, Footprint]:
    reaches: dict[tuple[Buffer, int], list[Reach]] = defaultdict(list)
    for stage, _ in stages(program.body) if program.grid else ():
        slowest = program.grid[0][0]
        for buffer, at, _ in stage.accesses:
            for dimension, position in enumerate(at):
                step = dict(ix.parts(position)[0]).get(slowest, 0)
                rest = position - slowest.index * step
                reaches[buffer, dimension].append(Reach(step, ix.low(rest), ix.high(rest)))
    found: dict[Buffer, dict[tuple[Shape, int], Reach]] = defaultdict(dict)
    for (buffer, dimension), all_ in reaches.items():
        steps, firsts, lasts = zip(*all_, strict=True)
        if min(steps) == max(steps) > 0:
            found[buffer][buffer.shape, dimension] = Reach(steps[0], min(firsts), max(lasts))
    return {buffer: found[buffer] for buffer in program.buffers}


def banded(back: int, written: Footprint, size: int, read: Footprint) -> Wait:
    """The narrowest wait for a writer whose bands have that `size`."""
    for dimension, (step, first, last) in written.items():
        if last - first < step and (reach := read.get(dimension)):
            return Wait(back, reach.step, reach.first - first, reach.last - first, step * size)
    return Wait(back)


def waits(runs: Sequence[tuple[Sequence[Touch], int]]) -> list[list[Wait]]:
    """For runs in order, each with its size of band. No wait is given that another implies."""
    writers: dict[Hashable, tuple[int, Touch]] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    complete: list[int] = []  # For each run, bit n says that it starts after the nth before it.
    result = []
    for i, (touches, _) in enumerate(runs):
        uses = [(touch, cell) for touch in touches for cell in touch.cells]
        wanted: set[Wait] = set()
        for touch, cell in uses:
            if cell in writers:
                j, written = writers[cell]
                read = {} if touch.writes else touch.footprint
                wanted.add(banded(i - j, written.footprint, runs[j][1], read))
            wanted.update(Wait(i - j) for j in readers[cell] if touch.writes)
        for touch, cell in uses:
            if touch.writes:
                writers[cell], readers[cell] = (i, touch), []
            else:
                readers[cell].append(i)
        known, kept = 0, []
        for wait in sorted(wanted):
            if not known >> wait.back & 1:
                kept.append(wait)
                known |= (complete[i - wait.back] | (not wait.width)) << wait.back
        complete.append(known % HORIZON)
        result.append(kept)
    return result
