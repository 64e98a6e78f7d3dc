"""Layouts for stages that do not take theirs from an operand or from a tensor core."""

from collections.abc import Sequence
from math import prod

from lumora.backends.gpu.hardware import THREADS, VECTOR_BYTES
from lumora.backends.gpu.layouts import Layout, alignment, arrange, power_above, power_below
from lumora.compiler.choices import Chooser
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Access, Axis, Expr, volume
from lumora.compiler.ir.tiles import Stage, stride
from lumora.graph import index as ix

SHARED_BY = 16  # Points along an axis that make it worth keeping what they have in common.
IN_FLIGHT = 8  # Vectors that a thread asks for before it needs the first.


def bytes_accessed(access: Access) -> int:
    return volume(ex.axes_of(ex.load(access))) * access.buffer.dtype.itemsize


def product_axes(body: Expr, axes: Sequence[Axis], reduced: Sequence[Axis]) -> list[Axis]:
    """Two long axes, if each is missing from an operand that has the other: rows, then columns."""
    loads = [x for x in ex.walk([body]) if x.op == "load" and not x.free.isdisjoint(reduced)]
    long = [axis for axis in axes if axis.high + 1 >= SHARED_BY]

    def only(one: Axis, other: Axis) -> bool:
        return any(one in x.free and other not in x.free for x in loads)

    pairs = [[a, b] for i, a in enumerate(long) for b in long[i + 1 :] if only(a, b) and only(b, a)]
    return max(reversed(pairs), key=volume, default=[])


def by_stride(access: Access, axes: Sequence[Axis]) -> list[Axis]:
    """The axis along which `access` moves least comes first, and those that it lacks last."""
    free = ex.load(access).free

    def distance(axis: Axis) -> tuple[bool, float]:
        return axis not in free, abs(stride(access, axis, 2) or float("inf"))

    return sorted(reversed(axes), key=distance)


def widest(access: Access, axis: Axis, most: int) -> int:
    """The lanes of the longest vector that `access` holds along `axis`."""
    lanes = min(VECTOR_BYTES // access.buffer.dtype.itemsize, power_below(most))
    lanes = 1 if access.guarded and axis in ix.free(access.at[-1]) else lanes
    while lanes > 1 and (alignment(axis.extent) % lanes or stride(access, axis, lanes) != 1):
        lanes //= 2
    return lanes


def _share(order: Sequence[Axis], most: dict[Axis, int], lanes: dict[Axis, int]) -> dict[Axis, int]:
    """Threads for each axis in turn: first up to `most`, and then what is left over."""
    threads = dict.fromkeys(order, 1)
    for limits in (most, {}):
        for axis in order:
            useful = power_above(-(-(axis.high + 1) // lanes.get(axis, 1)))
            left = THREADS // prod(threads.values()) * threads[axis]
            threads[axis] = min(useful, left, limits.get(axis, THREADS))
    return threads


def for_map(stage: Stage, lead: Access) -> Layout:
    """Neighbouring threads touch neighbouring vectors of `lead`."""
    order = by_stride(lead, [axis for axis in stage.axes if axis not in stage.serial])
    if not order:
        return arrange(dict.fromkeys(stage.serial, 1))
    lanes = widest(lead, order[0], volume(order) // THREADS)
    threads = _share(order, {}, {order[0]: lanes}) | dict.fromkeys(stage.serial, 1)
    return arrange(threads, order[0], lanes)


def for_reduction(stage: Stage, lead: Access | None, choose: Chooser, name: str) -> Layout:
    """Each thread keeps the axes that `lead` lacks, so that the block loads each value once."""
    axes = [*stage.axes, *stage.reduced]
    order = by_stride(lead, axes) if lead else axes[::-1]
    first = order[0]
    lanes = widest(lead, first, first.high + 1) if lead else 1
    own = [axis for axis in order if not lead or axis in ex.load(lead).free]
    most = {axis: 1 for axis in order if axis not in own}
    if first in stage.reduced:
        results = power_above(volume([axis for axis in own if axis in stage.axes]))
        useful = power_above(-(-(first.high + 1) // lanes))
        counts = [max(THREADS // results, 4), *(1 << n for n in range(THREADS.bit_length()))]
        most[first] = choose(f"{name} threads", [min(count, useful) for count in counts])
    threads = _share(order, most, {first: lanes})
    layout = arrange(threads, first, lanes)
    side_by_side = layout.held(axis for axis in own if axis in stage.axes)
    vectors = max(side_by_side // (lanes if first in stage.axes else 1), 1)
    turns = max(layout.held(stage.reduced[-1:]) // (lanes if first == stage.reduced[-1] else 1), 1)
    options = [min(count, turns) for count in (max(IN_FLIGHT // vectors, 1), 1, 2, 4, 8, 16)]
    return arrange(threads, first, lanes, choose(f"{name} unroll", options))


def for_product(stage: Stage, rows: Axis, columns: Axis, choose: Chooser, name: str) -> Layout:
    """A square of threads, each with a register tile that it sums alone."""
    loads = [x for x in ex.walk([stage.value]) if x.op == "load" and rows not in x.free]
    lead = max((x.attr for x in loads), key=bytes_accessed)
    along = by_stride(lead, [*stage.axes, *stage.reduced])[0]
    most = 4 if stage.value.dtype.kind == "f" else 16  # Lanes of each operand, held at once.
    lanes = widest(lead, along, min((along.high + 1) // (16 if along == columns else 1), most))
    others = [axis for axis in (*stage.axes, *stage.reduced) if axis not in (rows, columns)]
    limits = {columns: 16, rows: 16} | dict.fromkeys(others, 1)
    threads = _share(list(limits), limits, {along: lanes})
    options = [1, 2] if along in stage.reduced and lanes > 1 else [4, 8]
    return arrange(threads, along, lanes, choose(f"{name} unroll", options))
