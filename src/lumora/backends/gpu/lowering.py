"""Lowers a GPU's tile program to the loops of one thread.

This file orders the stages, inserts barriers where threads depend on one another, and pipelines
the copies of block loops. `stage_lowering.py` emits each stage.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from lumora.backends.gpu import mma_lowering, placement
from lumora.backends.gpu.layouts import ThreadLayout
from lumora.backends.gpu.points import ThreadPoint, only_if
from lumora.backends.gpu.program import GpuProgram
from lumora.backends.gpu.stage_lowering import StageLowering, emit_asynchronous_copy
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.loops import For, Kernel
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, loads, stages
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph.index import Index, Var


def lower(program: GpuProgram) -> Kernel:
    program.verify()
    thread = _ThreadLowering(program)
    thread.emit_steps(program.body)
    if thread.hazards:  # The next tile uses the same memory.
        thread.barrier()
    offsets, ends = {}, {"shared": 0, "local": 0}
    # Swizzled buffers need the strictest alignment, so they come first.
    for buffer in sorted(program.storage.values(), key=lambda x: x.scope != "swizzled"):
        if buffer.scope != "register":
            memory = "local" if buffer.scope == "local" else "shared"
            offsets[buffer] = ends[memory]
            ends[memory] += placement.aligned_bytes(buffer)
    fields = program.buffers, program.sizes, program.grid, offsets, ends["local"], thread.out.body
    return Kernel(*fields, shared_bytes=ends["shared"], resident=program.resident)


class _ThreadLowering:
    def __init__(self, program: GpuProgram) -> None:
        self.program, self.out = program, Emitter()
        # Each `read`, `write` and asynchronous `copy` of a shared buffer since the last barrier.
        self.hazards = frozenset[tuple[str, Buffer]]()

    def _start(self, stage: Stage, block: Mapping[Var, Index]) -> ThreadPoint:
        return ThreadPoint(self.out, self.program, self.program.layouts[stage], block)

    def barrier(self) -> None:
        if any(kind == "copy" for kind, _ in self.hazards):
            self.out.call("await_copies", 0)
        if any(buffer.scope == "swizzled" for buffer in self.program.storage.values()):
            self.out.call("publish_to_products")
        self.out.call("barrier")
        self.hazards = frozenset()

    def _hazards(self, kind: str, buffers: Iterable[Buffer]) -> set[tuple[str, Buffer]]:
        stored = map(self.program.stored, buffers)
        return {(kind, x) for x in stored if x.scope in ("shared", "swizzled", "local")}

    def _synchronise(self, read: list[Buffer], written: list[Buffer]) -> None:
        """Notes these accesses, after a barrier if they conflict with another thread's."""
        if self.hazards & (self._hazards("write", read + written) | self._hazards("read", written)):
            self.barrier()
        self.hazards |= self._hazards("read", read) | self._hazards("write", written)

    def emit_steps(self, steps: Sequence[Step], overlaps: bool = False) -> None:
        # Asynchronous copies start first, so that they overlap the stages before their readers.
        for step in sorted(steps, key=lambda step: step not in self.program.asynchronous):
            if isinstance(step, BlockLoop):
                self._emit_loop(step)
            elif isinstance(step, Conditional):
                self._synchronise([x.attr.buffer for x in loads(step.condition)], [])
                before, scalar = self.hazards, ThreadPoint(self.out, self.program, ThreadLayout({}))
                with only_if(self.out, scalar.expr(step.condition)):
                    self.emit_steps(step.body)
                self.hazards |= before  # A barrier inside the branch may not have run.
            elif step.target.buffer not in self.program.rings:
                self._emit_stage(step, overlaps)

    def _emit_stage(self, stage: Stage, overlaps: bool) -> None:
        read = [x.attr.buffer for x in loads(stage.value, stage.initial or stage.value)]
        partials = [self.program.partials[stage]] if stage in self.program.partials else []
        self._synchronise(read, [stage.target.buffer, *partials])
        with self.out.scope():
            if stage in self.program.asynchronous:
                emit_asynchronous_copy(stage, self._start(stage, {}))
                self.out.call("commit_copies")
                self.hazards |= self._hazards("copy", [stage.target.buffer])
            else:
                StageLowering(stage, self._start(stage, {}), self.barrier).emit(overlaps)
        if partials:  # The stage had a barrier of its own, and made these accesses after it.
            self._synchronise([*read, *partials], [stage.target.buffer])

    def _emit_loop(self, loop: BlockLoop) -> None:
        if copies := [*self._ring_copies(loop.body, ex.TRUE)]:
            self._emit_pipeline(loop, copies)
            return
        before, inner = self.hazards, [stage for stage, _ in stages(loop.body)]
        written = [stage.target.buffer for stage in inner]
        written += [buffer for stage, buffer in self.program.partials.items() if stage in inner]
        with self.out.inside(For(loop.block, loop.count, [], 1)):
            self.emit_steps(loop.body)
            # The next iteration will write these buffers again.
            if self.hazards & (self._hazards("read", written) | self._hazards("write", written)):
                self.barrier()
        self.hazards |= before

    def _ring_copies(self, steps: Sequence[Step], test: Expr) -> Iterator[tuple[Stage, Expr]]:
        """The copies into ring buffers, each under those of its conditions that need no data."""
        for step in steps:
            if isinstance(step, Conditional):
                known = test if loads(step.condition) else ex.all_of([test, step.condition])
                yield from self._ring_copies(step.body, known)
            elif isinstance(step, Stage) and step.target.buffer in self.program.rings:
                yield step, test

    def _emit_pipeline(self, loop: BlockLoop, copies: list[tuple[Stage, Expr]]) -> None:
        """Each iteration waits for its own block, and starts the copy of a later one."""
        out, buffers = self.out, [stage.target.buffer for stage, _ in copies]
        overlapping = self._overlapping_totals(loop)
        # A product that is still running keeps its slot, so the copies run one block less ahead.
        ahead = self.program.rings[buffers[0]].depth - (2 if overlapping else 1)

        def prefetch(block: Index) -> None:
            for stage, is_needed in copies:
                exists = ex.is_nonnegative(loop.count - 1 - block)
                with only_if(out, exists, ex.substitute(is_needed, {loop.block: block})):
                    emit_asynchronous_copy(stage, self._start(stage, {loop.block: block}))
            out.call("commit_copies")

        self._synchronise([], buffers)
        with out.loop(ahead, 1) as block:
            prefetch(block)
        mma_lowering.fence_registers(out, *overlapping)
        before, self.hazards = self.hazards | self._hazards("copy", buffers), frozenset()
        with out.inside(For(loop.block, loop.count, [], 1)):
            out.call("await_copies", ahead - 1)
            self.barrier()
            prefetch(loop.block.index + ahead)
            self.emit_steps(loop.body, bool(overlapping))
        if overlapping:
            out.call("await_products", 0)
        mma_lowering.fence_registers(out, *overlapping)
        self.hazards |= before

    def _overlapping_totals(self, loop: BlockLoop) -> list[Buffer]:
        """The loop's totals, if it only multiplies ring buffers: then no iteration awaits them."""
        rest = [x for x, _ in stages(loop.body) if x.target.buffer not in self.program.rings]
        if all(isinstance(step, Stage) for step in loop.body) and all(map(self._can_overlap, rest)):
            return [self.program.stored(stage.target.buffer) for stage in rest]
        return []

    def _can_overlap(self, stage: Stage) -> bool:
        """Whether a group of warps accumulates it in place, from rings that have a spare slot."""
        program, matmul = self.program, self.program.matmuls.get(stage.name)
        if not matmul or matmul.mma.warps == 1 or stage.initial is not ex.load(stage.target):
            return False
        rings = (x.op == "load" and program.rings.get(x.attr.buffer) for x in matmul.operands[:2])
        in_registers = program.stored(stage.target.buffer).scope == "register"
        return in_registers and all(ring and ring.depth > 2 for ring in rings)
