"""Lowers a tile program for a processor with vector registers.

Each stage becomes loops over its register tiles. The body of the innermost loop is one register
tile, unrolled in full. Smaller tiles, and then scalars, cover what is left at the edges.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise, product

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir import tiles
from lumora.compiler.ir.expr import Axes, Expr
from lumora.compiler.ir.loops import For, If, Kernel, Reg
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, TileProgram, lane_var
from lumora.compiler.lowering.dots import emit_dots
from lumora.compiler.lowering.emitter import CACHE_LINE_BYTES, Emitter
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

_PAIR = 2  # Each further width for a dynamic remainder would be another copy of the loop's body.
# The positions that one iteration of an unrolled loop handles, along each axis.
Unrolled = Mapping[Var, list[Index]]
Position = dict[Var, Index]
Results = Iterable[tuple[Position, Reg]]


def lower(program: TileProgram) -> Kernel:
    program.verify()
    out = Emitter(program.dots, has_masked_loads=True)
    _emit_steps(out, program.body)
    offsets, end = {}, 0
    for buffer in program.locals:
        offsets[buffer] = end
        end += buffer.nbytes + -buffer.nbytes % CACHE_LINE_BYTES
    return Kernel(program.buffers, program.sizes, program.grid, offsets, end, out.body)


def _emit_steps(out: Emitter, steps: Sequence[Step]) -> None:
    for step, after in pairwise([*steps, None]):
        if isinstance(step, BlockLoop):
            with out.inside(For(step.block, step.count, [])):
                _emit_steps(out, step.body)
        elif isinstance(step, Conditional):
            with out.inside(If(out.value(step.condition, 1), [])):
                _emit_steps(out, step.body)
        elif step and not step.is_epilogue:
            epilogue = after if isinstance(after, Stage) and after.is_epilogue else None
            with out.scope():
                _VectorStage(out, step).emit(epilogue)


def may_overrun(stage: Stage) -> bool:
    """Whether the last vector may run past its axis's end, into the padding of local buffers."""
    axis, lanes = stage.registers.vector_axis, stage.registers.lanes
    if axis is None or axis not in stage.axes:
        return False
    for access in (x for x in stage.accesses if axis in ex.load(x).free):
        is_padded = access.buffer.scope == "local" and access.buffer.shape[-1] % lanes == 0
        if not (is_padded and tiles.stride(access, axis, lanes) == 1):
            return False
    # Padding holds anything, so it must not be used as an index.
    indices = ex.loaded_values(tuple(i for x in ex.walk([stage.value]) for i in x.indices))
    return axis not in ex.axes_of(*indices)


def strip_mine(extent: Index, unroll: int, lanes: int) -> Iterator[tuple[int, int, Index, Index]]:
    """Covers an axis with a main loop, and narrower loops for the remainder.

    Yields each loop's unroll factor, its lanes, its first position and its iteration count.
    """
    start: Index = 0
    for width in dict.fromkeys((lanes, 1)):
        copies = unroll if width == lanes else 1
        while copies:
            iterations, extent = ix.divide(extent, copies * width)
            if ix.high(iterations) > 0:
                yield copies, width, start, iterations
            start += iterations * (copies * width)
            # A static remainder takes one loop. A dynamic one takes pairs, then single vectors.
            copies = extent // width if isinstance(extent, int) else min(copies - 1, _PAIR)


def _positions(unrolled: Unrolled) -> list[Position]:
    return [dict(zip(unrolled, at, strict=True)) for at in product(*unrolled.values())]


