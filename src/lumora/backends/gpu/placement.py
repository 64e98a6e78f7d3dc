"""Threads for each stage, and memory for each local buffer.

A buffer stays in registers if every stage that touches it gives each of its points to the same
threads. So a stage takes over the layout of its largest operand where it can.
"""

from collections.abc import Mapping
from dataclasses import replace

from lumora.backends.gpu import spreading
from lumora.backends.gpu.hardware import LINE_BYTES, THREADS, VECTOR_BYTES
from lumora.backends.gpu.layouts import Layout, alignment
from lumora.backends.gpu.program import BlockProgram, Ring, is_rolled, results_at_once
from lumora.backends.gpu.tiler import BlockTiler, merge_reduced_axes
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Region
from lumora.compiler.ir.tiles import BlockLoop, Stage, TileProgram, stages, stride
from lumora.graph import index as ix
from lumora.graph.index import Var

FEW_REGISTERS = 56  # With more than these kept, a thread needs a whole multiprocessor's share.


def place(region: Region, tiler: BlockTiler) -> BlockProgram:
    tiles = tiler.tile(region.map_values(merge_reduced_axes))
    layouts = _layouts(tiles, tiler)
    usual = {stage: layouts[stage] for stage, _ in stages(tiles.usual)}
    homes, across_warps = _in_registers(layouts, tiler), THREADS - tiler.gpu.warp
    exchanges = {
        stage: Buffer(f"{stage.target.buffer.name}_parts", stage.value.dtype, shape, "local")
        for stage, layout in layouts.items()
        if layout.bits(stage.reduced) & across_warps
        for threads in [layout.bits(stage.axes) | layout.bits(stage.reduced) & across_warps]
        for shape in [(results_at_once(stage, layout), 1 << threads.bit_count())]
    }
    # What tensor cores read comes first, for it has no other place; the largest of the rest, last.
    wanted = [b for b in [*tiles.locals, *exchanges.values()] if b not in homes]
    # A fallback leaves shared memory to the steps that ordinary inputs take.
    shareable = {b for stage in usual for b in (stage.target.buffer, exchanges.get(stage))}
    used = 0
    for buffer in sorted(wanted, key=lambda b: (b not in tiler.padded, b.nbytes)):
        home = _in_shared(buffer, buffer in exchanges.values())
        fits = buffer in shareable and used + aligned_bytes(home) <= tiler.gpu.shared_bytes
        homes[buffer] = home if fits else buffer
        used += aligned_bytes(home) * fits
    copies = {
        stage: sweeps[-1] if sweeps else None
        for stage, sweeps in stages(tiles.body)
        if tiler.gpu.copies_ahead and stage.target.buffer in tiler.copies
        if _is_plain_copy(stage, layouts[stage], homes)
    }
    registers = _registers(usual, homes, tiler)
    options = [1, 2] if registers > FEW_REGISTERS else [2, 1]
    resident = tiler.choose("resident", options if used <= tiler.gpu.room(2) else [1])
    rings = _rings(copies, homes, tiler.gpu.room(resident) - used, tiler)
    for buffer, ring in rings.items():
        home = homes[buffer]
        panel = home.panel and (home.panel[0] + 1, *home.panel[1:])
        homes[buffer] = home._replace(shape=(ring.depth, *home.shape), panel=panel)
    return BlockProgram(
        **vars(tiles),
        layouts=layouts,
        homes=homes,
        exchanges={stage: homes[buffer] for stage, buffer in exchanges.items()},
        products=tiler.products,
        padded=tiler.padded,
        asynchronous=frozenset(copies),
        rings=rings,
        registers=registers,
        resident=resident,
        warp=tiler.gpu.warp,
    )


def aligned_bytes(buffer: Buffer) -> int:
    """Swizzling repeats every eight lines."""
    return buffer.nbytes + -buffer.nbytes % (LINE_BYTES * (8 if buffer.panel else 1))


