"""A thread's points in one stage: the loops over them, and expressions at each."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial, reduce

from lumora.backends.gpu.layouts import Layout, alignment, thread_bits
from lumora.backends.gpu.program import BlockProgram
from lumora.compiler.algebra.online import TRUE
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Expr
from lumora.compiler.ir.loops import If
from lumora.compiler.lowering.emitter import Emitter, lane_var
from lumora.graph import index as ix
from lumora.graph.index import Index, Term, Var


@contextmanager
def only_if(out: Emitter, condition: Expr) -> Iterator[None]:
    """A scope in any case, so that no load outlives it."""
    with out.loop(1) if condition is TRUE else out.inside(If(out.value(condition, 1), [])):
        yield


def every(conditions: Sequence[Expr]) -> Expr:
    return reduce(partial(ex.compute, "bitand"), conditions, TRUE)


def is_first(mask: int) -> Expr:
    """Whether this is the first of the threads that differ only in these bits."""
    return ex.holds(-thread_bits(mask))


@dataclass(frozen=True)
class Point:
    """`turns` number a thread's points along each axis. `given` moves a sweep to another block.

    Past an axis's end, loads are held to its last vector: unlike a branch, that lets them all
    start at once. What is computed there must not be used.
    """

    out: Emitter
    program: BlockProgram
    layout: Layout
    given: Mapping[Var, Index] = field(default_factory=dict)
    turns: Mapping[Var, Index] = field(default_factory=dict)
    lanes: int = 1

    def extent(self, axis: Axis) -> Index:
        return ix.substitute(axis.extent, self.given)

    def width(self, axis: Axis) -> int:
        """The lanes of a vector along `axis`. None may straddle its end."""
        lanes = self.layout.lanes if axis == self.layout.vector_axis else 1
        return 1 if alignment(self.extent(axis)) % lanes else lanes

    def with_turns(self, turns: Mapping[Var, Index]) -> Point:
        return replace(self, turns={**self.turns, **turns})

    @contextmanager
    def over(self, axes: Sequence[Axis], unroll: int | None = None) -> Iterator[Point]:
        """Loops over vectors. They are unrolled whole, unless `unroll` is given for the last."""
        point = self
        with ExitStack() as loops:
            for axis in axes:
                lanes = self.width(axis)
                count: Index = self.layout.held([axis]) // lanes
                side_by_side = ix.high(count)
                if unroll is not None:
                    count = self.layout.vectors_within(axis, self.extent(axis), lanes)
                    side_by_side = unroll if axis == axes[-1] else 1
                turn = loops.enter_context(self.out.loop(count, side_by_side))
                point = point.with_turns({axis: turn * lanes + lane_var(lanes).index})
                point = replace(point, lanes=max(point.lanes, lanes))
            yield point

    def _start(self, axis: Axis) -> Index:
        """The position of the vector's first lane."""
        first = ix.substitute(self.turns[axis], {lane_var(self.lanes): 0})
        return self.layout.position(axis, first)

    def inside(self, axes: Sequence[Axis], extents: Mapping[Axis, int] | None = None) -> Expr:
        ends = {axis: extents[axis] if extents else self.extent(axis) for axis in axes}
        return every([ex.holds(end - 1 - self._start(axis)) for axis, end in ends.items()])

    def is_not_empty(self, axes: Sequence[Axis]) -> Expr:
        """An axis that was cut has points in each of its pieces."""
        whole = [axis for axis in axes if ix.free(axis.extent) <= {*self.program.sizes}]
        return every([ex.holds(axis.extent - 1) for axis in whole])

    def _positions(self, held_back: bool) -> dict[Var, Index]:
        positions = dict(self.given)
        for axis, turn in self.turns.items():
            assert isinstance(axis, Axis)
            start, lane = self._start(axis), turn - ix.substitute(turn, {lane_var(self.lanes): 0})
            if held_back and ix.low(self.extent(axis) - 1 - start) < 0 and ix.high(start):
                lanes = ix.high(lane) + 1
                vector, last = start // lanes, self.extent(axis) // lanes - 1
                most = max(min(ix.high(vector), ix.high(last)), 0)
                start = Term("min", vector, last, 0, most).index * lanes
            positions[axis] = start + lane
        return positions

    def access(self, access: Access, held_back: bool = False) -> Access:
        """Where this point of `access` really lies."""
        home = self.program.homes.get(access.buffer, access.buffer)
        if home.scope == "register":
            return Access(home, tuple(ix.substitute(i, self.turns) for i in access.at))
        positions = self._positions(held_back)
        at = tuple(ix.substitute(i, positions) for i in access.at)
        if ring := self.program.rings.get(access.buffer):
            at = (ix.substitute(ring.block.index, self.given) % ring.depth, *at)
        return Access(home, at, access.guarded)

    def expr(self, root: Expr) -> Expr:
        def change(x: Expr) -> Expr | None:
            if x.op == "load":
                return ex.load(self.access(x.attr, held_back=True))
            is_looked_up = bool(ex.loaded_values(x.indices))
            return ex.substitute(x, self._positions(is_looked_up)) if x.indices else None

        return ex.rewrite(root, change)
