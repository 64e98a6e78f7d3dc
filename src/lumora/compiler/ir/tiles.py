"""Tile programs. Each tile of a grid runs a few stages over local buffers, and knows no threads."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Buffer, Expr
from lumora.compiler.target import Dot
from lumora.graph import index as ix
from lumora.graph.index import Index, Var


class RegisterTile(NamedTuple):
    """What a stage holds in registers: `rows` along one axis by `vectors` along another."""

    vector_axis: Axis | None = None
    lanes: int = 1
    vectors: int = 1
    row_axis: Axis | None = None
    rows: int = 1
    unroll: int = 1
    rows_inside: bool = False  # Whether the loop over rows is inside the loop over vectors.
    spread: int = 0  # If set, runs of this many vectors come from distant parts of their axis.
    prefetch: int = 0  # Bytes ahead, in states.

    def chains(self, rows: int) -> int:
        """The totals for each row, if vectors run along a reduced axis: enough to hide latency."""
        return min(self.vectors, -(-8 // rows))


@dataclass(frozen=True)
class Stage:
    """For each point of `axes`: `target = kind(initial, kind over reduced of value)`.

    With no `kind` it is a map: `target = value`.
    """

    target: Access
    value: Expr
    axes: tuple[Axis, ...]
    registers: RegisterTile = RegisterTile()  # noqa: RUF009
    kind: str | None = None
    reduced: tuple[Axis, ...] = ()
    initial: Expr | None = None
    serial: tuple[Axis, ...] = ()  # Those of `axes` that must run in order.
    joins: bool = False  # It takes the last stage's totals from the registers, tile by tile.

    @property
    def accesses(self) -> list[Access]:
        roots = [ex.load(self.target), self.value, self.initial or self.value]
        return [x.attr for x in ex.walk(roots) if x.op == "load"]


@dataclass(frozen=True)
class BlockLoop:
    """A loop over the blocks of a reduced axis."""

    block: Var
    count: Index
    body: tuple[Step, ...]


@dataclass(frozen=True)
class Conditional:
    """Steps that are needed only if the scalar `condition` is true."""

    condition: Expr
    body: tuple[Step, ...]
    is_fallback: bool = False  # They compute a tile as written, which ordinary inputs never need.


Step: TypeAlias = Stage | BlockLoop | Conditional


@dataclass(frozen=True)
class TileProgram:
    """`grid` gives each tile's coordinates and their counts, the slowest first."""

    buffers: tuple[Buffer, ...]
    sizes: tuple[Var, ...]
    grid: tuple[tuple[Var, Index], ...]
    body: tuple[Step, ...]
    dots: tuple[Dot, ...]

    @property
    def truncation(self) -> float:
        """The relative error that its instructions may add, if they do not round to the nearest."""
        return 0.0

    @property
    def usual(self) -> tuple[Step, ...]:
        """The steps that ordinary inputs take."""
        return tuple(x for x in self.body if not (isinstance(x, Conditional) and x.is_fallback))

    @property
    def locals(self) -> list[Buffer]:
        written = (stage.target.buffer for stage, _ in stages(self.body))
        return list(dict.fromkeys(buffer for buffer in written if buffer.scope == "local"))

    def verify(self) -> None:
        ready = set(self.buffers)
        for stage, sweeps in stages(self.body):
            ready.add(stage.target.buffer)
            assert {access.buffer for access in stage.accesses} <= ready, f"{stage} reads too early"
            known = {*self.sizes, *dict(self.grid), *(sweep.block for sweep in sweeps)}
            assert stage.value.free <= known.union(stage.axes, stage.reduced), f"{stage} is unbound"


def stages(
    steps: tuple[Step, ...], sweeps: tuple[BlockLoop, ...] = ()
) -> Iterator[tuple[Stage, tuple[BlockLoop, ...]]]:
    """Each stage in order, with the sweeps around it."""
    for step in steps:
        if isinstance(step, Stage):
            yield step, sweeps
        else:
            yield from stages(step.body, (*sweeps, step) if isinstance(step, BlockLoop) else sweeps)


def lane_stride(offset: Index, lane: Var) -> int | None:
    """How far `offset` moves from one lane to the next, if that is constant."""
    terms = dict(ix.parts(offset)[0])
    stride = terms.pop(lane, 0)
    return None if any(lane in atom.free for atom in terms) else stride


@lru_cache(maxsize=1 << 14)
def stride(access: Access, axis: Axis, lanes: int) -> int | None:
    """The distance between neighbours in a vector along `axis`, if that is constant."""
    lane, vector = Var("lane", 0, lanes - 1), Var("vector", 0, max(axis.high // lanes, 1))
    at = tuple(ix.substitute(i, {axis: vector.index * lanes + lane.index}) for i in access.at)
    step, panel = lane_stride(access.buffer.offset(at), lane), access.buffer.panel
    return 1 if panel and step == panel[2] else step  # A group counts as one element.


def margins(access: Access) -> list[Index]:
    """What must be at least zero for a guarded access to lie inside its buffer."""
    pairs = zip(access.at, access.buffer.shape, strict=True) if access.guarded else ()
    return [m for i, size in pairs for m in (i, size - 1 - i) if ix.low(m) < 0]