def _axes(access: Access) -> set[Axis]:
    return ex.axes_of(ex.load(access))


def _layouts(tiles: TileProgram, tiler: BlockTiler) -> dict[Stage, Layout]:
    ordered = [stage for stage, _ in stages(tiles.body)]
    totals = {stage.target.buffer for stage in ordered if stage.kind}
    layouts: dict[Stage, Layout] = {}
    makers: dict[Buffer, Layout] = {}
    usual = {stage for stage, _ in stages(tiles.usual)}
    choosers = {stage: tiler.choose if stage in usual else Chooser({}) for stage in ordered}
    waiting = []
    for stage in ordered:
        # A total is set and read before its reduction, which has to choose first.
        if not stage.kind and any(a.buffer in totals - makers.keys() for a in stage.accesses):
            waiting.append(stage)
            continue
        layouts[stage] = _layout(stage, makers, tiler, choosers[stage])
        makers |= (
            {} if stage.target.buffer in tiler.copies else {stage.target.buffer: layouts[stage]}
        )
    layouts |= {stage: _layout(stage, makers, tiler, choosers[stage]) for stage in waiting}
    return {stage: layouts[stage] for stage in ordered}


def _layout(
    stage: Stage, makers: Mapping[Buffer, Layout], tiler: BlockTiler, choose: Chooser
) -> Layout:
    buffer, axes = stage.target.buffer, [*stage.axes, *stage.reduced]
    name = tiler.decisions.get(buffer, buffer.name)
    if stage.kind and buffer in tiler.products:
        return tiler.products[buffer].layout
    if stage.kind and (pair := spreading.product_axes(stage.value, stage.axes, stage.reduced)):
        return spreading.for_product(stage, pair[0], pair[1], choose, name)
    for access in stage.accesses if not stage.serial else ():
        if (given := makers.get(access.buffer)) and _axes(access) == {*axes}:
            digits = {axis: given.digits[axis] for axis in axes}
            return replace(given, digits=digits) if given.vector_axis in axes else Layout(digits)
    read = [
        x.attr for x in ex.walk([stage.value]) if x.op == "load" and x.attr.buffer not in makers
    ]
    if stage.kind:
        lead = max(read, key=spreading.bytes_accessed, default=None)
        return spreading.for_reduction(stage, lead, choose, name)
    if buffer in tiler.padded:  # The copy covers the padding too.
        longer = {a: Axis(a.name, n) for a, n in tiler.padded[buffer].items()}
        values: dict[Var, ix.Index] = {old: new.index for old, new in longer.items()}
        to = ex.substitute(ex.load(stage.target), values).attr
        layout = spreading.for_map(Stage(to, stage.value, tuple(longer.values())), to)
        digits = {old: layout.digits[new] for old, new in longer.items()}
        return Layout(digits, stage.axes[-1], layout.lanes)
    whole = [access for access in read if _axes(access) == {*axes} and buffer.scope == "local"]
    return spreading.for_map(stage, whole[0] if whole else stage.target)


def _in_registers(layouts: Mapping[Stage, Layout], tiler: BlockTiler) -> dict[Buffer, Buffer]:
    digits: dict[Buffer, set[tuple[object, ...]]] = {}
    shapes, refused = {}, set(tiler.copies)
    for stage, layout in layouts.items():
        for buffer, at, _ in (a for a in stage.accesses if a.buffer.scope == "local"):
            axes = [[axis for axis in layout.digits if axis in ix.free(i)] for i in at]
            digits.setdefault(buffer, set()).add(
                tuple(layout.digits[a] for own in axes for a in own)
            )
            shapes[buffer] = tuple(layout.held(own) for own in axes)
            refused |= {buffer} if is_rolled(stage, layout) and any(axes) else set()
    return {
        buffer: buffer._replace(shape=shape, scope="register")
        for buffer, shape in shapes.items()
        if len(digits[buffer]) == 1 and buffer not in refused
    }


