"""Lowers a tile program for a processor with vector registers.

Each stage becomes loops over its register tiles. The body of the innermost loop is one register
tile, unrolled in full. Smaller tiles cover what is left at the edges: see `strips.py`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import pairwise, product
from typing import NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir import tiles
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axes, Expr
from lumora.compiler.ir.loops import For, If, Kernel, Reg
from lumora.compiler.ir.tiles import (
    BlockLoop,
    Conditional,
    RegisterTile,
    Stage,
    Step,
    TileProgram,
    lane_var,
)
from lumora.compiler.lowering.dots import emit_dots
from lumora.compiler.lowering.emitter import Emitter
from lumora.compiler.lowering.lookahead import Lookahead, operand_places
from lumora.compiler.lowering.strips import Strip, even_strips, strip_mine
from lumora.compiler.target import CACHE_LINE_BYTES
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

# The positions that one iteration of an unrolled loop handles, along each axis.
Unrolled = Mapping[Var, list[Index]]
Position = dict[Var, Index]
# The loops over tiles and blocks around a step, each with its trip count, the outermost first.
Repeats = Sequence[tuple[Var, Index]]
Results = Iterable[tuple[Position, Reg]]


def lower(program: TileProgram) -> Kernel:
    program.verify()
    out = Emitter(program.dots, has_masked_loads=True, has_horner=True, loops_over_lanes=True)
    _emit_steps(out, program.body, program.grid)
    offsets, end = {}, 0
    for buffer in program.locals:
        offsets[buffer] = end
        end += buffer.nbytes + -buffer.nbytes % CACHE_LINE_BYTES
    end += CACHE_LINE_BYTES if offsets else 0  # A partial vector reads past its buffer's end.
    return Kernel(program.buffers, program.sizes, program.grid, offsets, end, out.body)


def _emit_steps(out: Emitter, steps: Sequence[Step], repeats: Repeats) -> None:
    for step, after in pairwise([*steps, None]):
        if isinstance(step, BlockLoop):
            with out.inside(For(step.block, step.count, [])):
                _emit_steps(out, step.body, (*repeats, (step.block, step.count)))
        elif isinstance(step, Conditional):
            with out.inside(If(out.value(step.condition, 1), [])):
                _emit_steps(out, step.body, repeats)
        elif step and not step.is_epilogue:
            epilogue = after if isinstance(after, Stage) and after.is_epilogue else None
            with out.scope():
                _VectorStage(out, step, epilogue).emit(repeats)


def _successor(repeats: Repeats) -> Position:
    """The values of the loops' variables in their next iteration."""
    found: Position = {}
    carry: Index = 1
    for i, (var, count) in reversed([*enumerate(repeats)]):
        found[var] = var.index + carry
        if i == 0 or not isinstance(count, int):
            break
        carry, found[var] = ix.divide(found[var], count)
    return found


def may_overrun(stage: Stage) -> bool:
    """Whether the last vector may run past its axis's end, into the padding of local buffers."""
    axis = stage.registers.vector_axis
    if axis is None or axis not in stage.axes:
        return False
    if not all(_is_padded(stage, x) for x in stage.accesses if axis in ex.load(x).free):
        return False
    # Padding holds anything, so it must not be used as an index.
    indices = ex.loaded_values(tuple(i for x in ex.walk([stage.value]) for i in x.indices))
    return axis not in ex.axes_of(*indices)


def _is_padded(stage: Stage, access: Access) -> bool:
    """Whether `access` has room for whole vectors along the stage's vector axis."""
    axis, buffer = stage.registers.vector_axis, access.buffer
    if axis is None or stage.is_piece or buffer.scope != "local" or not access.at:
        return False
    return access.at[-1] == axis.index and buffer.shape[-1] % stage.registers.lanes == 0


def row_strips(stage: Stage, extent: Index) -> Iterator[Strip]:
    """Only some stages can even out their strips: a transposed square needs a row for each lane."""
    tile = stage.registers
    if stage.kind and tile.vector_axis not in stage.reduced:
        return even_strips(extent, tile.rows)
    return strip_mine(extent, tile.rows, 1)


def is_transposed(tile: RegisterTile, rows: int, lanes: int) -> bool:
    """Whether a map's strip of that many rows and lanes is transposed in registers."""
    is_square = lanes == tile.rows > 1 and tile.vectors == 1 and tile.row_axis is not None
    return is_square and (rows == lanes or (tile.has_masks and rows > 1))


def _positions(unrolled: Unrolled) -> list[Position]:
    return [dict(zip(unrolled, at, strict=True)) for at in product(*unrolled.values())]


class _Body(NamedTuple):
    """What one iteration of the innermost loop computes."""

    unrolled: Unrolled
    lanes: int = 1
    partial: int = 0  # As in `Strip`.


