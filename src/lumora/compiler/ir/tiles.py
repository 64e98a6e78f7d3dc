"""The tile IR: what one tile of a kernel computes, before it is lowered to loops.

A kernel is a grid of independent tiles. Each tile runs a list of steps: stages, which are loop
nests that fill one buffer each; loops over the blocks of a reduced axis; and conditionals.
Nothing here refers to threads, so CPUs and GPUs share this form.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access, Buffer
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.target import Dot
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

MAX_SHUFFLED_STRIDE = 4  # Beyond it, loading every vector in between costs more than each lane.
_MAX_LISTED_TILES = 1 << 14  # `possible_values` evaluates an extent in every tile, up to this many.


class RegisterTile(NamedTuple):
    """The results that a stage computes at once: `rows` along one axis by `vectors` along another.

    The default is scalar code.
    """

    vector_axis: Axis | None = None
    lanes: int = 1
    vectors: int = 1
    row_axis: Axis | None = None
    rows: int = 1
    unroll: int = 1  # Of the innermost reduced axis.
    rows_inside: bool = False  # Whether the loop over rows is inside the loop over vectors.
    spread: int = 0  # If set, runs of this many vectors come from distant parts of their axis.
    prefetch: int = 0  # How many bytes ahead states are prefetched.
    weight_prefetch: int = 0  # The same for weights in panels.
    non_temporal: bool = False  # Whether those weights stay out of the outer caches.
    reloads: bool = False  # Whether each unrolled step loads again what an earlier one had.
    looks_ahead: bool = False  # Whether it prefetches the next panels of `reused_weights`.
    chains: int = 1  # The independent accumulators to aim for, if the vector axis is reduced.
    dot_unroll: int = 1  # Of the loop inside a sum that dot instructions compute.
    has_masks: bool = False  # Whether the axis may end in a partial vector, and not in scalars.

    def accumulators(self, rows: int) -> int:
        """How many each of that many rows has, if the vector axis is reduced."""
        return min(self.vectors, -(-self.chains // rows))


@dataclass(frozen=True)
class Stage:
    """A loop nest. At each point of `axes`, `target = kind(initial, kind over reduced of value)`.

    `kind` is `sum`, `max` or `prod`. Without one the stage is a map: `target = value`.
    """

    target: Access
    value: Expr
    axes: tuple[Axis, ...]
    registers: RegisterTile = RegisterTile()  # noqa: RUF009
    kind: str = ""
    reduced: tuple[Axis, ...] = ()
    initial: Expr | None = None
    serial: tuple[Axis, ...] = ()  # Those of `axes` that must run in order.
    is_epilogue: bool = False  # It takes the previous stage's results straight from the registers.
    is_piece: bool = False  # Other stages write the rest of its target.
    name: str = ""  # A reduction's name, which its decisions' names start with.
    prefetched_operands: tuple[Expr, ...] = ()  # Loads whose next block or tile is prefetched.
    prefetched_results: tuple[Access, ...] = ()  # Where a later stage will store.
    stored_terms: Access | None = None  # Where a reduction across lanes also stores each term.

    @property
    def written(self) -> list[Access]:
        return [self.target, self.stored_terms] if self.stored_terms else [self.target]

    @property
    def accesses(self) -> list[Access]:
        roots = *map(ex.load, self.written), self.value, self.initial or self.value
        return [x.attr for x in loads(*roots)]

    @property
    def combiner(self) -> str:
        """The elementwise operation that merges two partial results."""
        return {"sum": "add", "prod": "mul"}.get(self.kind, self.kind)

    @property
    def identity(self) -> Expr:
        """The value that an accumulator starts from."""
        return ex.const(dtypes.identity(self.kind, self.value.dtype), self.value.dtype)


@dataclass(frozen=True)
class BlockLoop:
    """A loop over the blocks of a reduced axis, like the K loop of a tiled matrix product.

    On a GPU it may also be over several tiles, and then `block` counts from `first`.
    """

    block: Var
    count: Index
    body: tuple[Step, ...]
    first: Index = 0


@dataclass(frozen=True)
class Conditional:
    """Steps that run only if the scalar `condition` is true."""

    condition: Expr
    body: tuple[Step, ...]
    is_fallback: bool = False  # They recompute the tile as written, if a rewrite would overflow.


Step: TypeAlias = Stage | BlockLoop | Conditional


@dataclass(frozen=True)
class TileProgram:
    """One kernel. `grid` has each tile coordinate with its count, the slowest first."""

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
    def fast_path(self) -> tuple[Step, ...]:
        """The steps that ordinary inputs take: all but the fallback."""
        return _without_fallback(self.body)

    @property
    def locals(self) -> list[Buffer]:
        written = (x.buffer for stage, _ in stages(self.body) for x in stage.written)
        return list(dict.fromkeys(buffer for buffer in written if buffer.scope == "local"))

    def verify(self) -> None:
        ready = set(self.buffers)
        for stage, loops in stages(self.body):
            ready.update(x.buffer for x in stage.written)
            assert {access.buffer for access in stage.accesses} <= ready, f"{stage} reads too early"
            known = {*self.sizes, *dict(self.grid), *(loop.block for loop in loops)}
            assert stage.value.free <= known.union(stage.axes, stage.reduced), f"{stage} is unbound"


def _without_fallback(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    """A fallback is a step of the tile itself, or of a loop over tiles."""

    def is_fallback(step: Step) -> bool:
        return isinstance(step, Conditional) and step.is_fallback

    return tuple(
        replace(x, body=_without_fallback(x.body))
        if isinstance(x, BlockLoop) and any(map(is_fallback, x.body))
        else x
        for x in steps
        if not is_fallback(x)
    )


def stages(
    steps: tuple[Step, ...], loops: tuple[BlockLoop, ...] = ()
) -> Iterator[tuple[Stage, tuple[BlockLoop, ...]]]:
    """Each stage in order, with the block loops around it."""
    for step in steps:
        if isinstance(step, Stage):
            yield step, loops
        else:
            yield from stages(step.body, (*loops, step) if isinstance(step, BlockLoop) else loops)


def loads(*roots: Expr) -> list[Expr]:
    """Every load under `roots`, including those inside indices."""
    return [x for x in ex.walk(roots) if x.op == "load"]


def accessed_axes(access: Access) -> set[Axis]:
    return ex.axes_of(ex.load(access))


def access_at(access: Access, positions: Mapping[Var, Index]) -> Access:
    """`access` with `positions` in place of some of its variables."""
    return ex.substitute(ex.load(access), positions).attr


def reuse(x: Expr, axes: Axes) -> int:
    """How many points of `axes` share each value of `x`."""
    return ex.volume(axis for axis in axes if axis not in x.free)


def reused_weights(value: Expr, axes: Axes, vector_axis: Axis | None) -> list[Expr]:
    """The loads of weights in panels along `vector_axis`, that several points of `axes` share."""
    return [
        x
        for x in loads(value)
        if x.attr.buffer.scope == "weight" and x.attr.buffer.panel and not x.parts
        if vector_axis in ix.free(x.attr.at[x.attr.buffer.panel.axis]) and reuse(x, axes) > 1
    ]


def panel_streams(access: Access, tile: RegisterTile) -> int:
    """How many panels of a weight `tile` reads side by side. Its rows may each have their own."""
    assert access.buffer.panel
    rows = tile.rows if tile.row_axis in ex.load(access).free else 1
    return rows * -(-tile.lanes * tile.vectors // access.buffer.panel.width)


def first_tile_value(x: Index, sizes: Mapping[Var, int]) -> int:
    """The value of an extent or a count at these dynamic sizes, in the first tile and block."""
    return x if isinstance(x, int) else max(ix.evaluate(x, lambda var: sizes.get(var, 0)), 0)


@lru_cache(maxsize=1 << 12)
def possible_values(extent: Index) -> frozenset[int] | None:
    """The sizes that an extent has in the different tiles, unless those are too many to list."""
    variables = list(ix.free(extent))
    if prod(var.high - var.low + 1 for var in variables) > _MAX_LISTED_TILES:
        return None
    grid = np.ix_(*(np.arange(var.low, var.high + 1) for var in variables))
    values = ix.evaluate(extent, dict(zip(variables, grid, strict=True)).__getitem__, np.minimum)
    return frozenset(np.maximum(np.ravel(values), 0).tolist())


def lane_var(lanes: int) -> Var:
    """The position within a vector. An expression that depends on it is a vector."""
    return Var("lane", 0, lanes - 1)


def lane_stride(offset: Index, lane: Var) -> int | None:
    """How far `offset` moves from one lane to the next, if that is constant."""
    terms = dict(ix.parts(offset)[0])
    stride = terms.pop(lane, 0)
    return None if any(lane in atom.free for atom in terms) else stride


@lru_cache(maxsize=1 << 14)
def stride(access: Access, axis: Axis, lanes: int = 2) -> int | None:
    """The distance in memory between neighbours in a vector along `axis`, if that is constant."""
    step, panel = lane_stride(access.buffer.offset(access.at), axis), access.buffer.panel
    if step is None:  # It may still be constant within each vector, as it is in a panel.
        lane, vector = lane_var(lanes), Var("vector", 0, max(axis.high // lanes, 1))
        at = tuple(ix.substitute(i, {axis: vector.index * lanes + lane.index}) for i in access.at)
        step = lane_stride(access.buffer.offset(at), lane)
    return 1 if panel and step == panel.group else step  # A dot instruction's group counts as one.


def is_shuffled(access: Access, step: int | None) -> bool:
    """Whether a vector with this stride is picked out of the whole vectors that it spans."""
    is_plain = access.buffer.dtype.itemsize == 4 and not access.margins
    return is_plain and step is not None and 1 < step <= MAX_SHUFFLED_STRIDE


def transposed_loads(value: Expr, vector_axis: Axis | None, rows: Axis, lanes: int) -> list[Expr]:
    """The loads in `value` that are contiguous along `rows`, and not along `vector_axis`."""
    found = (x for x in loads(value) if vector_axis in x.free and x.dtype != bool)
    contiguous = (x for x in found if stride(x.attr, rows, lanes) == 1)
    return [x for x in contiguous if stride(x.attr, vector_axis, lanes) != 1]
