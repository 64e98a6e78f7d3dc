"""A tile program for a GPU: each stage has its threads, and each local buffer its memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeAlias

from lumora.backends.gpu import hardware, tensor_cores
from lumora.backends.gpu.layouts import ThreadLayout
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.expr import Axis
from lumora.compiler.ir.tiles import Stage, TileProgram, stages
from lumora.graph import index as ix

# The largest relative error of one tensor-core instruction on terms of one sign (docs/gpu.md). An
# A100 is the worst. It takes two steps, and each truncates eight terms by under 2^-24 apiece and
# their sum by under 2^-23.
MMA_ERROR = 2 * (8 * 2.0**-24 + 2.0**-23)


class RingBuffer(NamedTuple):
    """A buffer with a slot for each of `depth` iterations of a block loop, filled ahead."""

    block: ix.Var
    depth: int


class RowTransfer(NamedTuple):
    """A bulk copy of `rows` rows of `length` elements each.

    They start at `offset` and are `stride` apart in `source`, and `pitch` apart in shared memory.
    """

    instruction: hardware.BulkCopy
    source: Buffer
    offset: ix.Index
    rows: ix.Index
    length: ix.Index
    stride: ix.Index
    pitch: int


class TensorTransfer(NamedTuple):
    """A bulk copy of the box that starts at `corner`, into swizzled panels.

    `sizes` views `source` as four dimensions, innermost first: the columns, the axes between
    columns and rows, the rows, and the axes before the rows.
    """

    instruction: hardware.BulkCopy
    source: Buffer
    sizes: Sequence[ix.Index]
    corner: Sequence[ix.Index]
    rows: int
    panels: int


Transfer: TypeAlias = RowTransfer | TensorTransfer


def ring_bytes(buffer: Buffer) -> int:
    """The room that one transfer takes in the ring. Each starts on a period of the swizzle."""
    return buffer.nbytes + -buffer.nbytes % hardware.SWIZZLE_BYTES


class PingPong(NamedTuple):
    """Two warpgroups take turns at the stages between the products `after` and `until`."""

    block: ix.Var
    after: str
    until: str


@dataclass(frozen=True)
class GpuProgram(TileProgram):
    """`storage` maps each local buffer to the buffer that really holds it, whose scope is one of:

    - `register`: each thread has the points that the layouts give it.
    - `shared`, or `swizzled` for shared memory in the layout that warpgroups read.
    - `local`: device memory, when the others are full.
    """

    layouts: Mapping[Stage, ThreadLayout]
    storage: Mapping[Buffer, Buffer]
    partials: Mapping[Stage, Buffer]  # Where warps exchange the partial results of a reduction.
    matmuls: Mapping[str, tensor_cores.TensorCoreMatmul]  # By the name of their stages.
    padded: Mapping[Buffer, Mapping[Axis, int]]  # The lengths of the copies for tensor cores.
    asynchronous: frozenset[Stage]  # The copies that run while the threads go on.
    rings: Mapping[Buffer, RingBuffer]
    transfers: Mapping[Buffer, Transfer]  # What a producer warp copies. Those have no layouts.
    ring_bytes: int  # The shared memory that the transfers need.
    ping_pong: PingPong | None
    stored_by_row: frozenset[Stage]  # Epilogues that finish each row before they load the next.
    unmasked: frozenset[Stage]  # Maps with a second copy of their code, for blocks with no mask.
    tile_loop: ix.Var | None  # The variable of the loop over tiles, if there is one.
    registers: int  # An estimate, for each thread.
    multiprocessors: int  # How many of the device's this kernel can count on.
    resident: int  # Thread blocks on one multiprocessor.
    threads: int  # The workers that compute a tile. Any others wait for its end.
    warp: int
    has_fma: bool

    def stored(self, buffer: Buffer) -> Buffer:
        return self.storage.get(buffer, buffer)

    def reduction_masks(self, stage: Stage) -> tuple[int, int]:
        """The bits of a thread's number that a reduction spans: within a warp, and across warps."""
        mask = 0 if stage.name in self.matmuls else self.layouts[stage].thread_mask(stage.reduced)
        return mask % self.warp, mask & (hardware.THREADS - self.warp)

    @property
    def truncation(self) -> float:
        """Tensor cores round each step of a sum towards zero, so those errors do not cancel."""
        terms = 0
        for stage, loops in (pair for pair in stages(self.body) if pair[0].name in self.matmuls):
            blocks = prod(ix.high(loop.count) for loop in loops)
            terms += blocks * self.layouts[stage].span(stage.reduced[0])
        return terms / tensor_cores.MMA_SIZE * MMA_ERROR

    @property
    def placement(self) -> list[str]:
        """Each stage's memory and threads, as lines for a report."""
        lines = [f"{self.resident} blocks to a multiprocessor, and threads:"]
        for stage, _ in stages(self.body):
            matmul, buffer = self.matmuls.get(stage.name), self.stored(stage.target.buffer)
            how = matmul.mma.name if matmul else "async" if stage in self.asynchronous else ""
            where = f"{buffer.name} {buffer.scope}{list(buffer.shape)}"
            if transfer := self.transfers.get(stage.target.buffer):
                lines.append(f"  {where}: the producer's {transfer.instruction.name}")
            else:
                lines.append(f"  {where}: {self.layouts[stage]} {how}")
        return lines
