"""What it takes to run one kernel by itself, kept with its plan so that a report can time it."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from lumora.compiler.backend import Backend
from lumora.compiler.compilation import TiledRegion
from lumora.compiler.executable import Executable
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Buffer
from lumora.compiler.ir.region import Region
from lumora.graph import index as ix
from lumora.graph.index import Sizes


class Operand(NamedTuple):
    dtype: str
    nbytes: int
    cold_bytes: int = 0  # How many of them come from main memory, as large weights do.
    limit: int = 0  # If set, its values are indices, which must be below this.


class Phase(NamedTuple):
    source_length: int  # The phases' sources follow each other in `KernelReport.source`.
    operands: Sequence[int]  # Positions in `Harness.operands`.
    sizes: Sequence[int]
    written: Sequence[int]


class Harness(NamedTuple):
    """A kernel's device, operands and phases, as plain data that the cache stores as JSON."""

    device: str
    threads: int
    scratch_bytes: int
    operands: Sequence[Operand]
    phases: Sequence[Phase]

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Harness":
        device, threads, scratch_bytes, operands, phases = fields
        operands, phases = [Operand(*x) for x in operands], [Phase(*x) for x in phases]
        return cls(device, threads, scratch_bytes, operands, phases)

    @property
    def cold_bytes(self) -> int:
        return sum(operand.cold_bytes for operand in self.operands)

    def sources(self, joined: str) -> list[str]:
        sources = []
        for phase in self.phases:
            sources.append(joined[: phase.source_length])
            joined = joined[phase.source_length + 1 :]
        return sources


def harness_for(
    backend: Backend,
    executable: Executable,
    tiled: TiledRegion,
    sources: list[str],
    sizes: Sizes,
    cold_bytes: dict[Buffer, int],
) -> Harness:
    """`sources` are those of the phases of `tiled`, which is a part of `executable`."""
    buffers = list(dict.fromkeys(x for part in tiled.parts for x in part.buffers))
    limits, operands, phases = _index_limits(tiled.region, sizes), [], []
    for x in buffers:
        nbytes = prod(ix.concrete(x.stored_shape, sizes)) * x.dtype.itemsize
        operands.append(Operand(x.dtype.name, nbytes, cold_bytes.get(x, 0), limits.get(x, 0)))
    for part, source in zip(tiled.parts, sources, strict=True):
        written = [part.buffers.index(target.buffer) for target in part.targets]
        positions = [buffers.index(x) for x in part.buffers]
        phases.append(Phase(len(source), positions, [sizes[x] for x in part.sizes], written))
    return Harness(backend.name, backend.threads, executable.scratch_bytes, operands, phases)


def _index_limits(region: Region, sizes: Sizes) -> dict[Buffer, int]:
    """A bound for each buffer that holds indices, or 1 if indices are computed from it."""
    limits: dict[Buffer, int] = {}
    indices = (index for x in region.exprs if len(x.parts) > len(x.args) for index in x.indices)
    for atom in {x for index in indices for x in ix.atoms(index) if isinstance(x, ex.LoadedIndex)}:
        value = atom.value.args[0] if atom.value.op == "cast" else atom.value
        limit = max(ix.concrete((atom.extent,), sizes)[0], 1) if value.op == "load" else 1
        for buffer in (
            x.attr.buffer for x in ex.walk([value], lambda x: x.op != "load") if x.op == "load"
        ):
            limits[buffer] = min(limits.get(buffer, limit), limit)
    return limits
