"""A tile program becomes loops: each stage runs register tile by register tile."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise, product
from typing import TypeAlias

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.loops import For, If, Kernel, Reg
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, TileProgram, stride
from lumora.compiler.lowering.dots import emit_dots
from lumora.compiler.lowering.emitter import Emitter, lane_var
from lumora.compiler.tiling.registers import transposed
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

ALIGNMENT = 64
COMBINE = {"sum": "add", "max": "max", "prod": "mul"}
# The positions that one pass through a loop's body handles on each axis, and their lanes.
Points: TypeAlias = Mapping[Var, list[Index]]
Point: TypeAlias = dict[Var, Index]


def lower(program: TileProgram) -> Kernel:
    program.verify()
    out = Emitter(program.dots, has_partial_loads=True)
    _steps(out, program.body)
    offsets, end = {}, 0
    for buffer in program.locals:
        offsets[buffer] = end
        end += buffer.nbytes + -buffer.nbytes % ALIGNMENT
    kernel = Kernel(program.buffers, program.sizes, program.grid, offsets, end, out.body)
    kernel.verify()
    return kernel


def _steps(out: Emitter, steps: Sequence[Step]) -> None:
    for step, after in pairwise([*steps, None]):
        if isinstance(step, BlockLoop):
            with out.inside(For(step.block, step.count, [])):
                _steps(out, step.body)
        elif isinstance(step, Conditional):
            with out.inside(If(out.value(step.condition, 1), [])):
                _steps(out, step.body)
        elif step and not step.joins:
            with out.loop(1):  # A scope, so that no load outlives the stage that made it.
                _stage(out, step, after if isinstance(after, Stage) and after.joins else None)


def may_overrun(stage: Stage) -> bool:
    """Whether the last vector may reach past the axis's end, into the padding of local buffers."""
    axis, lanes = stage.registers[:2]
    if axis is None or axis not in stage.axes:
        return False
    touched = [access for access in stage.accesses if axis in ex.load(access).free]
    looked_up = ex.loaded_values(tuple(i for x in ex.walk([stage.value]) for i in x.indices))
    is_padded = all(a.buffer.scope == "local" and stride(a, axis, lanes) == 1 for a in touched)
    is_padded = is_padded and all(a.buffer.shape[-1] % lanes == 0 for a in touched)
    return is_padded and axis not in ex.axes_of(*looked_up)


def ladder(extent: Index, most: int, lanes: int) -> list[tuple[int, int, Index, Index]]:
    """Cover an axis with ever smaller pieces. For each kind: copies, lanes, start and turns."""
    rungs: list[tuple[int, int, Index, Index]] = []
    start: Index = 0
    for width in dict.fromkeys((lanes, 1)):
        copies = most if width == lanes else 1
        while copies:
            turns, extent = ix.divide(extent, copies * width)
            if ix.high(turns) > 0:
                rungs.append((copies, width, start, turns))
            start = start + turns * (copies * width)
            copies = extent // width if isinstance(extent, int) else min(copies - 1, 2)
    return rungs


