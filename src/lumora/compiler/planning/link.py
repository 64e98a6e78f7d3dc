"""Links the plan: each kernel call gets its addresses, its sizes and its waits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import count, groupby

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import volume
from lumora.compiler.ir.plan import ARENA, KernelRun, Plan, PlanLoop
from lumora.compiler.ir.region import Region
from lumora.compiler.ir.tiles import TileProgram
from lumora.compiler.planning.arena import Arena
from lumora.compiler.planning.dependencies import BufferUse, band_size, find_waits, footprints
from lumora.compiler.planning.steps import KernelCall, LoopCall, Step, Storage
from lumora.graph.index import Index, Var


def call_kernels(steps: Sequence[Step], parts: Mapping[str, Sequence[Region]]) -> list[Step]:
    """Replaces each region by its numbered `parts`. Split-K makes two, with new buffers between."""
    numbers = count()
    kernels = {key: [(next(numbers), part) for part in own] for key, own in parts.items()}

    def replace(steps: Sequence[Step]) -> Iterator[Step]:
        for step in steps:
            if isinstance(step, LoopCall):
                yield step._replace(body=list(replace(step.body)))
                continue
            storage = {
                x.name: own for x, own in zip(step.region.buffers, step.storage, strict=True)
            }
            for number, part in kernels[step.region.key]:
                used = [storage.setdefault(x.name, Storage(x.nbytes)) for x in part.buffers]
                yield KernelCall(part, used, kernel=number)

    return list(replace(steps))


def link_plan(
    steps: Sequence[Step],
    tiles: Sequence[TileProgram],
    arena: Arena,
    sizes: Sequence[Var | Index],
    prefetches: Callable[[int, int], bool],
) -> Plan:
    """`tiles` are by kernel. `sizes` are a call's dynamic sizes, then its loops' lengths."""
    linker = _Linker(tiles, arena, list(sizes), prefetches)
    return Plan(list(linker.link(steps)), arena.nbytes, len(linker.sizes))


class _Linker:
    def __init__(
        self,
        tiles: Sequence[TileProgram],
        arena: Arena,
        sizes: list[Var | Index],
        prefetches: Callable[[int, int], bool],
    ) -> None:
        self.tiles, self.offsets = tiles, arena.offsets
        self.sizes, self.prefetches = sizes, prefetches
        self.cell_starts = sorted(set(arena.offsets.values()))
        self.footprints = cache(lambda kernel: footprints(tiles[kernel]))

    def link(self, steps: Sequence[Step]) -> Iterator[KernelRun | PlanLoop]:
        """No wait crosses the edge of a loop, so each stretch of calls is linked by itself."""
        for _, stretch in groupby(steps, type):
            calls = []
            for step in stretch:
                if isinstance(step, KernelCall):
                    calls.append(step)
                    continue
                counter, length = len(self.sizes), self.sizes.index(step.length)
                self.sizes.append(step.counter)
                condition = self.address(step.condition) if step.condition else None
                yield PlanLoop(counter, length, list(self.link(step.body)), condition)
            yield from self.runs(calls)

    def runs(self, calls: list[KernelCall]) -> Iterator[KernelRun]:
        bands = [band_size(self.tiles[call.kernel]) for call in calls]
        waits = find_waits([self.buffer_uses(call) for call in calls], bands)
        awaited_by_band = {i - x.back for i, own in enumerate(waits) for x in own if x.width}
        for i, call in enumerate(calls):
            yield KernelRun(
                call.kernel,
                operands=[self.address(storage) for storage in call.storage],
                sizes=[self.sizes.index(size) for size in call.region.sizes],
                waits=waits[i],
                band_size=bands[i] if i in awaited_by_band else 0,
                streams=_streamed_weights(call.region, self.prefetches),
                written=call.written,
            )

    def address(self, storage: Storage) -> tuple[int, int]:
        return storage.actual.slot or ARENA, self.offsets.get(storage.actual, 0)

    def buffer_uses(self, call: KernelCall) -> list[BufferUse]:
        footprint_of, written = self.footprints(call.kernel), call.written
        accessed = {x.attr.buffer for x in call.region.exprs if x.op == "load"}
        return [
            BufferUse(self.cells(call.storage[i].actual), i in written, footprint_of[buffer])
            for i, buffer in enumerate(call.region.buffers)
            if buffer in accessed
        ]

    def cells(self, storage: Storage) -> Sequence[int]:
        """Each slot is a cell, and the arena is cut into cells wherever some buffer starts."""
        if storage.slot is not None:
            return [-storage.slot]
        start, starts = self.offsets[storage], self.cell_starts
        return range(bisect_left(starts, start), bisect_left(starts, start + storage.nbytes))


def _streamed_weights(
    region: Region, prefetches: Callable[[int, int], bool]
) -> list[tuple[int, int]]:
    """The position and size of each weight that a waiting worker should prefetch."""
    loads = [x for x in region.exprs if x.op == "load" and x.free == ex.axes_of(x)]
    bytes_read = {x.attr.buffer: volume(ex.axes_of(x)) * x.dtype.itemsize for x in loads}
    return [
        (i, buffer.nbytes)
        for i, buffer in enumerate(region.buffers)
        if buffer.scope == "weight" and prefetches(bytes_read.get(buffer, 0), buffer.nbytes)
    ]