class _VectorStage:
    """Emits one stage. `points` are always the positions of one register tile's vectors."""

    def __init__(self, out: Emitter, stage: Stage) -> None:
        self.out, self.stage, self.tile = out, stage, stage.registers
        self.combine = partial(out.combine, stage.combiner)

    def emit(self, epilogue: Stage | None) -> None:
        """With an `epilogue`, that stage's value is stored in place of this one's results."""
        out, stage, tile = self.out, self.stage, self.tile
        out.prefetch = tile.prefetch
        inner = [tile.row_axis, tile.vector_axis]
        if tile.rows_inside:
            inner.reverse()
        axes = sorted(stage.axes, key=lambda axis: inner.index(axis) if axis in inner else -1)
        for unrolled, lanes in self._loops(axes, {}):
            # Rows go outermost, so that one broadcast value multiplies each vector in turn.
            order = sorted(unrolled, key=lambda axis: axis == tile.vector_axis)
            points = _positions({axis: unrolled[axis] for axis in order})
            if not stage.kind:
                if len(points) == lanes == tile.rows > 1 and tile.vectors == 1:
                    self._transpose_loads(points)
                values = [out.value(x, lanes) for x in self._terms(points, {}, lanes)]
                results: Results = zip(points, values, strict=True)
            elif tile.vector_axis in stage.reduced:
                results = self._reduce_across_lanes(points)
            else:
                results = self._reduce_within_lanes(points, lanes)
            for at, value in results:
                self._store(at, value, epilogue)

    def _loops(self, axes: Axes, outer: Unrolled, lanes: int = 1) -> Iterator[tuple[Unrolled, int]]:
        """Opens the loops over `axes`. Inside each innermost body, yields what it must compute."""
        if not axes:
            yield outer, lanes
            return
        axis, stage, tile = axes[0], self.stage, self.tile
        extent, unroll, max_width = axis.extent, 1, 1
        if axis == tile.vector_axis:
            unroll, max_width = tile.vectors, tile.lanes
            extent = ix.ceil_div(extent, tile.lanes) * tile.lanes if may_overrun(stage) else extent
        elif axis == tile.row_axis:
            unroll = tile.rows
        elif axis in stage.reduced[-1:]:
            unroll = tile.unroll
        for copies, width, start, iterations in strip_mine(extent, unroll, max_width):
            with self.out.loop(iterations) as i:
                # Each run of adjacent vectors advances through its own part of the axis.
                is_spread = width > 1 and tile.spread and copies % tile.spread == 0
                run = tile.spread if is_spread else copies
                vectors = [(n // run * iterations + i) * run + n % run for n in range(copies)]
                here = [start + lane_var(width).index + vector * width for vector in vectors]
                yield from self._loops(axes[1:], {**outer, axis: here}, max(lanes, width))

    def _terms(self, points: list[Position], step: Position, lanes: int) -> list[Expr]:
        """The stage's value at each point, after emitting the dot instructions that they need."""
        terms = [ex.substitute(self.stage.value, at | step) for at in points]
        if lanes > 1:
            emit_dots(self.out, terms, lanes, self.tile.dot_unroll)
        return terms

    def _store(self, at: Position, value: Reg, epilogue: Stage | None) -> None:
        out, stage, lanes = self.out, self.stage, value.lanes
        if stage.initial is not None:
            value = self.combine(out.value(ex.substitute(stage.initial, at), lanes), value)
        if epilogue:
            out.known[ex.substitute(ex.load(stage.target), at), lanes] = value
            value = out.value(ex.substitute(epilogue.value, at), lanes)
        out.write(tiles.access_at((epilogue or stage).target, at), value)

    def _transpose_loads(self, points: list[Position]) -> None:
        """Loads squares along their contiguous axis, and transposes them in registers."""
        out, along, rows, lanes = self.out, self.tile.vector_axis, self.tile.row_axis, len(points)
        assert along and rows
        lane, first = lane_var(lanes).index, points[0]
        start = first | {rows: first[rows] + lane}
        swapped = [start | {along: first[along] - lane + i} for i in range(lanes)]
        for x in tiles.transposed_loads(self.stage.value, along, rows, lanes):
            square = [out.value(ex.substitute(x, at), lanes) for at in swapped]
            # Each round swaps one bit of the row's number with that bit of the lane's number.
            for bit in (lanes >> n for n in range(1, lanes.bit_length())):
                pairs = [(square[i & ~bit], square[i | bit], i & bit) for i in range(lanes)]
                square = [self._exchange(a, b, bit, taken) for a, b, taken in pairs]
            for at, row in zip(points, square, strict=True):
                out.known[ex.substitute(x, at), lanes] = row

    def _exchange(self, a: Reg, b: Reg, bit: int, taken: int) -> Reg:
        return self.out.define("exchange", a.dtype, a.lanes, a, b, attr=(bit, taken))

    def _reduce_within_lanes(self, points: list[Position], lanes: int) -> Results:
        """Each lane has a result of its own, as in the micro-kernel of a matrix product."""
        totals = [self.out.splat(self.stage.identity, lanes) for _ in points]
        for steps, _ in self._loops(self.stage.reduced, {}):
            for step in _positions(steps):
                for total, term in zip(totals, self._terms(points, step, lanes), strict=True):
                    self._accumulate(total, term)
        return zip(points, totals, strict=True)

    def _reduce_across_lanes(self, points: list[Position]) -> Results:
        """The vector axis is reduced, so each row ends with a horizontal reduction of its lanes."""
        out, stage, tile = self.out, self.stage, self.tile
        count, start = tile.accumulators(len(points)), stage.identity
        partials = [[out.splat(start, tile.lanes) for _ in range(count)] for _ in points]
        tails = [out.splat(start, 1) for _ in points]  # For the scalar remainder.
        axes = sorted(stage.reduced, key=lambda axis: axis == tile.vector_axis)
        for steps, lanes in self._loops(axes, {}):
            for row, at in enumerate(points):
                for i, step in enumerate(_positions(steps)):
                    total = partials[row][i % count] if lanes > 1 else tails[row]
                    self._accumulate(total, ex.substitute(stage.value, at | step))
        vectors = [reduce(self.combine, row) for row in partials]
        if tile.row_axis and len(points) == tile.lanes:  # The rows' results fill one vector.
            rows = points[0][tile.row_axis] + lane_var(tile.lanes).index
            tail = out.define("pack", start.dtype, tile.lanes, *tails)
            return [(points[0] | {tile.row_axis: rows}, self.combine(tail, self._fold(vectors)))]
        folded = (out.define("fold", x.dtype, 1, x, attr=stage.combiner) for x in vectors)
        return [*zip(points, map(self.combine, tails, folded), strict=True)]

    def _fold(self, rows: list[Reg], bit: int = 1) -> Reg:
        """Reduces row `i` into lane `i`. Rows share each step, so it takes a third of the work."""
        pairs = zip(rows[::2], rows[1::2], strict=True)
        merged = [self.combine(*(self._exchange(a, b, bit, x) for x in (0, bit))) for a, b in pairs]
        return merged[0] if len(merged) == 1 else self._fold(merged, 2 * bit)

    def _accumulate(self, total: Reg, term: Expr) -> None:
        # Only here are a multiply and an add fused: `x * c - max(x * c)` must give exactly 0.
        if self.stage.kind == "sum" and term.op == "mul" and term.dtype in dtypes.FLOATS:
            self.out.update(total, "fma", *(self.out.value(x, total.lanes) for x in term.args))
        else:
            self.out.update(total, self.stage.combiner, self.out.value(term, total.lanes))
