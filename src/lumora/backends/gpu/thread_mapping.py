"""Maps each stage's points to the threads of a block.

A buffer can stay in registers only if every stage gives its points to the same threads, so a stage
inherits the layout of an operand where it can. Otherwise its loads are coalesced: neighbouring
threads take neighbouring vectors of its largest operand.
"""

from collections.abc import Mapping
from math import prod

from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.layouts import (
    Digit,
    ThreadLayout,
    alignment,
    by_stride,
    covering,
    power_below,
)
from lumora.backends.gpu.tiler import GpuTileBuilder, bytes_accessed
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import tiles
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, volume
from lumora.compiler.ir.tiles import Stage, TileProgram, accessed_axes, loads, stages
from lumora.graph import index as ix


def map_threads(program: TileProgram, builder: GpuTileBuilder) -> dict[Stage, ThreadLayout]:
    mapper = _ThreadMapper(builder)
    ordered = [x for x, _ in stages(program.body) if x.target.buffer not in builder.transfers]
    totals = {stage.target.buffer for stage in ordered if stage.kind}
    kept = {access.buffer for access in builder.kept.values()}
    fast_path = {stage for stage, _ in stages(program.fast_path)}
    layouts: dict[Stage, ThreadLayout] = {}
    for stage in ordered:
        # A total is initialised and read before its reduction runs, but the reduction must choose.
        # It also chooses for the operands that it keeps in registers.
        undecided = (totals | kept) - mapper.written.keys()
        if stage.kind or undecided.isdisjoint(access.buffer for access in stage.accesses):
            mapper.choose = builder.choose if stage in fast_path else Chooser({})
            layouts[stage] = mapper.layout(stage)
            if stage not in fast_path:  # A fallback seldom runs, so its code should be small.
                layouts[stage] = layouts[stage]._replace(unroll=1)
            if stage.target.buffer not in builder.copies:
                mapper.written[stage.target.buffer] = layouts[stage]
            for buffer in kept.intersection(access.buffer for access in stage.accesses):
                mapper.written.setdefault(buffer, layouts[stage])
    return {stage: layouts.get(stage) or mapper.layout(stage) for stage in ordered}


