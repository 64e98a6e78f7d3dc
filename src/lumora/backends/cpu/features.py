"""What a tile program asks of its busiest worker, counted from its stages."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import TypeAlias

from lumora.backends.cpu.skipped import shares_run
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Expr
from lumora.compiler.ir.tiles import RegisterTile, Stage, TileProgram, stages, stride
from lumora.compiler.lowering.lower import ladder, may_overrun
from lumora.compiler.target import Target
from lumora.compiler.tiling.registers import transposed
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

# Nanoseconds for one of each, on a typical core, before anything has been measured.
PRIOR = {
    "issue": 0.33,  # A cycle of the busiest execution port, or of waiting for an accumulator.
    "gather": 0.35,  # A lane loaded or stored on its own.
    "branches": 0.1,
    "spills": 0.4,
    "ends": 0.33,  # A cycle of starting and finishing a register tile.
    "near": 0.0007,  # A byte from the second-level cache,
    "far": 0.025,  # from the shared cache,
    "cold": 0.025,  # or from main memory.
    "hidden": 0.005,  # A far byte that streams in behind a product's arithmetic.
    "one stream": 0.03,  # A cold byte, divided by the streams that are read side by side.
    "restarts": 80.0,  # The start of a cold stream, before the hardware fetches ahead.
    "runs": 3.0,  # A jump to a new place in memory.
    "strided": 1.0,  # A step of a sum that lands far from the one before.
    "tiles": 40.0,
    "waves": 300.0,
}
Features: TypeAlias = defaultdict[str, float]
_INSTRUCTIONS = {"exp2": 14, "log2": 24, "sin": 34, "div": 6, "sqrt": 8, "mod": 60, "const": 0.0}
_INSTRUCTIONS |= {"bitcast": 0, "cast": 1.5, "select": 1.5, "index": 2, "holds": 3}
# Inside a dot instruction, widening is part of the product, and division is a shift.
_IN_DOTS = {"cast": 0.1, "div": 1, "mul": 1, "add": 0.4, "sum": 1}


def features(
    program: TileProgram, sizes: Mapping[Var, int], target: Target, cold: bool
) -> Features:
    """`cold` says that weights and states come from main memory."""

    def first(x: Index) -> int:
        return x if isinstance(x, int) else max(ix.evaluate(x, lambda var: sizes.get(var, 0)), 0)

    counts = {var: first(count) for var, count in program.grid}
    tiles = prod(counts.values())
    total: Features = defaultdict(float)
    program = replace(program, body=program.usual)
    local_bytes = sum(buffer.nbytes for buffer in program.locals)
    fills, shares = [1.0], dict(shares_run(program.body, counts, sizes))
    for stage, sweeps in stages(program.body):
        turns = {sweep.block: first(sweep.count) for sweep in sweeps}
        extents = {axis: first(axis.extent) for axis in stage.axes + stage.reduced}
        times = prod(turns.values()) * shares[id(stage)]
        times /= 1 + stage.joins  # Half of its work hides behind the reduction's.
        fill = 1.0  # The last tile or block along an axis may be short.
        for axis, extent in extents.items():
            for var, count in (counts | turns).items():
                if var in ix.free(axis.extent) and extent and count:
                    share = (
                        count - 1 + first(ix.substitute(axis.extent, {var: count - 1})) / extent
                    ) / count
                    times, fill = (times, fill * share) if var in counts else (times * share, fill)
        fills.append(fill)
        is_crowded = local_bytes > target.far_cache * 0.75
        for name, amount in _stage(stage, (*extents.values(),), target, cold, is_crowded).items():
            total[name] += amount * times
    rounds = -(-tiles // target.workers)
    # The last tile of a wave leaves the other workers idle, and for longer if tiles are uneven.
    busiest = max(rounds * min(fills), 1) + (1.1 - min(fills)) * (tiles > 1)
    result: Features = defaultdict(float, {name: x * busiest for name, x in total.items()})
    result.update(tiles=rounds, waves=1 + (tiles > 1))
    return result


@lru_cache(maxsize=1 << 12)  # Neighbouring schedules differ in few of their stages.
def _stage(
    stage: Stage, lengths: tuple[int, ...], target: Target, cold: bool, is_crowded: bool
) -> Mapping[str, float]:
    extents = dict(zip(stage.axes + stage.reduced, lengths, strict=True))
    return _arithmetic(stage, extents, target) | _traffic(stage, extents, target, cold, is_crowded)


@lru_cache(maxsize=1 << 12)
def _census(value: Expr, held: RegisterTile) -> list[tuple[str, bool, bool, float]]:
    """Instructions for one point: their kind, whether they follow rows or vectors, how many."""
    census: list[tuple[str, bool, bool, float]] = []
    vector, exprs, short = held.vector_axis, ex.walk([value]), _short_axes(value)
    loads = [x for x in exprs if x.op == "load"]
    scattered = {x for x in loads if vector in x.free and stride(x.attr, vector, held.lanes) != 1}
    panels = [x.attr.buffer.panel for x in loads if vector in x.free and x not in scattered]
    group = max((panel[2] for panel in panels if panel), default=1)
    if held.row_axis and held.rows > 1:  # A square is turned in registers.
        turned = transposed(value, vector, held.row_axis, held.lanes)
        census.append(("compute", True, True, 2 * (held.lanes.bit_length() - 1) * len(turned)))
        scattered.difference_update(turned)
    for x in (x for x in exprs if x.free):
        kind = "gather" if x in scattered else "load" if x in loads else "compute"
        amount = _INSTRUCTIONS.get(x.op, 3 if x in loads and x.attr.guarded else 1)
        amount *= _distance(x.attr, vector) if x in scattered else 1
        if terms := sum(n for axis, n in short.items() if axis in x.free):
            amount = _IN_DOTS.get(x.op, 1) * terms / group
        census.append((kind, held.row_axis in x.free, vector in x.free, amount))
    return census


def _distance(access: Access, axis: Axis | None) -> int:
    """Lanes that lie a power of two of pages apart compete for one set of the cache."""
    jump = abs(stride(access, axis, 2) or 0) * access.buffer.dtype.itemsize
    return 4 if jump >= 2048 and jump % 1024 == 0 else 1


def _short_axes(value: Expr) -> dict[Axis, int]:
    return {x.attr[0]: x.attr[0].extent for x in ex.walk([value]) if x.op == "sum"}


def _arithmetic(stage: Stage, extents: Mapping[Axis, int], target: Target) -> Features:
    held, counted = stage.registers, defaultdict[str, float](float)
    vector, row = held.vector_axis, held.row_axis
    length = extents[vector] if vector else 1
    length += -length % held.lanes if may_overrun(stage) else 0
    outer = prod(extents[axis] for axis in stage.axes if axis not in (vector, row))
    inner = prod(extents[axis] for axis in stage.reduced if axis != vector)
    is_fused = stage.kind == "sum" and stage.value.op == "mul"
    combine = 0 if is_fused or not stage.kind else 4 if stage.kind == "max" else 1
    scatters = int(vector in stage.axes and stride(stage.target, vector, held.lanes) != 1)
    scatters *= _distance(stage.target, vector) if scatters else 1
    for rows, _, _, row_turns in ladder(extents[row] if row else 1, held.rows, 1):
        tiles = outer * ix.high(row_turns)
        if vector in stage.reduced:
            fold = 2 if rows == held.lanes else 6
            counted["ends"] += tiles * (4 + rows * (held.chains(rows) + fold) * (1 + combine / 2))
        for vectors, lanes, _, turns in ladder(length, held.vectors, held.lanes):
            step: Features = defaultdict(float, compute=combine * rows * vectors)
            square = held.lanes if rows == lanes and not stage.kind else 1
            census = _census(stage.value, RegisterTile(vector, held.lanes, 1, row, square))
            for kind, by_row, by_vector, n in census:
                step[kind] += n * (rows if by_row else 1) * (vectors if by_vector else 1)
            steps = tiles * ix.high(turns) * inner
            latency = 4 + combine if stage.kind else 1
            ports = max(step["compute"] / 2, step["load"] / 2, latency)
            counted["issue"] += steps * (ports + step["load"] / 16)
            counted["gather"] += steps * (step["gather"] + scatters * (not stage.kind)) * lanes
            counted["branches"] += steps / held.unroll
            # A tile that needs every last register is often spilled by the C compiler too.
            totals = rows * (held.chains(rows) if vector in stage.reduced else vectors)
            counted["spills"] += steps * max(totals + vectors + 1.3 - target.registers, 0)
            if stage.kind and vector not in stage.reduced:
                counted["ends"] += (
                    tiles * ix.high(turns) * (8 + rows * vectors * (1 + bool(stage.initial)))
                )
    return counted


def _traffic(
    stage: Stage, extents: Mapping[Axis, int], target: Target, cold: bool, is_crowded: bool
) -> Features:
    held, counted = stage.registers, defaultdict[str, float](float)
    spans = {held.vector_axis: held.lanes * held.vectors, held.row_axis: held.rows}
    innermost = held.row_axis if held.rows_inside else held.vector_axis
    lengths = {**extents, **_short_axes(stage.value)}
    for access in dict.fromkeys(stage.accesses):
        buffer, free = access.buffer, ex.load(access).free
        own = {axis: n for axis, n in lengths.items() if axis in free}
        nbytes = prod(own.values()) * buffer.dtype.itemsize
        passes = {a: -(-extents[a] // spans.get(a, 1)) for a in stage.axes if a not in free}
        is_reused = prod(passes.values()) > 1
        in_use = prod(min(n, spans.get(a, 1)) if a in stage.axes else n for a, n in own.items())
        if in_use * buffer.dtype.itemsize <= target.near_cache * 0.6:
            passes.pop(innermost, None)  # type: ignore[arg-type]
        run = _run_length(access, own) * buffer.dtype.itemsize
        # The few places of a window stay in the cache, however far apart they are.
        is_summed = stage.reduced and held.vector_axis in stage.axes and stage.reduced[-1].high >= 7
        jump = abs(stride(access, stage.reduced[-1], 2) or 0) if is_summed else 0
        jump *= buffer.dtype.itemsize * (buffer.scope != "local")
        is_hidden = stage.kind and held.rows > 2 and is_reused and run >= 512
        if nbytes > target.near_cache / 2:
            # Other buffers push out what is read again later, but not within one stage.
            count = prod(passes.values())
            # Rows that lie a power of two apart fall into a few of the cache's sets.
            needed = nbytes * max((jump & -jump) / max(run, 1), 1)
            far = count if needed > target.far_cache * 0.75 else is_crowded
            counted["hidden" if is_hidden and needed == nbytes else "far"] += nbytes * far
            counted["near"] += nbytes * (count - far)
        if buffer.scope == "local":
            continue
        counted["hidden" if is_hidden else "far"] += nbytes
        counted["runs"] += nbytes / max(run, 1)
        if jump >= 512:
            steps = prod(extents.values()) / (held.lanes * held.vectors * held.rows)
            counted["strided"] += steps * (3 if jump % 2048 == 0 else 1)
        if cold and buffer.scope != "data":
            across = spans[held.vector_axis]
            streams = min(max(across // buffer.panel[1], 1), 4) if buffer.panel else 1
            # Rows that take several register tiles are each fetched in pieces.
            in_pieces = not buffer.panel and stage.reduced and held.vector_axis in stage.axes
            in_pieces = in_pieces and any(
                n > across for a, n in own.items() if a == held.vector_axis
            )
            waited = nbytes - min(nbytes, held.prefetch) / 2
            counted["cold"] += nbytes
            counted["one stream"] += waited / streams * (1.5 if in_pieces else 1)
            restarts = streams if held.spread else nbytes / max(run, 1)
            counted["restarts"] += restarts * (not held.prefetch)
    return counted


def _run_length(access: Access, extents: Mapping[Axis, int]) -> int:
    """How many of the elements that a stage touches lie side by side."""
    if panel := access.buffer.panel:
        across = ix.free(access.at[panel[0]])
        return panel[1] * prod(n for axis, n in extents.items() if axis not in across)
    run = 1
    steps = ((stride(access, axis, 2), extent) for axis, extent in extents.items() if extent > 1)
    for step, extent in sorted((abs(step), extent) for step, extent in steps if step):
        run = max(run, step * extent) if step <= run else run
    return run
