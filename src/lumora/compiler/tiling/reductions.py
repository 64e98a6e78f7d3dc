"""Turns the reductions of a tile into stages, and long ones into loops over blocks.

Each reduction becomes a stage that fills a local buffer. Reductions over the same axes that do not
depend on one another share one block loop, and the subexpressions that they have in common.

Online softmax is such a group: a maximum of scores, and sums of `exp(score - maximum)`. The true
maximum is known only after the last block, so the sums use the running maximum instead. In their
bodies `prev(score)` is its value before the current block, and `run(score)` its value after. When
it grows, what was summed so far is too large, so each sum has a second argument, the correction
factor `exp(prev - run)`, and each block does `total = total * factor + sum over the block`.
"""

from collections import Counter
from dataclasses import replace
from itertools import chain

from lumora.compiler.algebra.online import at_least, rescaled
from lumora.compiler.choices import Kind
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.dot_matching import needs_stage
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, access_at
from lumora.compiler.policy.interface import LoopNest
from lumora.compiler.tiling.builder import TileBuilder
from lumora.compiler.tiling.halos import store_windowed_reductions
from lumora.compiler.tiling.skipping import block_conditions
from lumora.graph import dtypes
from lumora.graph import index as ix


def emit_reductions(builder: TileBuilder, exprs: list[Expr]) -> list[Expr]:
    """Emits each reduction that the current scope can compute. Gives `exprs` with their loads."""
    while True:
        exprs = [ex.replace_outermost(x, builder.materialised.get) for x in exprs]
        ready, unfinished = [], set[Expr]()
        for x in ex.walk(exprs):
            if not unfinished.isdisjoint(x.args):
                unfinished.add(x)
            elif needs_stage(x, builder.target.dots) and ex.axes_of(x) <= {*builder.axes}:
                unfinished.add(x)
                ready.append(x)
        if not ready:
            return exprs
        _emit_group(builder, [x for x in ready if x.attr == ready[0].attr])


