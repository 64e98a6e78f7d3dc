"""Lowers a GPU's tile program to the loops of one thread.

This file orders the stages, inserts barriers where threads depend on one another, and pipelines
the copies of block loops. `stage_lowering.py` emits each stage.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from lumora.backends.gpu import mma_lowering, placement
from lumora.backends.gpu.emitter import ThreadEmitter
from lumora.backends.gpu.hardware import THREADS
from lumora.backends.gpu.layouts import THREAD, ThreadLayout
from lumora.backends.gpu.points import ThreadPoint, only_if
from lumora.backends.gpu.producer_lowering import lower_producer
from lumora.backends.gpu.program import GpuProgram, TensorTransfer
from lumora.backends.gpu.stage_lowering import StageLowering, emit_asynchronous_copy
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.loops import For, Kernel
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Stage, Step, loads, stages
from lumora.graph.index import Index, Var


def lower(program: GpuProgram) -> Kernel:
    program.verify()
    thread = _ThreadLowering(program)
    with only_if(thread.out, ex.is_nonnegative(program.threads - 1 - THREAD.index)):
        thread.emit_steps(program.body)
        if thread.hazards:  # The next tile reuses the same memory.
            thread.barrier()
    if program.threads < THREADS:  # The idle threads might reuse it too, in another kernel.
        thread.out.call("barrier")
    offsets, ends = {}, {"shared": 0, "local": 0}
    # Swizzled buffers need the strictest alignment, so they come first.
    placed = [x for buffer, x in program.storage.items() if buffer not in program.transfers]
    for buffer in sorted(placed, key=lambda x: x.scope != "swizzled"):
        if buffer.scope != "register":
            memory = "local" if buffer.scope == "local" else "shared"
            offsets[buffer] = ends[memory]
            ends[memory] += placement.aligned_bytes(buffer)
    fields = program.buffers, program.sizes, program.grid, offsets, ends["local"], thread.out.body
    return Kernel(*fields, ends["shared"], program.resident, lower_producer(program))


def _received_early(steps: Sequence[Step], program: GpuProgram) -> list[Step]:
    """Moves the wait for a product's operands up to just after the previous product.

    The assembler schedules nothing across a wait, so a later wait would split the work between
    the products in two.
    """

    def is_between_products(step: Step) -> bool:
        if not isinstance(step, Stage) or step.name in program.matmuls:
            return False
        return not any(x.buffer in program.transfers for x in step.accesses)

    ordered: list[Step] = []
    for step in steps:
        at = len(ordered)
        transfer = isinstance(step, Stage) and program.transfers.get(step.target.buffer)
        while isinstance(transfer, TensorTransfer) and at and is_between_products(ordered[at - 1]):
            at -= 1
        ordered.insert(at or len(ordered), step)
    return ordered


class _ThreadLowering:
    def __init__(self, program: GpuProgram) -> None:
        self.program, self.out = program, ThreadEmitter(program.has_fma)
        # Each `read`, `write` and asynchronous `copy` of a shared buffer since the last barrier.
        self.hazards = frozenset[tuple[str, Buffer]]()

    def _start(self, stage: Stage, block: Mapping[Var, Index]) -> ThreadPoint:
        return ThreadPoint(self.out, self.program, self.program.layouts[stage], block)

    def barrier(self) -> None:
        if any(kind == "copy" for kind, _ in self.hazards):
            self.out.call("await_copies", 0)
        if any(x.panel and x not in self.program.transfers for x in self.program.storage):
            self.out.call("publish_to_products")
        if self.program.threads < THREADS:
            self.out.call("barrier_among", self.program.threads)
        else:
            self.out.call("barrier")
        self.hazards = frozenset()

    def _hazards(self, kind: str, buffers: Iterable[Buffer]) -> set[tuple[str, Buffer]]:
        stored = (self.program.stored(x) for x in buffers if x not in self.program.transfers)
        return {(kind, x) for x in stored if x.scope in ("shared", "swizzled", "local")}

    def _synchronise(self, read: list[Buffer], written: list[Buffer]) -> None:
        """Records these accesses. Emits a barrier first if they could race with earlier ones."""
        if self.hazards & (self._hazards("write", read + written) | self._hazards("read", written)):
            self.barrier()
        self.hazards |= self._hazards("read", read) | self._hazards("write", written)

    def emit_steps(self, steps: Sequence[Step], overlaps: bool = False) -> None:
        # Asynchronous copies start first, so that they overlap the stages before their readers.
        program = self.program
        last_readers = {
            x.buffer: step
            for step in steps
            if isinstance(step, Stage)
            for x in step.accesses
            if x.buffer in program.transfers
        }
        ordered = sorted(steps, key=lambda step: step not in program.asynchronous)
        for step in _received_early(ordered, program):
            if isinstance(step, BlockLoop):
                self._emit_loop(step)
            elif isinstance(step, Conditional):
                self._synchronise([x.attr.buffer for x in loads(step.condition)], [])
                before, scalar = self.hazards, ThreadPoint(self.out, self.program, ThreadLayout({}))
                with only_if(self.out, scalar.expr(step.condition)):
                    self.emit_steps(step.body)
                self.hazards |= before  # A barrier inside the branch may not have run.
            elif step.target.buffer in program.transfers:
                self.out.call("receive", args=(program.stored(step.target.buffer),))
            elif step.target.buffer not in program.rings:
                self._emit_stage(step, overlaps)
                finished = [buffer for buffer, reader in last_readers.items() if reader is step]
                self._release(finished, overlaps)

    def _release(self, transferred: Iterable[Buffer], overlaps: bool) -> None:
        for stored in map(self.program.stored, transferred):
            if overlaps:
                self.out.call("release_previous", args=(stored,))
            else:
                self.out.call("release", stored.scope != "swizzled", args=(stored,))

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
        out, program, inner = self.out, self.program, [stage for stage, _ in stages(loop.body)]
        written = [stage.target.buffer for stage in inner]
        written += [buffer for stage, buffer in program.partials.items() if stage in inner]
        # A barrier for what was written before the loop is needed only once.
        self._synchronise(
            [x.buffer for y in inner for x in y.accesses if x.buffer not in written], []
        )
        before, overlapping = self.hazards, self._overlapping_totals(loop)
        takes_turns = program.ping_pong and program.ping_pong.block == loop.block
        mma_lowering.fence_registers(out, *overlapping)
        if takes_turns:
            out.call("begin_turns")
        with out.inside(For(loop.block, loop.count, [], 1, loop.first)):
            self.emit_steps(loop.body, bool(overlapping))
            # The next iteration will write these buffers again.
            if self.hazards & (self._hazards("read", written) | self._hazards("write", written)):
                self.barrier()
        if takes_turns:
            out.call("end_turns")
        self._finish_products(loop, overlapping)
        self.hazards |= before

    def _finish_products(self, loop: BlockLoop, overlapping: list[Buffer]) -> None:
        if overlapping:
            self.out.call("await_products", 0)
            mma_lowering.fence_registers(self.out, *overlapping)
            copied = (stage.target.buffer for stage, _ in stages(loop.body))
            self._release(filter(self.program.transfers.__contains__, copied), overlaps=False)

    def _ring_copies(self, steps: Sequence[Step], test: Expr) -> Iterator[tuple[Stage, Expr]]:
        """Each copy into a ring buffer, with its enclosing conditions that load no data."""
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
        self._finish_products(loop, overlapping)
        self.hazards |= before

    def _overlapping_totals(self, loop: BlockLoop) -> list[Buffer]:
        """The accumulators of a loop that only multiplies pipelined copies, and otherwise none.

        Such a loop need not wait for one iteration's products before it starts the next.
        """
        pipelined = {*self.program.rings, *self.program.transfers}
        rest = [x for x, _ in stages(loop.body) if x.target.buffer not in pipelined]
        if all(isinstance(step, Stage) for step in loop.body) and all(map(self._can_overlap, rest)):
            return [self.program.stored(stage.target.buffer) for stage in rest]
        return []

    def _can_overlap(self, stage: Stage) -> bool:
        """Whether a warpgroup accumulates `stage` in place, from copies with a spare slot."""
        program, matmul = self.program, self.program.matmuls.get(stage.name)
        if not matmul or matmul.mma.warps == 1 or stage.initial is not ex.load(stage.target):
            return False
        spare = {*program.transfers, *(x for x, ring in program.rings.items() if ring.depth > 2)}
        in_registers = program.stored(stage.target.buffer).scope == "register"
        return in_registers and all(
            x.op == "load" and x.attr.buffer in spare for x in matmul.operands[:2]
        )
