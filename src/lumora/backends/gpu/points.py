"""One thread's view of a stage: the loops over its points, and expressions at each point."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple

from lumora.backends.gpu.layouts import ThreadLayout, alignment
from lumora.backends.gpu.program import GpuProgram
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axes, Axis, Expr
from lumora.compiler.ir.loops import If, Reg
from lumora.compiler.ir.tiles import lane_var
from lumora.compiler.lowering.emitter import Emitter
from lumora.graph import index as ix
from lumora.graph.index import Index, NonlinearAtom, Var


def only_if(out: Emitter, *conditions: Expr) -> AbstractContextManager[object]:
    """A branch on all `conditions`, or just a scope if they are always true."""
    condition = ex.all_of(conditions)
    return out.scope() if condition is ex.TRUE else out.inside(If(out.value(condition, 1), []))


class ThreadPoint(NamedTuple):
    """A point of a stage, or a vector of `lanes` points.

    `numbers` has, for each axis, the point's index among the points of this thread.
    `block` replaces a block loop's variable, to address an iteration ahead of the current one.

    Past an axis's end, loads are clamped to its last vector: unlike a branch, that lets them all be
    issued at once. What is computed there must not be used.
    """

    out: Emitter
    program: GpuProgram
    layout: ThreadLayout
    block: Mapping[Var, Index] = {}
    numbers: Mapping[Var, Index] = {}
    lanes: int = 1

    def extent(self, axis: Axis) -> Index:
        return ix.substitute(axis.extent, self.block)

    def moved(self, numbers: Mapping[Var, Index], lanes: int = 1) -> ThreadPoint:
        return self._replace(numbers={**self.numbers, **numbers}, lanes=max(self.lanes, lanes))

    @contextmanager
    def over(self, axes: Axes, unroll: int | None = None) -> Iterator[ThreadPoint]:
        """Loops over the thread's vectors along `axes`.

        By default every loop is unrolled in full. With `unroll`, only the innermost loop is
        unrolled, by that factor.
        """
        point = self
        with ExitStack() as loops:
            for axis in axes:
                lanes = self.layout.lanes_along(axis)
                if alignment(self.extent(axis)) % lanes:  # No vector may straddle the axis's end.
                    lanes = 1
                if unroll is None:
                    loop = self.out.unrolled(self.layout.per_thread([axis]) // lanes)
                else:
                    count = self.layout.vectors_within(axis, self.extent(axis), lanes)
                    loop = self.out.loop(count, unroll if axis == axes[-1] else 1)
                number = loops.enter_context(loop) * lanes + lane_var(lanes).index
                point = point.moved({axis: number}, lanes)
            yield point

    def _first_lane(self, axis: Axis) -> Index:
        return ix.substitute(self.numbers[axis], {lane_var(self.lanes): 0})

    def in_bounds(self, axes: Axes, extents: Mapping[Axis, int] | None = None) -> Expr:
        """Whether the point lies within `extents`, which are by default those of its `axes`."""
        ends = {axis: extents[axis] if extents else self.extent(axis) for axis in axes}
        starts = {axis: self.layout.position(axis, self._first_lane(axis)) for axis in axes}
        return ex.all_of([ex.is_nonnegative(ends[axis] - 1 - starts[axis]) for axis in axes])

    def is_not_empty(self, axes: Axes) -> Expr:
        """Only a whole axis of dynamic size can be empty: each piece of a split one has points."""
        whole = [axis for axis in axes if ix.free(axis.extent) <= {*self.program.sizes}]
        return ex.all_of([ex.is_nonnegative(axis.extent - 1) for axis in whole])

    def _positions(self, clamp: bool) -> dict[Var, Index]:
        positions = dict(self.block)
        for axis, number in self.numbers.items():
            assert isinstance(axis, Axis)
            first = self._first_lane(axis)
            start, lane = self.layout.position(axis, first), number - first
            if clamp and ix.low(self.extent(axis) - 1 - start) < 0 and ix.high(start):
                lanes = ix.high(lane) + 1
                vector, last = start // lanes, self.extent(axis) // lanes - 1
                highest = max(min(ix.high(vector), ix.high(last)), 0)
                start = NonlinearAtom("min", vector, last, 0, highest).index * lanes
            positions[axis] = start + lane
        return positions

    def access(self, access: Access, clamp: bool = False) -> Access:
        """Where this point of `access` is really stored."""
        buffer = self.program.stored(access.buffer)
        positions = self.numbers if buffer.scope == "register" else self._positions(clamp)
        at = tuple(ix.substitute(i, positions) for i in access.at)
        if ring := self.program.rings.get(access.buffer):
            at = (ix.substitute(ring.block.index, self.block) % ring.depth, *at)
        return Access(buffer, at, access.guarded)

    def expr(self, root: Expr) -> Expr:
        """`root` at this point."""

        def locate(x: Expr) -> Expr | None:
            if x.op == "load":
                return ex.load(self.access(x.attr, clamp=True))
            has_loads = bool(ex.loaded_values(x.indices))
            return ex.substitute(x, self._positions(clamp=has_loads)) if x.indices else None

        return ex.replace_outermost(root, locate)

    def value(self, root: Expr) -> Reg:
        return self.out.value(self.expr(root), self.lanes)
