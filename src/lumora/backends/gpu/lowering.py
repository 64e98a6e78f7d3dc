"""A block's program becomes the loops of one thread, with barriers where threads must meet."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from lumora.backends.gpu.layouts import Layout
from lumora.backends.gpu.matrices import settle
from lumora.backends.gpu.placement import aligned_bytes
from lumora.backends.gpu.points import Point, every, only_if
from lumora.backends.gpu.program import BlockProgram
from lumora.backends.gpu.stages import StageLowering, emit_asynchronous_copy
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Buffer, Expr
from lumora.compiler.ir.loops import Call, For, Kernel
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, stages
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph.index import Index, Var


class Pending(NamedTuple):
    """What has happened to buffers that threads share, since they last met."""

    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()
    is_copying: bool = False

    def __or__(self, other: "Pending") -> "Pending":
        is_copying = self.is_copying or other.is_copying
        return Pending(self.read | other.read, self.written | other.written, is_copying)


def lower(program: BlockProgram) -> Kernel:
    program.verify()
    block = _Block(program)
    block.steps(program.body)
    if any(block.pending):  # The next tile uses the same memory.
        block.barrier()
    offsets, ends = {}, {"shared": 0, "local": 0}
    for home in sorted(program.homes.values(), key=lambda home: home.scope != "swizzled"):
        if home.scope != "register":
            memory = "local" if home.scope == "local" else "shared"
            offsets[home] = ends[memory]
            ends[memory] += aligned_bytes(home)
    fields = program.buffers, program.sizes, program.grid, offsets, ends["local"], block.out.body
    kernel = Kernel(*fields, ends["shared"], program.resident)
    kernel.verify()
    return kernel


class _Block:
    def __init__(self, program: BlockProgram) -> None:
        self.program, self.out, self.pending = program, Emitter(()), Pending()
        self.has_groups = any(home.scope == "swizzled" for home in program.homes.values())

    def call(self, name: str, *constants: int) -> None:
        self.out.body.append(Call(name, (), constants))

    def start(self, stage: Stage | None, given: Mapping[Var, Index] | None = None) -> Point:
        layout = self.program.layouts[stage] if stage else Layout({})
        return Point(self.out, self.program, layout, given or {})

    def barrier(self) -> None:
        if self.pending.is_copying:
            self.call("await_copies", 0)
        if self.has_groups:
            self.call("publish_to_products")
        self.call("barrier")
        self.pending = Pending()

    def common(self, buffers: Sequence[Buffer]) -> frozenset[Buffer]:
        """The homes of those that the block's threads share."""
        homes = (self.program.homes.get(buffer, buffer) for buffer in buffers)
        return frozenset(home for home in homes if home.scope in ("shared", "swizzled", "local"))

    def touch(self, read: Sequence[Buffer], written: Sequence[Buffer]) -> None:
        """Meet first, if another thread may still be using these buffers in another way."""
        reads, writes, before = self.common(read), self.common(written), self.pending
        if reads & before.written or writes & (before.read | before.written):
            self.barrier()
        self.pending |= Pending(reads, writes)

    def steps(self, steps: Sequence[Step], lags: bool = False) -> None:
        # Copies start first, so that they run beside the stages before their readers.
        for step in sorted(steps, key=lambda step: step not in self.program.asynchronous):
            if isinstance(step, Stage):
                self.stage(step, lags)
            elif isinstance(step, Conditional):
                self.touch([x.attr.buffer for x in ex.walk([step.condition]) if x.op == "load"], [])
                before = self.pending
                with only_if(self.out, self.start(None).expr(step.condition)):
                    self.steps(step.body)
                self.pending |= before
            else:
                self.sweep(step)

    def stage(self, stage: Stage, lags: bool) -> None:
        target = stage.target.buffer
        if target in self.program.rings:
            return
        read = [
            x.attr.buffer
            for x in ex.walk([stage.value, stage.initial or stage.value])
            if x.op == "load"
        ]
        exchange = [self.program.exchanges[stage]] if stage in self.program.exchanges else []
        self.touch(read, [target, *exchange])
        with self.out.loop(1):
            if stage in self.program.asynchronous:
                emit_asynchronous_copy(stage, self.start(stage))
                self.call("commit_copies")
                self.pending |= Pending(is_copying=True)
                return
            StageLowering(stage, self.start(stage), self.barrier).emit(lags)
        if exchange:  # Its barrier is behind it, but the stage went on.
            self.touch([*read, *exchange], [target])

    def sweep(self, sweep: BlockLoop) -> None:
        copies = list(self.ring_copies(sweep.body, []))
        if copies:
            self.pipeline(sweep, copies)
            return
        before = self.pending
        written = {self.program.homes.get(s.target.buffer) for s, _ in stages(sweep.body)}
        written |= {self.program.exchanges.get(s) for s, _ in stages(sweep.body)}
        with self.out.inside(For(sweep.block, sweep.count, [], 1)):
            self.steps(sweep.body)
            if written & (self.pending.read | self.pending.written):
                self.barrier()
        self.pending |= before

    def ring_copies(
        self, steps: Sequence[Step], conditions: list[Expr]
    ) -> Iterator[tuple[Stage, Expr]]:
        """Each with what can be known beforehand about whether its block is needed."""
        for step in steps:
            if isinstance(step, Conditional):
                is_known = all(x.op != "load" for x in ex.walk([step.condition]))
                yield from self.ring_copies(step.body, conditions + [step.condition] * is_known)
            elif isinstance(step, Stage) and step.target.buffer in self.program.rings:
                yield step, every(conditions)

    def pipeline(self, sweep: BlockLoop, copies: list[tuple[Stage, Expr]]) -> None:
        """Each turn waits for its own block, and starts the copies into the slot that is free."""
        buffers = [stage.target.buffer for stage, _ in copies]
        depth, lagging = self.program.rings[buffers[0]].depth, self.lagging(sweep)
        ahead = depth - 1 - bool(lagging)

        def fetch(block: Index) -> None:
            for stage, is_needed in copies:
                exists = ex.holds(sweep.count - 1 - block)
                with only_if(
                    self.out, every([exists, ex.substitute(is_needed, {sweep.block: block})])
                ):
                    emit_asynchronous_copy(stage, self.start(stage, {sweep.block: block}))
            self.call("commit_copies")

        self.touch([], buffers)
        with self.out.loop(ahead, 1) as block:
            fetch(block)
        for totals in lagging:
            settle(self.start(None), totals)
        before, self.pending = self.pending | Pending(is_copying=True), Pending()
        with self.out.inside(For(sweep.block, sweep.count, [], 1)):
            self.call("await_copies", ahead - 1)
            self.barrier()
            fetch(sweep.block.index + ahead)
            self.steps(sweep.body, bool(lagging))
        if lagging:
            self.call("await_products", 0)
        for totals in lagging:
            settle(self.start(None), totals)
        self.pending |= before

    def lagging(self, sweep: BlockLoop) -> list[Buffer]:
        """The totals of a sweep that only multiplies rings: no turn waits for its product."""
        rings, totals = self.program.rings, []
        for step in sweep.body:
            if isinstance(step, Stage) and step.target.buffer in rings:
                continue
            product = self.program.product(step) if isinstance(step, Stage) else None
            if not isinstance(step, Stage) or not product or product.mma.warps == 1:
                return []
            operands = [x.attr.buffer for x in product.factors[:2] if x.op == "load"]
            is_ringed = len(operands) == 2 and all(
                b in rings and rings[b].depth > 2 for b in operands
            )
            totals.append(self.program.homes[step.target.buffer])
            if (
                not is_ringed
                or step.initial is not ex.load(step.target)
                or totals[-1].scope != "register"
            ):
                return []
        return totals
