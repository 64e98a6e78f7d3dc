"""Lowers one stage for one thread: it computes its results in registers, and then stores them.

A reduction that spans threads is finished in between: by shuffles within a warp, and through
shared memory across warps.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce

from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES, WARPS
from lumora.backends.gpu.layouts import (
    Digit,
    ThreadLayout,
    alignment,
    covering,
    is_rolled,
    thread_bits,
)
from lumora.backends.gpu.mma_lowering import MatmulLowering
from lumora.backends.gpu.points import ThreadPoint, only_if
from lumora.compiler.ir import dot_matching, loops
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Expr
from lumora.compiler.ir.tiles import Stage, accessed_axes, lane_var, stride
from lumora.compiler.tiling.skipping import without_masks
from lumora.graph import dtypes
from lumora.graph import index as ix


class StageLowering:
    """Emits one stage. The callback `barrier` emits a barrier for the whole block."""

    def __init__(self, stage: Stage, start: ThreadPoint, barrier: Callable[[], None]) -> None:
        self.stage, self.start, self.barrier = stage, start, barrier
        self.out, self.program, self.layout = start.out, start.program, start.layout
        self.combine = partial(self.out.combine, stage.combiner)
        self.is_rolled = is_rolled(stage, self.layout)
        self.axes = () if self.is_rolled else stage.axes  # The axes whose results are all live.
        if stage in self.program.stored_by_row:
            self.axes = stage.axes[1:]
        self.lane_mask, self.warp_mask = self.program.reduction_masks(stage)
        # Threads that each added the initial value would count it several times.
        repeats_initial = stage.initial and (self.lane_mask or self.warp_mask)
        target, dtype = self.program.stored(stage.target.buffer), stage.value.dtype
        is_usable = target.scope == "register" and target.dtype == dtype
        self.is_in_place = is_usable and not (self.is_rolled or repeats_initial)
        lanes = self.layout.lanes if self.is_rolled else 1
        shape = (*(self.layout.per_thread([axis]) for axis in self.axes), lanes)
        temporary = Buffer(f"totals{next(self.out.numbers)}", dtype, shape, "register")
        self.results = target if self.is_in_place else temporary

    def emit(self, overlaps: bool) -> None:
        """If it `overlaps`, a product on tensor cores may still be running when the stage ends."""
        stage = self.stage
        rolled = sorted(stage.axes, key=lambda axis: axis not in stage.serial)
        rows = [axis for axis in stage.axes if axis not in self.axes]
        with self.start.over(rolled, 1) if self.is_rolled else self.start.over(rows) as point:
            if matmul := self.program.matmuls.get(stage.name):
                from_zero = not (self.is_in_place and stage.initial)
                if not from_zero or matmul.mma.warps == 1:  # A group's instruction can clear them.
                    self._initialise(point)
                MatmulLowering(point, matmul, stage, self.results).emit(from_zero, overlaps)
            else:
                self._compute_with_or_without_masks(point)
            if self.lane_mask:
                self._reduce_within_warp(point)
            if self.warp_mask:
                self._reduce_across_warps(point)
            if not self.is_in_place:
                self._store(point)

    def _result(self, point: ThreadPoint) -> Access:
        """Where a result is accumulated: in the target's own registers, or in temporary ones."""
        if self.is_in_place:
            return point.access(self.stage.target)
        numbers = [point.numbers[axis] for axis in self.axes]
        is_vector = self.is_rolled and self.layout.vector_axis in self.stage.axes
        return Access(self.results, (*numbers, lane_var(point.lanes).index if is_vector else 0))

    def _read(self, point: ThreadPoint) -> loops.Reg:
        result = ex.load(self._result(point))
        return self.out.value(result, point.lanes if lane_var(point.lanes) in result.free else 1)

    def _initialise(self, start: ThreadPoint) -> None:
        stage = self.stage
        value = stage.initial if self.is_in_place and stage.initial else stage.identity
        if value is not ex.load(stage.target):
            with start.over(self.axes) as point, self.out.scope():
                self.out.write(self._result(point), point.value(value))

    def _compute_with_or_without_masks(self, start: ThreadPoint) -> None:
        stage = self.stage
        if stage not in self.program.unmasked or not (clear := without_masks(stage.value)):
            self._compute(start, stage)
            return
        is_clear = start.expr(clear[0])
        with only_if(self.out, is_clear):
            self._compute(start, replace(stage, value=clear[1]))
        with only_if(self.out, ex.negation(is_clear)):
            self._compute(start, stage)

    def _compute(self, start: ThreadPoint, stage: Stage) -> None:
        out, program = self.out, self.program
        is_padded = stage.target.buffer in program.padded
        has_points = start.is_not_empty([*stage.axes, *stage.reduced])
        # Results that might stay unset would seem live since the last block, and take registers.
        if stage.kind or is_padded or has_points is not ex.TRUE:
            self._initialise(start)
        # A loop that indexes registers must be unrolled in full.
        in_registers = (x for x in stage.accesses if program.stored(x.buffer).scope == "register")
        must_unroll = any(accessed_axes(x).intersection(stage.reduced) for x in in_registers)
        steps = start.over(stage.reduced, None if must_unroll else self.layout.unroll)
        with only_if(out, has_points), steps as step, step.over(self.axes) as point:
            result = self._accumulate(point) if stage.kind else point.value(stage.value)
            in_bounds = point.in_bounds(stage.axes if is_padded else stage.reduced)
            if in_bounds is not ex.TRUE:
                args = out.value(in_bounds, 1), result, self._read(point)
                result = out.define("select", result.dtype, result.lanes, *args)
            out.write(self._result(point), result)

    def _accumulate(self, point: ThreadPoint) -> loops.Reg:
        """Only here are a multiply and an add fused: `x * c - max(x * c)` must give exactly 0."""
        out, stage, total = self.out, self.stage, self._read(point)
        term, dtype, is_folded = point.expr(stage.value), total.dtype, point.lanes > total.lanes
        if stage.kind == "sum" and (pairs := _factor_pairs(term, is_folded)):
            repeats = (_repeats(x, stage.reduced) for x in stage.value.args)
            op, shares_factor = "dot" if is_folded else "fma", dtype.kind == "f" and any(repeats)
            for pair in pairs:
                factors = [out.value(x, point.lanes) for x in pair]
                total = out.define(op, dtype, total.lanes, total, *factors, attr=shares_factor)
            return total
        value = out.value(term, point.lanes)
        if is_folded:
            value = out.define("fold", dtype, 1, value, attr=stage.combiner)
        return self.combine(total, value)

    def _reduce_within_warp(self, start: ThreadPoint) -> None:
        """A butterfly of shuffles, after which every thread has the total."""
        out, mask = self.out, self.lane_mask
        with start.over(self.axes) as point, out.scope():
            total = self._read(point)
            for bit in (1 << n for n in range(mask.bit_length()) if mask >> n & 1):
                other = out.define("shuffle", total.dtype, total.lanes, total, attr=bit)
                total = self.combine(total, other)
            out.write(self._result(point), total)

    def _reduce_across_warps(self, start: ThreadPoint) -> None:
        """Every thread adds up the warps' parts in the same order, and so gets the same bits."""
        out, partials = self.out, self.program.partials[self.stage]
        own, warps = self.layout.thread_mask(self.stage.axes), 1 << self.warp_mask.bit_count()

        def part(point: ThreadPoint, warp: ix.Index) -> Access:
            number = self.results.offset(self._result(point).at)
            return Access(partials, (number, thread_bits(own) * warps + warp))

        with only_if(out, _is_writer(own + self.warp_mask)), start.over(self.axes) as point:
            out.write(part(point, thread_bits(self.warp_mask)), self._read(point))
        self.barrier()
        # Narrow warps are many, and a driver may be slow to compile each load, so those get a loop.
        unrolled = warps if warps <= WARPS else 1
        with start.over(self.axes) as point, out.scope():
            parts = [out.value(ex.load(part(point, w)), point.lanes) for w in range(unrolled)]
            out.write(self._result(point), reduce(self.combine, parts))
        if unrolled < warps:
            with out.loop(warps - 1, 1) as warp, start.over(self.axes) as point:
                parts = [self._read(point), out.value(ex.load(part(point, warp + 1)), point.lanes)]
                out.write(self._result(point), self.combine(*parts))
        if self.is_rolled:  # The next iteration writes to the same memory.
            self.barrier()

    def _store(self, start: ThreadPoint) -> None:
        stage, out = self.stage, self.out
        if wide := self._layout_for_wide_stores():
            count = ix.high(ix.count(self.results.shape)) // wide.lanes
            with out.unrolled(count) as i:
                out.call("gather_in_quad", args=(loops.Place(self.results, i * wide.lanes),))
            start = start._replace(layout=wide)
        with start.over(self.axes) as point:
            to = point.access(stage.target)
            with only_if(out, ex.TRUE if to.buffer.scope == "register" else _stores(stage, point)):
                value = self._read(point)
                if stage.initial:
                    value = self.combine(point.value(stage.initial), value)
                out.write(to, value)

    def _layout_for_wide_stores(self) -> ThreadLayout | None:
        """A layout in which each thread stores a whole vector of half floats, if there is one.

        Tensor cores leave each thread with pairs of results, which are too short to fill a sector.
        """
        stage, layout, axis = self.stage, self.layout, self.layout.vector_axis
        if not self.program.matmuls or not axis or self.axes[-1:] != (axis,) or stage.kind:
            return None
        if stage.value.dtype not in dtypes.HALVES or stage.target.buffer.scope == "local":
            return None
        digits, lanes = layout.digits[axis], VECTOR_BYTES // 2
        if digits[:2] != (Digit(2), Digit(4, 1)) or len(digits) < 3 or layout.lanes != 2:
            return None
        size, is_across_threads = digits[2]
        if is_across_threads or size % 4 or alignment(axis.extent) % lanes:
            return None
        if stride(stage.target, axis, lanes) != 1:
            return None
        wide = covering([Digit(lanes), Digit(4, 1), Digit(size // 4), *digits[3:]])
        return ThreadLayout({**layout.digits, axis: wide}, axis, lanes)


def emit_asynchronous_copy(stage: Stage, start: ThreadPoint) -> None:
    """Past the end of the source nothing is read, and the padding is filled with zeros."""
    out = start.out
    with start.over(stage.axes) as point, only_if(out, _stores(stage, point)):
        is_valid = out.value(point.in_bounds(stage.axes), 1)
        source = point.access(stage.value.attr, clamp=bool(stage.value.parts))
        places = (out.place(x, point.lanes) for x in (point.access(stage.target), source))
        nbytes = point.lanes * stage.value.dtype.itemsize
        out.call("copy_ahead", nbytes, args=(*filter(None, places), is_valid))


def _is_writer(mask: int) -> Expr:
    """Whether this is the first of the threads that agree in the bits of `mask`."""
    return ex.is_nonnegative(-thread_bits(THREADS - 1 - mask))


def _stores(stage: Stage, point: ThreadPoint) -> Expr:
    """Whether the point is inside its buffer, and this thread is the one to write it to memory."""
    in_bounds = point.in_bounds(stage.axes, point.program.padded.get(stage.target.buffer))
    return ex.compute("bitand", _is_writer(point.layout.thread_mask(stage.axes)), in_bounds)


def _repeats(factor: Expr, axes: Axes) -> bool:
    """Whether neighbouring terms along one of `axes` have the same `factor`."""
    atoms = {atom for x in ex.walk([factor]) for i in x.indices for atom, _ in ix.parts(i)[0]}
    moving = [x for x in atoms if not (isinstance(x, ix.NonlinearAtom) and x.op == "//")]
    return not all(any(axis in atom.free for atom in moving) for axis in axes if axis.high)


def _factor_pairs(term: Expr, across_lanes: bool) -> list[Sequence[Expr]]:
    """The factors of a float product, or of narrow integer products for a dot instruction."""
    if term.dtype in dtypes.FLOATS:
        return [term.args] if term.op == "mul" else []
    products = dot_matching.addends(term)
    if term.dtype != dtypes.int32 or not across_lanes or any(x.op != "mul" for x in products):
        return []
    pairs = [[y.args[0] if y.op == "cast" else y for y in x.args] for x in products]
    is_narrow = all(y.dtype.kind in "iu" and y.dtype.itemsize <= 2 for pair in pairs for y in pair)
    return [sorted(pair, key=lambda x: -x.dtype.itemsize) for pair in pairs] if is_narrow else []
