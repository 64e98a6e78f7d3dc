"""Turns affine indices into slices, reshapes and windows: the inverse of `fusion/index_maps.py`.

The laws' indices are in bounds by construction, which dynamic sizes would not always let the
checked constructors prove.
"""

from itertools import pairwise

from lumora.compiler.fusion.index_maps import Position
from lumora.compiler.ir.expr import Axes, Axis
from lumora.graph import index as ix
from lumora.graph import primitives
from lumora.graph.index import Index, Shape
from lumora.graph.node import Node, make

Steps = list[tuple[Axis, int]]  # The axes that move one position, each with its step.


def sliced(x: Node, starts: Shape, shape: Shape, steps: tuple[int, ...]) -> Node:
    is_whole = shape == x.shape and set(starts) <= {0} and set(steps) <= {1}
    return x if is_whole else make("slice", (x,), x.dtype, shape, (starts, steps))


def padded_for(x: Node, at: Position) -> tuple[Node, Position]:
    """`x` with as many zeros around it as `at` reaches, and the position in that."""
    before, shape = [], []
    for position, size in zip(at, x.shape, strict=True):
        first, last = _reach(position)
        before.append(-ix.least(first, 0))
        shape.append(before[-1] + size - ix.least(size - 1 - last, 0))
    if tuple(shape) == x.shape:
        return x, at
    attr = tuple(before), primitives.constant(0, x.dtype).attr
    moved = tuple(position + width for position, width in zip(at, before, strict=True))
    return make("pad", (x,), x.dtype, tuple(shape), attr), moved


def view(x: Node, at: Position, axes: Axes) -> Node | None:
    """`x[at]` along `axes`. None if an index is not affine, or an axis moves two of them."""
    moves = [_steps(position) for position in at]
    used = [axis for steps in moves for axis, _ in steps or ()]
    if None in moves or len(used) != len(axes):
        return None
    dimensions = [[(axis, abs(step)) for axis, step in steps or ()] for steps in moves]
    # An array is cut to what is read, and then loses the span of each window's taps.
    reaches = [_reach(position) for position in at]
    spans = tuple(last - first + 1 for first, last in reaches)
    x, taps = sliced(x, tuple(first for first, _ in reaches), spans, (1,) * len(at)), []
    for i, steps in enumerate(dimensions):
        while not _is_flattened(steps):
            tap, dilation = steps.pop(min(range(len(steps)), key=lambda n: _tap_rank(steps[n])))
            shape = (*x.shape[:i], x.shape[i] - (tap.extent - 1) * dilation, *x.shape[i + 1 :])
            x = make("window", (x,), x.dtype, (*shape, tap.extent), (i, 1, dilation))
            taps.append(tap)
    order = [*(axis for steps in dimensions for axis, _ in steps), *taps]
    lengths = [ix.count(axis.extent for axis, _ in steps) for steps in dimensions]
    strides = [steps[-1][1] if steps else 1 for steps in dimensions] + [1] * len(taps)
    x = sliced(x, (0,) * len(strides), (*lengths, *x.shape[len(at) :]), tuple(strides))
    x = primitives.reshape(x, tuple(axis.extent for axis in order))
    signs = {axis: 1 if step > 0 else -1 for steps in moves for axis, step in steps or ()}
    starts = tuple(0 if signs[axis] > 0 else axis.extent - 1 for axis in order)
    x = sliced(x, starts, x.shape, tuple(signs[axis] for axis in order))
    return primitives.permute(x, tuple(map(order.index, axes)))


def _steps(position: Index) -> Steps | None:
    """The largest step comes first. A window's taps need a static size, so one axis may not."""
    moving = [(x, n) for x, n in ix.parts(position)[0] if any(isinstance(v, Axis) for v in x.free)]
    steps = [(axis, step) for axis, step in moving if isinstance(axis, Axis)]
    if len(steps) < len(moving) or sum(not isinstance(a.extent, int) for a, _ in steps) > 1:
        return None
    return sorted(steps, key=lambda term: -abs(term[1]))


def _reach(position: Index) -> tuple[Index, Index]:
    """The first and the last element that a position reads."""
    if (steps := _steps(position)) is None:
        return ix.low(position), ix.high(position)
    start = position - sum(axis.index * step for axis, step in steps)
    ends = [((axis.extent - 1) * step, step > 0) for axis, step in steps]
    return start + sum(n for n, up in ends if not up), start + sum(n for n, up in ends if up)


def _is_flattened(steps: Steps) -> bool:
    return all(outer == axis.extent * inner for (_, outer), (axis, inner) in pairwise(steps))


def _tap_rank(term: tuple[Axis, int]) -> tuple[bool, int]:
    return not isinstance(term[0].extent, int), term[1] * term[0].high
