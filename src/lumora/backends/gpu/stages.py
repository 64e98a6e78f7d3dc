"""One stage in each thread: it computes all of its results into registers, and then stores them."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext

from lumora.backends.gpu.hardware import THREADS, WARPS
from lumora.backends.gpu.layouts import thread_bits
from lumora.backends.gpu.matrices import emit_product
from lumora.backends.gpu.points import Point, every, is_first, only_if
from lumora.backends.gpu.program import is_rolled
from lumora.backends.gpu.wave_products import emit_wave_product
from lumora.compiler.algebra.online import TRUE
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Expr
from lumora.compiler.ir.loops import Call, Reg
from lumora.compiler.ir.tiles import Stage
from lumora.compiler.lowering.emitter import lane_var
from lumora.compiler.lowering.lower import COMBINE
from lumora.compiler.tiling.instructions import addends
from lumora.graph import dtypes
from lumora.graph import index as ix


class StageLowering:
    """`barrier` is called between the two halves of an exchange."""

    def __init__(self, stage: Stage, start: Point, barrier: Callable[[], None]) -> None:
        self.stage, self.start, self.barrier = stage, start, barrier
        self.out, self.program, self.layout = start.out, start.program, start.layout
        self.combine = COMBINE.get(stage.kind or "", "")
        self.is_rolled = is_rolled(stage, self.layout)
        self.axes = () if self.is_rolled else stage.axes  # Those whose results are held at once.
        home = self.program.homes.get(stage.target.buffer, stage.target.buffer)
        self.across = 0 if self.program.product(stage) else self.layout.bits(stage.reduced)
        self.is_in_place = (
            home.scope == "register"
            and home.dtype == stage.value.dtype
            and not (self.is_rolled or (stage.initial and self.across))
        )
        lanes = self.layout.lanes if self.is_rolled else 1
        shape = (*(self.layout.held([axis]) for axis in self.axes), lanes)
        own = Buffer(f"held{next(self.out.numbers)}", stage.value.dtype, shape, "register")
        self.results = home if self.is_in_place else own

    def emit(self, lags: bool) -> None:
        stage = self.stage
        rolled = sorted(stage.axes, key=lambda axis: axis not in stage.serial)
        with self.start.over(rolled, 1) if self.is_rolled else nullcontext(self.start) as point:
            if product := self.program.product(stage):
                is_fresh = not (self.is_in_place and stage.initial)
                if not is_fresh or product.mma.warps == 1:
                    self._begin(point)
                if product.mma.row_digits:
                    emit_wave_product(point, product, stage, self.results)
                else:
                    emit_product(point, product, stage, self.results, is_fresh, lags)
            else:
                self._compute(point)
            if self.across % self.program.warp:
                self._meet_in_warp(point)
            if self.across & self.program.across_warps:
                self._meet_in_block(point)
            if not self.is_in_place:
                self._store(point)

    def _result(self, point: Point) -> Access:
        if self.is_in_place:
            return point.access(self.stage.target)
        turns = [point.turns[axis] for axis in self.axes]
        is_vector = self.is_rolled and self.layout.vector_axis in self.stage.axes
        return Access(self.results, (*turns, lane_var(point.lanes).index if is_vector else 0))

    def _get(self, point: Point) -> Reg:
        result = ex.load(self._result(point))
        return self.out.value(result, point.lanes if lane_var(point.lanes) in result.free else 1)

    def _begin(self, start: Point) -> None:
        stage, dtype = self.stage, self.stage.value.dtype
        value = ex.const(dtypes.identity(stage.kind or "", dtype), dtype)
        value = stage.initial if self.is_in_place and stage.initial else value
        if value is not ex.load(stage.target):
            with start.over(self.axes) as point, self.out.loop(1):
                self.out.write(self._result(point), self.out.value(point.expr(value), point.lanes))

    def _compute(self, start: Point) -> None:
        stage, out = self.stage, self.out
        is_padded = stage.target.buffer in self.program.padded
        has_points = start.is_not_empty([*stage.axes, *stage.reduced])
        # Left unset, results would seem to live on from the block before, and take registers.
        if stage.kind or is_padded or has_points is not TRUE:
            self._begin(start)
        held = (
            a
            for a in stage.accesses
            if self.program.homes.get(a.buffer, a.buffer).scope == "register"
        )
        is_indexed = not ex.axes_of(*map(ex.load, held)).isdisjoint(stage.reduced)
        with (
            only_if(out, has_points),
            start.over(stage.reduced, None if is_indexed else self.layout.unroll) as step,
            step.over(self.axes) as point,
        ):
            if stage.kind:
                result = self._accumulate(point, self._get(point), point.expr(stage.value))
            else:
                result = out.value(point.expr(stage.value), point.lanes)
            inside = point.inside(stage.axes if is_padded else stage.reduced)
            if inside is not TRUE:
                test = out.value(inside, 1)
                result = out.define(
                    "select", result.dtype, result.lanes, test, result, self._get(point)
                )
            out.write(self._result(point), result)

    def _accumulate(self, point: Point, total: Reg, term: Expr) -> Reg:
        """Only here do a product and a sum fuse: `x * c - max(x * c)` must give exactly 0."""
        out, lanes, dtype = self.out, point.lanes, total.dtype
        if self.stage.kind == "sum" and (pairs := _factor_pairs(term, lanes > total.lanes)):
            op, stage = "dot" if lanes > total.lanes else "fma", self.stage
            shares_factor = dtype in dtypes.FLOATS and any(
                _repeats(x, stage.reduced) for x in stage.value.args
            )
            for pair in pairs:
                factors = [out.value(x, lanes) for x in pair]
                total = out.define(op, dtype, total.lanes, total, *factors, attr=shares_factor)
            return total
        value = out.value(term, lanes)
        if lanes > total.lanes:
            value = out.define("fold", dtype, 1, value, attr=self.combine)
        return out.define(self.combine, dtype, total.lanes, total, value)

    def _meet_in_warp(self, start: Point) -> None:
        out, within = self.out, self.across % self.program.warp
        with start.over(self.axes) as point, out.loop(1):
            total = self._get(point)
            for bit in (1 << n for n in range(within.bit_length()) if within >> n & 1):
                other = out.define("shuffle", total.dtype, total.lanes, total, attr=bit)
                total = out.define(self.combine, total.dtype, total.lanes, total, other)
            out.write(self._result(point), total)

    def _meet_in_block(self, start: Point) -> None:
        """Every thread adds up the warps' parts in the same order, and so gets the same bits."""
        out, exchange = self.out, self.program.exchanges[self.stage]
        own, across = self.layout.bits(self.stage.axes), self.across & self.program.across_warps
        warps = 1 << across.bit_count()

        def part(point: Point, warp: ix.Index) -> Access:
            result = self._result(point)
            return Access(
                exchange, (result.buffer.offset(result.at), thread_bits(own) * warps + warp)
            )

        with only_if(out, is_first(THREADS - 1 - own - across)), start.over(self.axes) as point:
            out.write(part(point, thread_bits(across)), self._get(point))
        self.barrier()
        # Narrow warps are many, and a driver may be slow to compile a load.
        step = warps if warps <= WARPS else 1
        with start.over(self.axes) as point, out.loop(1):
            total, *others = (out.value(ex.load(part(point, w)), point.lanes) for w in range(step))
            for other in others:
                total = out.define(self.combine, total.dtype, total.lanes, total, other)
            out.write(self._result(point), total)
        if step < warps:
            with out.loop(warps - 1, 1) as warp, start.over(self.axes) as point:
                parts = self._get(point), out.value(ex.load(part(point, warp + 1)), point.lanes)
                out.write(
                    self._result(point), out.define(self.combine, total.dtype, total.lanes, *parts)
                )
        if self.is_rolled:
            self.barrier()

    def _store(self, start: Point) -> None:
        stage, out = self.stage, self.out
        with start.over(self.axes) as point:
            to, conditions = point.access(stage.target), []
            if to.buffer.scope != "register":
                inside = point.inside(stage.axes, self.program.padded.get(stage.target.buffer))
                conditions = [is_first(THREADS - 1 - self.layout.bits(stage.axes)), inside]
            with only_if(out, every(conditions)):
                value = self._get(point)
                if stage.initial is not None:
                    initial = out.value(point.expr(stage.initial), point.lanes)
                    if initial.dtype != value.dtype:
                        value = out.define("cast", initial.dtype, value.lanes, value)
                    value = out.define(self.combine, value.dtype, value.lanes, initial, value)
                out.write(to, value)


