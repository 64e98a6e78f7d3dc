"""Finds which tiles must wait for which, so that kernels can overlap with no barrier between them.

A run's tiles are grouped by their slowest coordinate into bands, each with a counter. A tile waits
for the bands that write what it reads, and for the whole of each run whose memory it overwrites.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.plan import MAX_BANDS, Wait
from lumora.compiler.ir.tiles import TileProgram, stages
from lumora.graph import index as ix
from lumora.graph.index import Shape

REMEMBERED_RUNS = 256  # Looking no further back for implied waits keeps planning linear.


class TileRange(NamedTuple):
    """Along one dimension, a tile at coordinate `c` stays within `step * c + (first .. last)`."""

    step: int
    first: int
    last: int


Footprint = Mapping[tuple[Shape, int], TileRange]  # By the buffer's shape, and a dimension of it.


class BufferUse(NamedTuple):
    """A run's use of one buffer, which takes up `cells` of memory."""

    cells: Sequence[Hashable]
    writes: bool
    footprint: Footprint


def band_size(program: TileProgram) -> int:
    """The number of slowest coordinates in one band."""
    return max(ix.high(ix.ceil_div(program.grid[0][1], MAX_BANDS)), 1) if program.grid else 1


def footprints(program: TileProgram) -> dict[Buffer, Footprint]:
    """For each buffer, the dimensions in which every access moves with the slowest coordinate."""
    if not program.grid:
        return {buffer: {} for buffer in program.buffers}
    slowest, _ = program.grid[0]
    ranges: dict[tuple[Buffer, int], list[TileRange]] = defaultdict(list)
    for access in (access for stage, _ in stages(program.body) for access in stage.accesses):
        for dimension, position in enumerate(access.at):
            step = dict(ix.parts(position)[0]).get(slowest, 0)
            rest = position - slowest.index * step
            ranges[access.buffer, dimension].append(TileRange(step, ix.low(rest), ix.high(rest)))
    found: dict[Buffer, dict[tuple[Shape, int], TileRange]] = defaultdict(dict)
    for (buffer, dimension), each_access in ranges.items():
        steps, firsts, lasts = zip(*each_access, strict=True)
        if min(steps) == max(steps) > 0:
            found[buffer][buffer.shape, dimension] = TileRange(steps[0], min(firsts), max(lasts))
    return {buffer: found[buffer] for buffer in program.buffers}


def find_waits(runs: Sequence[Sequence[BufferUse]], band_sizes: Sequence[int]) -> list[list[Wait]]:
    """The waits of each run, in order. A wait that the others imply is left out."""
    last_writer: dict[Hashable, tuple[int, Footprint]] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    # For each run, a bit set: bit n says that the run n steps earlier is complete when it starts.
    complete_before: list[int] = []
    waits: list[list[Wait]] = []
    for i, uses in enumerate(runs):
        cell_uses = [(cell, use) for use in uses for cell in use.cells]
        needed: set[Wait] = set()
        for cell, use in cell_uses:
            if cell in last_writer:
                writer, written = last_writer[cell]
                read = {} if use.writes else use.footprint
                needed.add(_narrowest_wait(i - writer, written, band_sizes[writer], read))
            if use.writes:
                needed.update(Wait(i - reader) for reader in readers[cell])
        for cell, use in cell_uses:
            if use.writes:
                last_writer[cell], readers[cell] = (i, use.footprint), []
            else:
                readers[cell].append(i)

        complete, kept = 0, []
        for wait in sorted(needed):
            if not complete >> wait.back & 1:
                kept.append(wait)
                # The awaited run has started, but is complete only if all of its bands are awaited.
                complete |= (complete_before[i - wait.back] | (not wait.width)) << wait.back
        complete_before.append(complete % (1 << REMEMBERED_RUNS))
        waits.append(kept)
    return waits


def _narrowest_wait(back: int, written: Footprint, band_size: int, read: Footprint) -> Wait:
    """Bands suffice along a dimension in which the writer's tiles do not overlap."""
    for dimension, (step, first, last) in written.items():
        if last - first < step and (reach := read.get(dimension)):
            return Wait(back, reach.step, reach.first - first, reach.last - first, step * band_size)
    return Wait(back)