def _cover(
    out: Emitter, stage: Stage, axes: Sequence[Axis], points: Points, lanes: int = 1
) -> Iterator[tuple[Points, int]]:
    """Open the loops over `axes`; yield inside each innermost body."""
    if not axes:
        yield points, lanes
        return
    axis, held = axes[0], stage.registers
    extent, most, width = axis.extent, 1, 1
    if axis == held.vector_axis:
        most, width = held.vectors, held.lanes
        extent = ix.ceil_div(extent, width) * width if may_overrun(stage) else extent
    elif axis == held.row_axis:
        most = held.rows
    elif stage.reduced and axis == stage.reduced[-1]:
        most = held.unroll
    for copies, width_now, start, turns in ladder(extent, most, width):
        with out.loop(turns) as turn:
            spreads = width_now > 1 and held.spread and copies % held.spread == 0
            run = held.spread if spreads else copies
            steps = [(i // run * turns + turn) * run + i % run for i in range(copies)]
            lane = start + lane_var(width_now).index
            here = {**points, axis: [lane + step * width_now for step in steps]}
            yield from _cover(out, stage, axes[1:], here, max(lanes, width_now))


def _instances(points: Points) -> list[Point]:
    return [dict(zip(points, at, strict=True)) for at in product(*points.values())]


def _stage(out: Emitter, stage: Stage, joined: Stage | None) -> None:
    held = stage.registers
    out.prefetch = held.prefetch
    inner = [held.row_axis, held.vector_axis][:: -1 if held.rows_inside else 1]
    axes = sorted(stage.axes, key=lambda axis: inner.index(axis) if axis in inner else -1)
    for points, lanes in _cover(out, stage, axes, {}):
        # Rows outermost, so that one broadcast value meets each of the vectors in turn.
        order = sorted(points, key=lambda axis: axis == held.vector_axis)
        tile = _instances({axis: points[axis] for axis in order})
        if stage.kind is None:
            if len(tile) == lanes == held.rows > 1:
                _transpose(out, stage, tile)
            values = [out.value(x, lanes) for x in _terms(out, stage, tile, {}, lanes)]
        elif held.vector_axis in stage.reduced:
            values = _reduce_across_lanes(out, stage, tile)
            if (lanes := values[0].lanes) > 1:  # The rows' results are the lanes of one vector.
                assert held.row_axis
                tile = [tile[0] | {held.row_axis: tile[0][held.row_axis] + lane_var(lanes).index}]
        else:
            values = [_start(out, stage, lanes) for _ in tile]
            for steps, _ in _cover(out, stage, stage.reduced, {}):
                for step in _instances(steps):
                    terms = _terms(out, stage, tile, step, lanes)
                    for total, term in zip(values, terms, strict=True):
                        _accumulate(out, stage, total, term)
        for at, value in zip(tile, values, strict=True):
            if stage.initial is not None:
                initial = out.value(ex.substitute(stage.initial, at), lanes)
                if initial.dtype != value.dtype:
                    value = out.define("cast", initial.dtype, lanes, value)
                value = _combined(out, COMBINE[stage.kind or ""], initial, value)
            if joined:
                out.known[ex.substitute(ex.load(stage.target), at), lanes] = value
                value = out.value(ex.substitute(joined.value, at), lanes)
            out.write(ex.substitute(ex.load((joined or stage).target), at).attr, value)


def _transpose(out: Emitter, stage: Stage, tile: list[Point]) -> None:
    """Load a square as it lies. Then rows and lanes exchange their numbers, a bit at a time."""
    along, lanes, _, rows, *_ = stage.registers
    assert along and rows
    lane, first = lane_var(lanes), tile[0]
    for x in transposed(stage.value, along, rows, lanes):
        starts = ({along: first[along] - lane.index + i} for i in range(lanes))
        turned = (first | start | {rows: first[rows] + lane.index} for start in starts)
        square = [out.value(ex.substitute(x, at), lanes) for at in turned]
        for bit in (lanes >> n for n in range(1, lanes.bit_length())):
            pairs = [(square[i & ~bit], square[i | bit], (bit, i & bit)) for i in range(lanes)]
            square = [out.define("exchange", x.dtype, lanes, a, b, attr=how) for a, b, how in pairs]
        for at, row in zip(tile, square, strict=True):
            out.known[ex.substitute(x, at), lanes] = row


def _terms(out: Emitter, stage: Stage, tile: list[Point], step: Point, lanes: int) -> list[Expr]:
    terms = [ex.substitute(stage.value, at | step) for at in tile]
    emit_dots(out, terms, lanes)
    return terms


def _reduce_across_lanes(out: Emitter, stage: Stage, tile: list[Point]) -> list[Reg]:
    """Vectors run along a reduced axis. Their lanes, and a scalar for the tail, meet at the end."""
    held, combine = stage.registers, COMBINE[stage.kind or ""]
    chains = held.chains(len(tile))
    wide = [[_start(out, stage, held.lanes) for _ in range(chains)] for _ in tile]
    totals = [_start(out, stage, 1) for _ in tile]
    axes = sorted(stage.reduced, key=lambda axis: axis == held.vector_axis)
    for steps, lanes in _cover(out, stage, axes, {}):
        for row, at in enumerate(tile):
            for i, step in enumerate(_instances(steps)):
                total = wide[row][i % chains] if lanes > 1 else totals[row]
                _accumulate(out, stage, total, ex.substitute(stage.value, at | step))
    vectors = [reduce(partial(_combined, out, combine), row) for row in wide]
    if len(tile) == held.lanes:
        tails = out.define("pack", stage.value.dtype, held.lanes, *totals)
        return [_combined(out, combine, tails, _fold_square(out, combine, vectors))]
    folded = (out.define("fold", x.dtype, 1, x, attr=combine) for x in vectors)
    return [_combined(out, combine, *pair) for pair in zip(totals, folded, strict=True)]


def _fold_square(out: Emitter, combine: str, rows: list[Reg], bit: int = 1) -> Reg:
    """Lane `i` gets row `i` folded. Two rows share each step, so it takes a third of the work."""
    merged = []
    for a, b in zip(rows[::2], rows[1::2], strict=True):
        halves = [out.define("exchange", a.dtype, a.lanes, a, b, attr=(bit, x)) for x in (0, bit)]
        merged.append(_combined(out, combine, *halves))
    return merged[0] if len(merged) == 1 else _fold_square(out, combine, merged, 2 * bit)


def _combined(out: Emitter, combine: str, a: Reg, b: Reg) -> Reg:
    return out.define(combine, a.dtype, a.lanes, a, b)


def _start(out: Emitter, stage: Stage, lanes: int) -> Reg:
    dtype = stage.value.dtype
    start = out.value(ex.const(dtypes.identity(stage.kind or "", dtype), dtype), 1)
    return out.define("splat", dtype, lanes, start)


def _accumulate(out: Emitter, stage: Stage, total: Reg, term: Expr) -> None:
    # Only here do a product and a sum fuse. Elsewhere `x * c - max(x * c)` must give exactly 0.
    if stage.kind == "sum" and term.op == "mul" and term.dtype in dtypes.FLOATS:
        out.update(total, "fma", *(out.value(factor, total.lanes) for factor in term.args))
    else:
        out.update(total, COMBINE[stage.kind or ""], out.value(term, total.lanes))
