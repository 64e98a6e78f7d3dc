"""Lowers a tile program to the code of its producer warp: the same loops, with only the copies."""

from collections.abc import Sequence

from lumora.backends.gpu.points import only_if
from lumora.backends.gpu.program import GpuProgram, RowTransfer, TensorTransfer, ring_bytes
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.loops import For, Place, Producer, Reg
from lumora.compiler.ir.tiles import BlockLoop, Conditional, Step, stages
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph.index import Index


def lower_producer(program: GpuProgram) -> Producer | None:
    if not program.transfers:
        return None
    maps, lowering = Emitter(), _ProducerLowering(program)
    for number, tensor in enumerate(lowering.tensors.values()):
        start, sizes = Place(tensor.source, 0), _integers(maps, *tensor.sizes)
        maps.call("describe", number, tensor.rows, args=(start, *sizes))
    lowering.emit(program.body)
    buffers = tuple(map(program.stored, program.transfers))
    copies_results = any(x.source.scope != "weight" for x in program.transfers.values())
    return Producer(maps.body, lowering.out.body, buffers, program.ring_bytes, copies_results)


class _ProducerLowering:
    def __init__(self, program: GpuProgram) -> None:
        self.transfers, self.out = program.transfers, Emitter()
        self.tensors = {k: x for k, x in self.transfers.items() if isinstance(x, TensorTransfer)}

    def emit(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if not any(stage.target.buffer in self.transfers for stage, _ in stages((step,))):
                continue
            if isinstance(step, BlockLoop):
                with self.out.inside(For(step.block, step.count, [], 1, step.first)):
                    self.emit(step.body)
            elif isinstance(step, Conditional):
                with only_if(self.out, step.condition):
                    self.emit(step.body)
            else:
                self._copy(step.target.buffer)

    def _copy(self, buffer: Buffer) -> None:
        out, x = self.out, self.transfers[buffer]
        if isinstance(x, RowTransfer):
            start, sizes = Place(x.source, x.offset), _integers(out, x.rows, x.length, x.stride)
            out.call(x.instruction.name, ring_bytes(buffer), x.pitch, args=(start, *sizes))
        else:
            constants = [*self.tensors].index(buffer), x.rows, x.panels
            out.call(x.instruction.name, *constants, args=_integers(out, *x.corner))


def _integers(out: Emitter, *values: Index) -> tuple[Reg, ...]:
    return tuple(out.value(ex.integer(x), 1) for x in values)