def _emit_group(builder: TileBuilder, group: list[Expr]) -> None:
    """Emits reductions over the same axes, of which the first is split into blocks."""
    axis, *rest = group[0].attr
    name, depth, max_size = builder.new_name("block"), len(builder.scopes), axis.high + 1
    if builder.max_block_terms:
        max_size = min(max_size, max(builder.max_block_terms // ex.volume(rest), 1))
    options = [min(size, max_size) for size in builder.policy.block_sizes(group)]
    size = builder.choose(f"{name} size", options, Kind.SIZE)
    block, count, inner = builder.split(axis, size, name, depth)
    reduced = (inner, *(builder.split(other, other.high + 1, name)[2] for other in rest))
    positions: dict[ix.Var, ix.Index] = {a: b.index for a, b in zip(rest, reduced[1:], strict=True)}
    positions[axis] = block.index * size + inner.index
    reused = {x: [builder.reuse_inner_sums(arg, axis) for arg in x.args] for x in group}
    args = {x: [ex.substitute(arg, positions) for arg in own] for x, own in reused.items()}
    if count == 1:
        _ReductionBlock(builder, reduced, positions[axis], None).emit(args)
        return
    # Each condition for running the block is nested in the one before, after the steps it needs.
    on_positions, on_data = block_conditions([(x.op, args[x][0]) for x in group], reduced)
    guards: list[tuple[Expr, list[Step]]] = [(condition, []) for condition in on_positions]
    for condition in on_data:
        builder.scopes.append([])
        is_needed = ex.compute("less", ex.const(0, dtypes.int32), builder.emit_any(condition))
        guards.append((is_needed, builder.scopes.pop()))
    builder.scopes.append([])
    _ReductionBlock(builder, reduced, positions[axis], ix.high(count)).emit(args)
    body = builder.scopes.pop()
    for condition, before in reversed(guards):
        body = [*before, Conditional(condition, tuple(body))]
    builder.scopes[-1].append(BlockLoop(block, count, tuple(body)))
    # What was stored for one block is not valid after the loop.
    stored = builder.materialised.items()
    builder.materialised = {x: load for x, load in stored if builder.depth(load) < depth}


class _ReductionBlock:
    """Emits the stages of one block. In a loop of up to `blocks`, they add to outer totals."""

    def __init__(
        self,
        builder: TileBuilder,
        reduced: tuple[Axis, ...],
        position: ix.Index,
        blocks: int | None,
    ) -> None:
        """`position` is along the whole of the first reduced axis."""
        self.builder, self.reduced, self.position = builder, reduced, position
        self.is_in_loop, self.max_blocks = blocks is not None, blocks or 1
        self.shared: set[Expr] = set()  # Common subexpressions, each stored when first needed.
        self.loads: dict[Expr, Expr] = {}  # For those, and for the running maxima.
        self.totals: list[Buffer] = []

    def emit(self, args: dict[Expr, list[Expr]]) -> None:
        """`args` has each reduction's body within the block, and its correction factor if any."""
        builder = self.builder
        # Inner reductions come first, then maxima, then the sums that use those maxima.
        bodies = [*chain(*args.values())]
        if builder.stores_halos:
            bodies = [
                store_windowed_reductions(builder, x, self.reduced, emit_reductions) for x in bodies
            ]
        resolved = iter(emit_reductions(builder, bodies))
        args = {x: [next(resolved) for _ in own] for x, own in args.items()}
        running = [x for x in ex.walk(chain(*args.values())) if x.op in ex.RUNNING]
        scores = [x.args[0] for x in running] + [args[x][0] for x in args if x.op == "max"]
        bodies = [*dict.fromkeys(scores), *(args[x][0] for x in args if x.op != "max")]
        self.shared = {*filter(builder.policy.is_worth_sharing, self._common(bodies))}
        maxima = {score: self._emit_maximum(score, running) for score in dict.fromkeys(scores)}
        for x, own in args.items():
            emit = self._emit_crossed if x in builder.crossed else self._emit_total
            builder.materialised[x] = maxima[own[0]] if x.op == "max" else emit(x, *own)
        if self.is_in_loop:  # From here on, totals are read after the loop.
            builder.depths |= dict.fromkeys(self.totals, len(builder.scopes) - 2)

    def _common(self, bodies: list[Expr]) -> list[Expr]:
        """The largest subexpressions that vary within the block, and that several bodies need."""
        readers = Counter(
            chain(*(ex.walk([x], into=lambda x: x.op not in ex.RUNNING) for x in bodies))
        )
        parents = [x for x in readers if x.op not in ex.RUNNING]
        largest = {*bodies, *(arg for x in parents for arg in x.args if readers[x] < readers[arg])}
        common = [x for x in parents if x in largest and readers[x] > 1]
        return [x for x in common if not x.free.isdisjoint(self.reduced) and not ex.reductions([x])]

    def _load_for(self, x: Expr) -> Expr | None:
        """A rewrite that replaces shared values and running maxima with loads."""
        if x in self.shared and x not in self.loads:
            operands = tuple(ex.replace_outermost(arg, self._load_for) for arg in x.args)
            self.loads[x] = self.builder.materialise(ex.with_args(x, operands))
        return self.loads.get(x)

    def _emit_maximum(self, score: Expr, running: list[Expr]) -> Expr:
        """Updates the maximum of `score`, and saves its value before (`prev`) and after (`run`)."""
        builder, stage = self.builder, self._stage("max", score)

        def save(op: str) -> None:
            for x in (x for x in running if x.op == op and x.args[0] is score):
                # The floor keeps `score - maximum` from being NaN while every score is -inf.
                value = at_least(ex.load(stage.target), x.args[1])
                to = builder.allocate(stage.axes, value.dtype, stage.registers.vector_axis)
                builder.emit_map(to, value, stage.axes)
                builder.depths[to.buffer], self.loads[x] = len(builder.scopes) - 1, ex.load(to)

        if self.is_in_loop:
            save("prev")
        self._emit_stage(stage)
        save("run")
        return ex.load(stage.target)

    def _emit_total(self, reduction: Expr, body: Expr, correction: Expr | None = None) -> Expr:
        """Updates a sum or a product. With a single block there is nothing to correct."""
        factor = None
        if correction and self.is_in_loop:
            factor = ex.replace_outermost(
                ex.replace_outermost(correction, self._load_for), self._store_factor
            )
        stage = self._stage(reduction.op, body, factor)
        self._emit_stage(stage)
        total, dtype = ex.load(stage.target), reduction.dtype
        return total if total.dtype == dtype else ex.compute("cast", total, dtype=dtype)

    def _emit_crossed(self, reduction: Expr, body: Expr, _: Expr | None = None) -> Expr:
        """Sums along the tile's axis and not the block's, into the block's part of the totals."""
        builder, body = self.builder, ex.replace_outermost(body, self._load_for)
        totals, whole, summed = builder.crossed[reduction]
        to = access_at(totals, {whole: self.position})
        axes = tuple(axis for axis in builder.local_axes(ex.load(to)))
        name, nest = builder.new_name("sum"), LoopNest(body, axes, (summed,), to)
        registers = builder.register_tile(name, nest)
        value = builder.copy_operands(name, "sum", nest, registers)
        stage = Stage(to, value, axes, registers, "sum", (summed,), ex.load(to), name=name)
        builder.scopes[-1].append(stage)
        return ex.const(0, reduction.dtype)  # The totals are complete only after the last tile.

    def _store_factor(self, x: Expr) -> Expr | None:
        """A rewrite that stores each factor of a product apart: together they could underflow."""
        return None if x.op == "mul" else self.builder.materialise(x)

    def _stage(self, kind: str, body: Expr, factor: Expr | None = None) -> Stage:
        """Schedules one reduction and allocates its total, which `factor` first corrects."""
        builder, body = self.builder, ex.replace_outermost(body, self._load_for)
        axes = tuple(a for a in builder.local_axes(body, factor or body) if a not in self.reduced)
        name, nest = builder.new_name(kind), LoopNest(body, axes, self.reduced)
        registers = builder.register_tile(name, nest)
        value, dtype = builder.copy_operands(name, kind, nest, registers), body.dtype
        may_widen = kind == "sum" and dtype == dtypes.float32 and not factor
        if may_widen and builder.needs_float64(nest._replace(value=value), self.max_blocks):
            dtype = dtypes.float64
        last_axis = axes[-1] if axes else None
        vector_axis = registers.vector_axis if registers.vector_axis in axes else last_axis
        to = builder.allocate(axes, dtype, vector_axis)
        initial = None
        if self.is_in_loop:
            initial = rescaled(ex.load(to), factor) if factor else ex.load(to)
        stage = Stage(to, value, axes, registers, kind, self.reduced, initial, name=name)
        return replace(stage, prefetched_operands=builder.prefetched_operands(name, nest, value))

    def _emit_stage(self, stage: Stage) -> None:
        builder, total = self.builder, stage.target.buffer
        if self.is_in_loop:  # The total is initialised before the loop.
            identity = ex.const(dtypes.identity(stage.kind, total.dtype), total.dtype)
            builder.emit_map(stage.target, identity, stage.axes, depth=-2)
        builder.scopes[-1].append(stage)
        builder.depths[total] = len(builder.scopes) - 1
        self.totals.append(total)