class _VectorStage:
    """Emits one stage. `points` are always the positions of one register tile's vectors."""

    def __init__(self, out: Emitter, stage: Stage, epilogue: Stage | None) -> None:
        """With an `epilogue`, that stage's value is stored in place of this one's results."""
        self.out, self.stage, self.tile, self.epilogue = out, stage, stage.registers, epilogue
        self.combine = partial(out.combine, stage.combiner)

    def emit(self, repeats: Repeats) -> None:
        out, stage, tile = self.out, self.stage, self.tile
        out.tile = tile
        inner = [tile.row_axis, tile.vector_axis]
        if tile.rows_inside:
            inner.reverse()
        axes = sorted(stage.axes, key=lambda axis: inner.index(axis) if axis in inner else -1)
        outer_loop = repeats[-1][0] if repeats else None
        self.lookahead = Lookahead(stage, axes, outer_loop) if tile.looks_ahead else None
        self.operand_places = partial(
            operand_places, stage, [*axes, *stage.reduced], _successor(repeats)
        )
        for body in self._loops(axes, _Body({})):
            # Rows go outermost, so that one broadcast value multiplies each vector in turn.
            order = sorted(body.unrolled, key=lambda axis: axis == tile.vector_axis)
            points = _positions({axis: body.unrolled[axis] for axis in order})
            if not stage.kind:
                results = self._map(points, body)
            elif tile.vector_axis in stage.reduced:
                results = self._reduce_across_lanes(points)
            else:
                results = self._reduce_within_lanes(points, body)
            for at, value in results:
                self._store(at, value, self._partial(at, body))

    def _loops(self, axes: Axes, outer: _Body, is_rolled: bool = False) -> Iterator[_Body]:
        """Opens the loops over `axes`. Inside each innermost body, yields what it must compute."""
        if not axes:
            yield outer
            return
        axis, stage, tile = axes[0], self.stage, self.tile
        extent, unroll, max_width = axis.extent, 1, 1
        if axis == tile.vector_axis:
            unroll, max_width = tile.vectors, tile.lanes
            if may_overrun(stage) and not self.epilogue:
                extent = ix.ceil_div(extent, tile.lanes) * tile.lanes
        elif axis in stage.reduced[-1:] and not is_rolled:
            unroll = tile.unroll
        strips = strip_mine(extent, unroll, max_width, tile.has_masks)
        for strip in row_strips(stage, extent) if axis == tile.row_axis else strips:
            copies, width, start, iterations, _ = strip
            with self.out.loop(iterations) as i:
                # Each run of adjacent vectors advances through its own part of the axis.
                is_spread = width > 1 and tile.spread and copies % tile.spread == 0
                run = tile.spread if is_spread else copies
                vectors = [(n // run * iterations + i) * run + n % run for n in range(copies)]
                if ix.high(iterations) == 1:
                    vectors = list(range(copies))
                here = [start + lane_var(width).index + vector * width for vector in vectors]
                unrolled, lanes = {**outer.unrolled, axis: here}, max(outer.lanes, width)
                body = _Body(unrolled, lanes, outer.partial or strip.partial)
                yield from self._loops(axes[1:], body, is_rolled)

    def _partial(self, at: Position, body: _Body) -> int:
        """How many lanes count at this point, or 0 if all do."""
        axis = self.tile.vector_axis
        return body.partial if body.partial and axis and at[axis] == body.unrolled[axis][-1] else 0

    def _map(self, points: list[Position], body: _Body) -> Results:
        tile, values = self.tile, []
        if is_transposed(tile, len(points), body.lanes):
            self._transpose_loads(points, body)
        terms = [ex.substitute(self.stage.value, at) for at in points]
        if body.lanes > 1:
            for at in points:
                self._prefetch_results(at, body.lanes)
            emit_dots(self.out, terms, body.lanes, tile.dot_unroll, {})
        for at, term in zip(points, terms, strict=True):
            with self.out.first_lanes(self._partial(at, body)):
                values.append(self.out.value(term, body.lanes))
        return zip(points, values, strict=True)

    def _prefetch_results(self, at: Position, lanes: int) -> None:
        for access in self.stage.prefetched_results:
            if place := self.out.place(tiles.access_at(access, at), lanes):
                self.out.call("prefetch", args=(place,))

    def _add_dots(self, terms: list[Expr], totals: list[Reg], lanes: int) -> set[Expr]:
        """Emits the dot instructions that `terms` need. Gives the terms that are now in `totals`.

        A second set of accumulators for the inline sums would not fit in the registers.
        """
        if lanes == 1:
            return set()
        is_direct = self.stage.kind == "sum" and len({*terms}) == len(terms)
        accumulators = dict(zip(terms, totals, strict=True)) if is_direct else {}
        return emit_dots(self.out, terms, lanes, self.tile.dot_unroll, accumulators)

    def _store(self, at: Position, value: Reg, counted_lanes: int) -> None:
        out, stage, epilogue, lanes = self.out, self.stage, self.epilogue, value.lanes
        with out.first_lanes(counted_lanes):
            if stage.initial is not None:
                value = self.combine(out.value(ex.substitute(stage.initial, at), lanes), value)
            if epilogue:
                out.known[ex.substitute(ex.load(stage.target), at), lanes] = value
                value = out.value(ex.substitute(epilogue.value, at), lanes)
        last = epilogue or stage
        with out.first_lanes(0 if _is_padded(last, last.target) else counted_lanes):
            out.write(tiles.access_at(last.target, at), value)

    def _transpose_loads(self, points: list[Position], body: _Body) -> None:
        """Loads squares along their contiguous axis, and transposes them in registers."""
        out, along, rows, lanes = self.out, self.tile.vector_axis, self.tile.row_axis, body.lanes
        assert along and rows
        lane, first = lane_var(lanes).index, points[0]
        start, columns = first | {rows: first[rows] + lane}, body.partial or lanes
        swapped = [start | {along: first[along] - lane + min(i, columns - 1)} for i in range(lanes)]
        for x in tiles.transposed_loads(self.stage.value, along, rows, lanes):
            with out.first_lanes(len(points) % lanes):
                square = [out.value(ex.substitute(x, at), lanes) for at in swapped]
            # Each round swaps one bit of the row's number with that bit of the lane's number.
            for bit in (lanes >> n for n in range(1, lanes.bit_length())):
                pairs = [(square[i & ~bit], square[i | bit], i & bit) for i in range(lanes)]
                square = [self._exchange(a, b, bit, taken) for a, b, taken in pairs]
            for at, row in zip(points, square, strict=False):
                out.known[ex.substitute(x, at), lanes] = row

    def _exchange(self, a: Reg, b: Reg, bit: int, taken: int) -> Reg:
        return self.out.define("exchange", a.dtype, a.lanes, a, b, attr=(bit, taken))

    def _reduce_within_lanes(self, points: list[Position], body: _Body) -> Results:
        """Each lane has a result of its own, as in the micro-kernel of a matrix product."""
        totals = [self.out.splat(self.stage.identity, body.lanes) for _ in points]
        partials = [self._partial(at, body) for at in points]
        # At an edge, unrolling a long sum would add more to the compile time than to the speed.
        is_edge = len(points) < self.tile.rows * self.tile.vectors
        is_rolled = is_edge and self.stage.reduced[-1].high >= self.tile.unroll
        for inner in self._loops(self.stage.reduced, _Body({}), is_rolled):
            steps = _positions(inner.unrolled)
            if self.lookahead and body.lanes == self.tile.lanes:
                for place in self.lookahead.places(points, steps):
                    self.out.call("prefetch", args=(place,))
            if self.stage.prefetched_operands:
                for place in self.operand_places(points, steps):
                    self.out.call("prefetch", args=(place,))
            for step in steps:
                if self.tile.reloads:
                    self.out.forget_loads()
                terms = [ex.substitute(self.stage.value, at | step) for at in points]
                added = self._add_dots(terms, totals, body.lanes)
                for total, term, counted_lanes in zip(totals, terms, partials, strict=True):
                    if term not in added:
                        with self.out.first_lanes(counted_lanes):
                            self._accumulate(total, term)
        return zip(points, totals, strict=True)

    def _reduce_across_lanes(self, points: list[Position]) -> Results:
        """The vector axis is reduced, so each row ends with a horizontal reduction of its lanes."""
        out, stage, tile = self.out, self.stage, self.tile
        count, start = tile.accumulators(len(points)), stage.identity
        partials = [[out.splat(start, tile.lanes) for _ in range(count)] for _ in points]
        tails = [out.splat(start, 1) for _ in points]  # For the scalar remainder.
        axes = sorted(stage.reduced, key=lambda axis: axis == tile.vector_axis)
        for body in self._loops(axes, _Body({})):
            saved: list[tuple[Position, Reg]] = []
            for row, at in enumerate(points):
                for i, step in enumerate(_positions(body.unrolled)):
                    total = partials[row][i % count] if body.lanes > 1 else tails[row]
                    term = ex.substitute(stage.value, at | step)
                    if counted_lanes := self._partial(step, body):
                        counts = ex.is_nonnegative(counted_lanes - 1 - lane_var(tile.lanes).index)
                        term = ex.compute("select", counts, term, start)
                    with out.first_lanes(counted_lanes):
                        self._accumulate(total, term)
                        if stage.stored_terms:
                            self._prefetch_results(at | step, body.lanes)
                            saved.append((at | step, out.value(term, body.lanes)))
            # Stores come last, since the C compiler moves no load above one.
            for at, value in saved:
                assert stage.stored_terms
                out.write(tiles.access_at(stage.stored_terms, at), value)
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