def _repeats(factor: Expr, axes: Sequence[Axis]) -> bool:
    """Whether neighbouring terms along one of `axes` have the same `factor`."""
    atoms = {atom for x in ex.walk([factor]) for i in x.indices for atom, _ in ix.parts(i)[0]}
    moving = [atom for atom in atoms if not (isinstance(atom, ix.Term) and atom.op == "//")]
    return not all(any(axis in atom.free for atom in moving) for axis in axes if axis.high)


def _factor_pairs(term: Expr, across_lanes: bool) -> list[Sequence[Expr]]:
    """The factors of a float product, or of narrow integer products for a dot instruction."""
    if term.dtype in dtypes.FLOATS:
        return [term.args] if term.op == "mul" else []
    products = addends(term)
    if term.dtype != dtypes.int32 or not across_lanes or any(x.op != "mul" for x in products):
        return []
    pairs = [[y.args[0] if y.op == "cast" else y for y in x.args] for x in products]
    is_narrow = all(y.dtype.kind in "iu" and y.dtype.itemsize <= 2 for pair in pairs for y in pair)
    return [sorted(pair, key=lambda x: -x.dtype.itemsize) for pair in pairs] if is_narrow else []


def emit_asynchronous_copy(stage: Stage, start: Point) -> None:
    """Past the end of the source nothing is read, and the padding is filled with zeros."""
    out, axes = start.out, stage.axes
    with start.over(axes) as point:
        inside = point.inside(axes, start.program.padded.get(stage.target.buffer))
        with only_if(out, every([is_first(THREADS - 1 - start.layout.bits(axes)), inside])):
            accesses = map(point.access, (stage.target, stage.value.attr))
            places = filter(None, (out.place(access, point.lanes) for access in accesses))
            is_valid, nbytes = (
                out.value(point.inside(axes), 1),
                point.lanes * stage.value.dtype.itemsize,
            )
            out.body.append(Call("copy_ahead", (*places, is_valid), (nbytes,)))