class _ThreadMapper:
    def __init__(self, builder: GpuTileBuilder) -> None:
        self.builder, self.policy, self.choose = builder, builder.policy, builder.choose
        self.written: dict[Buffer, ThreadLayout] = {}  # The layouts that readers may inherit.

    def layout(self, stage: Stage) -> ThreadLayout:
        """Takes the first that applies: a tensor-core, matmul, inherited or new layout."""
        buffer, axes = stage.target.buffer, (*stage.axes, *stage.reduced)
        if stage.name in self.builder.matmuls:
            return self.builder.matmuls[stage.name].layout
        sides = self.policy.matmul_axes(stage.value, stage.axes, stage.reduced)
        if stage.kind and sides:
            return self._for_matmul(stage, *sides)
        whole = [access for access in stage.accesses if accessed_axes(access) == {*axes}]
        given = next((self.written[x.buffer] for x in whole if x.buffer in self.written), None)
        if given and not stage.serial:
            layout = given if given.vector_axis in axes else ThreadLayout({})
            return layout._replace(digits={axis: given.digits[axis] for axis in axes})
        reads = [x.attr for x in loads(stage.value) if x.attr.buffer not in self.written]
        if stage.kind:
            return self._for_reduction(stage, max(reads, key=bytes_accessed, default=None))
        if buffer in self.builder.padded:  # The copy covers the padding too.
            longer = {a: Axis(a.name, n) for a, n in self.builder.padded[buffer].items()}
            to = tiles.access_at(stage.target, {old: new.index for old, new in longer.items()})
            layout = _for_map(to, [*longer.values()], (), self.builder.threads)
            digits = {old: layout.digits[new] for old, new in longer.items()}
            return ThreadLayout(digits, stage.axes[-1], layout.lanes)
        # A map into a local buffer coalesces its reads, and any other its writes.
        sources = (access for access in reads if access in whole and buffer.scope == "local")
        return _for_map(next(sources, stage.target), stage.axes, stage.serial, self.builder.threads)

    def _for_reduction(self, stage: Stage, lead: Access | None) -> ThreadLayout:
        """Each thread keeps the axes that `lead` lacks, so that the block loads each value once."""
        axes, name = (*stage.axes, *stage.reduced), stage.name or stage.target.buffer.name
        order = by_stride(lead, axes) if lead else axes[::-1]
        first, lead_axes = order[0], accessed_axes(lead) if lead else {*axes}
        lanes = _max_lanes(lead, first, first.high + 1) if lead else 1
        limits, results = dict.fromkeys({*axes} - lead_axes, 1), lead_axes & {*stage.axes}
        if first in stage.reduced:
            offered = self.policy.reduction_threads(volume(results))
            useful = _useful_threads(first, lanes)
            limits[first] = self.choose(f"{name} threads", [min(n, useful) for n in offered])
        layout = _distribute(order, limits, first, lanes, self.builder.threads)
        last = stage.reduced[-1]
        loads_per_step = max(layout.per_thread(results) // (lanes if first in stage.axes else 1), 1)
        steps = max(layout.per_thread([last]) // layout.lanes_along(last), 1)
        terms = layout.per_thread(stage.axes) * layout.lanes_along(last)
        unrolls = [min(n, steps) for n in self.policy.reduction_unrolls(loads_per_step, terms)]
        return layout._replace(unroll=self.choose(f"{name} unroll", unrolls))

    def _for_matmul(self, stage: Stage, rows: Axis, columns: Axis) -> ThreadLayout:
        """A square of threads, each with a register tile that it sums alone."""
        axes = (*stage.axes, *stage.reduced)
        lead = max((x.attr for x in loads(stage.value) if rows not in x.free), key=bytes_accessed)
        along = by_stride(lead, axes)[0]
        side, max_lanes = self.policy.matmul_limits(stage, along, columns)
        lanes = _max_lanes(lead, along, max_lanes)
        limits = {columns: side, rows: side} | {a: 1 for a in axes if a not in (rows, columns)}
        unrolls = self.policy.matmul_unrolls(along in stage.reduced and lanes > 1)
        layout = _distribute([*limits], limits, along, lanes, self.builder.threads)
        return layout._replace(unroll=self.choose(f"{stage.name} unroll", unrolls))


def _for_map(lead: Access, axes: Axes, serial: Axes, total: int) -> ThreadLayout:
    """Neighbouring threads touch neighbouring vectors of `lead`. A serial axis has one thread."""
    order = by_stride(lead, [axis for axis in axes if axis not in serial])
    layout = ThreadLayout({})
    if order:
        lanes = _max_lanes(lead, order[0], volume(order) // total)
        layout = _distribute(order, {}, order[0], lanes, total)
    loops = {axis: covering([], axis.high + 1) for axis in serial}
    return layout._replace(digits={**layout.digits, **loops})


def _max_lanes(access: Access, axis: Axis, limit: int) -> int:
    """The lanes of the longest vector, within `limit`, that `access` allows along `axis`."""
    if access.guarded and axis in ix.free(access.at[-1]):
        return 1
    lanes = min(VECTOR_BYTES // access.buffer.dtype.itemsize, power_below(limit))
    while lanes > 1 and (alignment(axis.extent) % lanes or tiles.stride(access, axis, lanes) != 1):
        lanes //= 2
    return lanes


def _useful_threads(axis: Axis, lanes: int) -> int:
    """The least power of two of threads that it takes to cover `axis` with one vector each."""
    return 1 << (axis.high // lanes).bit_length()


def _distribute(
    order: Axes, limits: Mapping[Axis, int], along: Axis, lanes: int, total: int
) -> ThreadLayout:
    """Hands `total` threads to the axes in `order`: up to their `limits`, then any left over."""
    threads, widths = dict.fromkeys(order, 1), dict.fromkeys(order, 1) | {along: lanes}
    for limit in (limits, {}):
        for axis in order:
            available = total // prod(threads.values()) * threads[axis]
            wanted = power_below(limit.get(axis, total))
            threads[axis] = min(_useful_threads(axis, widths[axis]), available, wanted)
    digits, thread_stride = {}, 1
    for axis, count in threads.items():
        digits[axis] = covering([Digit(widths[axis]), Digit(count, thread_stride)], axis.high + 1)
        thread_stride *= count
    return ThreadLayout(digits, along, lanes)
