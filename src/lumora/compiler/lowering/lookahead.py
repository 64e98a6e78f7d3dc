"""Prefetches the operands that a product will need next, while it rereads those that it has.

Without this, the first pass over a panel of weights stalls on memory, and the later passes leave
memory idle. The same holds for other operands, whether they are packed or read in place.
The prefetches are spread evenly over the whole product. They change no result, and their addresses
may be out of bounds.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.loops import Place
from lumora.compiler.ir.tiles import Stage, access_at, lane_var, reused_weights, stride
from lumora.compiler.target import CACHE_LINE_BYTES
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

Position = Mapping[Var, Index]


def can_prefetch(load: Expr, axes: Sequence[Axis]) -> bool:
    """Whether `load` moves from tile to tile, and reads runs of memory at constant strides."""
    if load.parts or load.attr.guarded or load.free <= {*axes}:
        return False
    steps = [stride(load.attr, axis) or 0 for axis in axes if axis in load.free and axis.high]
    return min(steps, default=0) == 1 and len({*steps}) == len(steps)


def operand_places(
    stage: Stage,
    loops: Sequence[Axis],
    successor: Position,
    points: Sequence[Position],
    steps: Sequence[Position],
) -> Iterator[Place]:
    """What to prefetch of its operands while a register tile goes through these `steps`.

    `loops` are all the stage's axes, outermost first. `successor` gives the next block or tile.
    """
    lane, first = lane_var(stage.registers.lanes), {**points[0], **steps[0]}
    # The share of the stage's work that is done so far, as a linear function of its loops.
    done: list[tuple[Index, float]] = []
    share = 1.0
    for axis in loops:
        share /= axis.high + 1
        done.append((ix.substitute(first[axis], {lane: 0}), share))
        count = len({at[axis] for at in (*points, *steps) if axis in at})
        share *= count * (stage.registers.lanes if lane in ix.free(first[axis]) else 1)
    for load in stage.prefetched_operands:
        buffer, own = load.attr.buffer, [x for x in loops if x in load.free and x.high]
        corner = ix.substitute(buffer.offset(load.attr.at), dict.fromkeys(loops, 0))
        if (start := ix.substitute(corner, successor)) == corner:
            continue
        elements, line = ex.volume(own), CACHE_LINE_BYTES // buffer.dtype.itemsize
        number = sum(_scaled(position, elements * weight) for position, weight in done)
        # Axes that continue one another in memory make one run.
        runs: list[tuple[int, int]] = []
        for step, length in sorted((stride(load.attr, x) or 0, x.high + 1) for x in own):
            if runs and step == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0], runs[-1][1] * length
            else:
                runs.append((step, length))
        for step, length in runs[:-1]:
            number, position = ix.divide(number, length)
            start += position * step
        for i in range(ceil(elements * share / line)):
            yield Place(buffer, start + number * runs[-1][0] + i * line)


def _scaled(x: Index, factor: float) -> Index:
    """About `x * factor`, with whole coefficients."""
    terms, constant = ix.parts(x)
    return sum(atom.index * round(n * factor) for atom, n in terms) + round(constant * factor)


class Lookahead:
    """Prefetches the next panels of weights.

    `loops` are the stage's parallel axes, outermost first. `outer_loop` is the variable of the
    innermost loop around the stage, over blocks or over tiles.
    """

    def __init__(self, stage: Stage, loops: Sequence[Axis], outer_loop: Var | None) -> None:
        self.stage, self.loops, self.outer_loop = stage, loops, outer_loop

    def places(self, points: Sequence[Position], steps: Sequence[Position]) -> Iterator[Place]:
        """What to prefetch in the iteration that takes a register tile through these `steps`."""
        stage, tile = self.stage, self.stage.registers
        assert tile.vector_axis
        vectors = list(dict.fromkeys(at[tile.vector_axis] for at in points))
        for load in reused_weights(stage.value, stage.axes, tile.vector_axis):
            buffer = load.attr.buffer
            width, line = buffer.panel.width, CACHE_LINE_BYTES // buffer.dtype.itemsize
            rereading = [axis for axis in self.loops if axis not in load.free]
            passes = ex.volume(rereading) / (tile.rows if tile.row_axis in rereading else 1)
            for vector in vectors[:: max(width // tile.lanes, 1)]:
                at = {**points[0], tile.vector_axis: vector}
                if (following := self._following(load, at)) is None:
                    continue
                # A panel is contiguous along the sum, so each pass takes the next part of it.
                start, part = following, float(width * ex.volume(stage.reduced))
                for axis in rereading:
                    part /= axis.high + 1
                    start += at[axis] * int(part)
                done = self._offset(load, at | {**steps[0]}) - self._offset(load, at)
                terms, constant = ix.parts(done)
                start += sum(atom.index * ceil(n / passes) for atom, n in terms)
                for i in range(ceil(len(steps) * width / passes / line)):
                    yield Place(buffer, start + int(constant / passes) + i * line)

    def _following(self, load: Expr, at: Position) -> Index | None:
        """Where the panel starts that will take this one's place."""
        tile, outer_loop = self.stage.registers, self.outer_loop
        assert tile.vector_axis
        outside = self.loops[: self.loops.index(tile.vector_axis)]
        is_reread_later = any(axis.high and axis not in load.free for axis in outside)
        is_in_block_loop = outer_loop is not None and outer_loop.name.startswith("block")
        if not (is_reread_later or is_in_block_loop):
            next_strip = at[tile.vector_axis] + tile.vectors * tile.lanes
            return self._offset(load, {**at, tile.vector_axis: next_strip})
        if outer_loop is None or outer_loop not in load.free:
            return None
        return self._offset(ex.substitute(load, {outer_loop: outer_loop.index + 1}), at)

    def _offset(self, load: Expr, at: Position) -> Index:
        """The offset of the first lane, at the sum's first term unless `at` gives another."""
        access = access_at(load.attr, {**dict.fromkeys(self.stage.reduced, 0), **at})
        access = access_at(access, {lane_var(self.stage.registers.lanes): 0})
        return access.buffer.offset(access.at)
