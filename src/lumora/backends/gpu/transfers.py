"""Finds the operands that a producer warp can bring into shared memory with bulk copies.

They are the copies that tensor cores read, and weights that a tile reads straight from device
memory. Each becomes a transfer through the ring in `cuda/ring.h`: the workers receive it before its
first reader, and release it after its last. The ring is first in, first out, so a transfer cannot
be held across a loop. All of its readers must lie in one run of stages.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby
from math import prod

from lumora.backends.gpu import hardware
from lumora.backends.gpu.hardware import VECTOR_BYTES
from lumora.backends.gpu.layouts import alignment
from lumora.backends.gpu.program import RowTransfer, TensorTransfer, Transfer, ring_bytes
from lumora.backends.gpu.tensor_cores import SWIZZLE_WIDTH
from lumora.backends.gpu.tiler import GpuTileBuilder
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import Conditional, Stage, Step, TileProgram, loads, stages
from lumora.graph import index as ix
from lumora.graph.index import Index

_MAX_COORDINATE = 2**31  # A box's origin is in 32-bit integers.


def plan_transfers(program: TileProgram, builder: GpuTileBuilder) -> TileProgram:
    """Fills `builder.transfers` and `builder.ring_bytes`. Weights get a copying stage each."""
    if not builder.has_producer:
        return program
    return replace(program, body=_TransferPlanner(program, builder).plan(program.body))


class _TransferPlanner:
    def __init__(self, program: TileProgram, builder: GpuTileBuilder) -> None:
        self.builder = builder
        by_swizzle = {x.is_swizzled: x for x in builder.gpu.bulk_copies}
        self.tensor_copy, self.row_copy = by_swizzle.get(True), by_swizzle.get(False)
        all_stages = [stage for stage, _ in stages(program.body)]
        self.uses = _uses(all_stages)
        self.written = {stage.target.buffer for stage in all_stages}
        self.depths = {matmul.operands.depth for matmul in builder.matmuls.values()}

    def plan(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        planned: list[Step] = []
        for is_stage, group in groupby(steps, lambda step: isinstance(step, Stage)):
            if is_stage:
                planned += self._plan_run([x for x in group if isinstance(x, Stage)])
                continue
            for step in (x for x in group if not isinstance(x, Stage)):
                # The producer cannot follow a branch on data.
                is_opaque = isinstance(step, Conditional) and loads(step.condition)
                planned.append(step if is_opaque else replace(step, body=self.plan(step.body)))
        return tuple(planned)

    def _plan_run(self, run: list[Stage]) -> list[Stage]:
        """All of a run's candidates become transfers if the ring has room for them, or none."""
        builder, uses = self.builder, _uses(run)
        transfers: dict[Buffer, Transfer] = {}
        planned: list[Stage] = []
        streamed: dict[Access, Expr] = {}
        for stage in run:
            to = stage.target.buffer
            if to.panel and to in builder.padded:
                if uses[to] == self.uses[to] and (tensor := self._tensor_transfer(stage)):
                    transfers[to] = tensor
            elif stage.value.op != "load" or to not in builder.copies:
                stage = self._stream_weights(stage, streamed, transfers, planned)
            planned.append(stage)
        needed = self._bytes_held(planned, transfers)
        fixed = sum(ring_bytes(x) for x in builder.padded if x not in transfers)
        fits = needed + max(fixed, hardware.UNBORROWED_BYTES) <= builder.gpu.shared_bytes
        if not fits or len(transfers) > hardware.MAX_HELD_TRANSFERS:
            return run
        builder.transfers |= transfers
        builder.ring_bytes = max(builder.ring_bytes, needed)
        return planned

    def _bytes_held(self, run: list[Stage], transfers: dict[Buffer, Transfer]) -> int:
        """The room that `run` needs in the ring.

        The ring frees its oldest transfer first, and wastes up to one transfer where it wraps.
        """
        sizes = {buffer: ring_bytes(buffer) for buffer in transfers}
        builder = self.builder
        if all(x.name in builder.matmuls or x.target.buffer in builder.padded for x in run):
            # These products may run on while the next iteration's operands are received.
            return 2 * sum(sizes.values()) + max(sizes.values(), default=0)
        last_use = {x.buffer: i for i, stage in enumerate(run) for x in stage.accesses}
        held, most = list[Buffer](), 0
        for i, stage in enumerate(run):
            held += [stage.target.buffer] if stage.target.buffer in transfers else []
            most = max(most, sum(sizes[buffer] for buffer in held))
            while held and last_use[held[0]] <= i:
                held.pop(0)
        return most + max(sizes.values(), default=0)

    def _is_plain(self, x: Expr) -> bool:
        """Whether it loads from a dense operand, at a position that needs no data."""
        if x.op != "load" or x.parts or x.attr.guarded:
            return False
        return not x.attr.buffer.panel and x.attr.buffer not in self.written

    def _tensor_transfer(self, copy: Stage) -> TensorTransfer | None:
        """A box of rows by columns, of which the columns are adjacent in memory."""
        instruction = self.tensor_copy
        if not instruction or not self._is_plain(copy.value):
            return None
        (source, at, _), (rows, columns) = copy.value.attr, copy.axes
        lengths = self.builder.padded[copy.target.buffer]
        d = next((d for d, i in enumerate(at[:-1]) if rows in ix.free(i)), None)
        if d is None or lengths[rows] > instruction.max_rows:
            return None
        origin = [*at[:d], at[d] - rows.index, *at[d + 1 : -1], at[-1] - columns.index]
        if any(isinstance(var, Axis) for i in origin for var in ix.free(i)):
            return None
        # Only the tensor's own edge is filled with zeros, which the padding of a sum needs.
        for axis, position in ((rows, d), (columns, -1)):
            rest = source.shape[position] - origin[position]
            is_filled = axis.extent in (lengths[axis], rest, ix.least(lengths[axis], rest))
            if axis in self.depths and not is_filled:
                return None
        parts = slice(-1, None), slice(d + 1, -1), slice(d, d + 1), slice(d)
        sizes = [ix.count(source.shape[part]) for part in parts]
        corner = [source._replace(shape=source.shape[x]).offset((*origin[x],)) for x in parts]
        if not all(ix.low(n) > 0 and ix.high(n) < _MAX_COORDINATE for n in sizes):
            return None
        if not _are_whole_vectors(source, sizes[0], corner[0]):
            return None
        panels = ix.high(ix.ceil_div(lengths[columns], SWIZZLE_WIDTH))
        return TensorTransfer(instruction, source, sizes, corner, lengths[rows], panels)

    def _stream_weights(
        self,
        stage: Stage,
        streamed: dict[Access, Expr],
        transfers: dict[Buffer, Transfer],
        planned: list[Stage],
    ) -> Stage:
        """`stage`, reading its weights from transfers. Their copies are added to `planned`."""

        def stream(x: Expr) -> Expr | None:
            if x.op != "load":
                return None
            if x.attr not in streamed and (found := self._row_transfer(x)):
                copy, within, transfers[copy.target.buffer] = found
                planned.append(copy)
                streamed[x.attr] = ex.load(within)
            return streamed.get(x.attr, x)

        return replace(stage, value=ex.replace_outermost(stage.value, stream))

    def _row_transfer(self, x: Expr) -> tuple[Stage, Access, RowTransfer] | None:
        """The copy of the box around a stage's loads of a weight, and those loads within it."""
        instruction = self.row_copy
        if not instruction or not self._is_plain(x) or x.attr.buffer.scope != "weight":
            return None
        source, at, _ = x.attr
        starts = [_least_value(i) for i in at]
        within = [i - start for i, start in zip(at, starts, strict=True)]
        box = [ix.high(i) + 1 for i in within]
        rests = [size - start for size, start in zip(source.shape, starts, strict=True)]
        if any(ix.low(start) < 0 for start in starts) or any(ix.low(n) < 1 for n in rests):
            return None
        nbytes = prod(box) * source.dtype.itemsize
        if not self.builder.policy.streams(ex.volume(ex.axes_of(x)) / prod(box), nbytes):
            return None
        if not self.builder.choose(f"{source.name} streamed", self.builder.policy.stream_options()):
            return None
        extents = [ix.least(n, rest) for n, rest in zip(box, rests, strict=True)]
        # A contiguous row spans the trailing dimensions that are copied whole, and one more.
        # Of the dimensions before those, only one may be longer than 1.
        cut = max((d for d, n in enumerate(extents) if n != source.shape[d]), default=0)
        rows = [d for d in range(cut) if box[d] > 1]
        if len(rows) > 1 or prod(box[:cut]) > instruction.max_rows:
            return None
        offset, length = source.offset((*starts,)), ix.count(extents[cut:])
        stride = ix.count(source.shape[rows[0] + 1 :]) if rows else 0
        if not _are_whole_vectors(source, offset, length, stride, prod(box[cut:])):
            return None
        name = self.builder.new_name("weights")
        axes = tuple(Axis(f"{name}_{d}", n) for d, n in enumerate(extents))
        local, indices = Buffer(name, source.dtype, (*box,), "local"), [a.index for a in axes]
        whole = Access(source, tuple(a + b for a, b in zip(starts, indices, strict=True)))
        copy = Stage(Access(local, (*indices,)), ex.load(whole), axes)
        row_count, pitch = ix.count(extents[:cut]), prod(box[cut:])
        transfer = RowTransfer(instruction, source, offset, row_count, length, stride, pitch)
        return copy, Access(local, (*within,)), transfer


def _uses(run: list[Stage]) -> Counter[Buffer]:
    return Counter(access.buffer for stage in run for access in stage.accesses)


def _least_value(position: Index) -> Index:
    """A lower bound on `position` over a stage's axes, in terms of the other variables."""
    terms, _ = ix.parts(position)
    varying = ix.linear((t for t in terms if any(isinstance(v, Axis) for v in t[0].free)), 0)
    return position - varying + ix.low(varying)


def _are_whole_vectors(source: Buffer, *counts: Index) -> bool:
    return all(alignment(n) * source.dtype.itemsize % VECTOR_BYTES == 0 for n in counts)