def _in_shared(buffer: Buffer, is_exchange: bool) -> Buffer:
    """Rows are padded by a vector, so that those of one column lie in different banks."""
    if buffer.panel:
        return buffer._replace(scope="swizzled")
    *rows, last = buffer.shape or (1,)
    if rows and not is_exchange and ix.high(last) * buffer.dtype.itemsize % (2 * VECTOR_BYTES) == 0:
        buffer = buffer._replace(shape=(*rows, last + VECTOR_BYTES // buffer.dtype.itemsize))
    return buffer._replace(scope="shared")


def _is_plain_copy(stage: Stage, layout: Layout, homes: Mapping[Buffer, Buffer]) -> bool:
    """Whether the stage moves aligned vectors from the device's memory to shared memory."""
    axis, lanes, source = layout.vector_axis, layout.lanes, stage.value.attr
    if stage.value.op != "load" or source.guarded or source.buffer.scope == "local" or not axis:
        return False
    if stage.value.parts:  # An index that is looked up could not be, past the end.
        return False
    to = stage.target._replace(buffer=homes[stage.target.buffer])
    start: dict[Var, ix.Index] = {axis: Var("vector", 0, max(axis.high // lanes, 1)).index * lanes}
    starts = [a.buffer.offset(ex.substitute(ex.load(a), start).attr.at) for a in (source, to)]
    return (
        to.buffer.scope != "local"
        and lanes * stage.value.dtype.itemsize >= 4
        and all(stride(access, axis, lanes) == 1 or lanes == 1 for access in (source, to))
        and all(alignment(x) % lanes == 0 for x in (axis.extent, *starts))
    )


def _registers(
    layouts: Mapping[Stage, Layout], homes: Mapping[Buffer, Buffer], tiler: BlockTiler
) -> int:
    """The totals of reductions, and one stage's operands. Maps mostly take their place."""
    kept, passing = 0, [0]
    for stage, layout in layouts.items():
        if stage.kind:
            buffer = stage.target.buffer
            totals = results_at_once(stage, layout) * -(-buffer.dtype.itemsize // 4)
            pair = spreading.product_axes(stage.value, stage.axes, stage.reduced)
            operands = sum(layout.held([axis]) for axis in pair if buffer not in tiler.products)
            operands *= layout.unroll * (layout.lanes if layout.vector_axis in stage.reduced else 1)
            if any(access.buffer.scope != "local" for access in stage.accesses):
                # Along a ragged axis, each point has an address and a test of its own.
                operands += 3 * layout.held(a for a in stage.axes if not isinstance(a.extent, int))
            # So has each that is looked up, and all of their vectors are asked for at once.
            looked_up = ex.loaded_values(tuple(i for a in stage.accesses for i in a.at))
            points = sum(layout.held(ex.axes_of(x) & {*stage.axes}) for x in {*looked_up})
            operands += points * (3 + layout.lanes * layout.unroll)
            kept += totals * (homes[buffer].scope == "register")
            passing.append(
                min(operands, 96) * 5 // 4 + totals * (homes[buffer].scope != "register")
            )
    return kept + max(passing)


def _rings(
    copies: Mapping[Stage, BlockLoop | None],
    homes: Mapping[Buffer, Buffer],
    room: int,
    tiler: BlockTiler,
) -> dict[Buffer, Ring]:
    rings: dict[Buffer, Ring] = {}
    for sweep in filter(None, dict.fromkeys(copies.values())):
        buffers = [stage.target.buffer for stage, around in copies.items() if around is sweep]
        slot = sum(aligned_bytes(homes[buffer]) for buffer in buffers)
        most = min(room // slot + 1, ix.high(sweep.count) + 1)
        depth = tiler.choose(f"{sweep.block} depth", [n for n in (4, 3, 2, 6, 1) if n <= most])
        rings |= dict.fromkeys(buffers if depth > 1 else (), Ring(sweep.block, depth))
        room -= (depth - 1) * slot
    return rings
