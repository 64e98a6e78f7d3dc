"""Loop partitioning: splits a map's range where a condition on positions changes.

A padded array becomes its borders, which are constant, and an interior that needs no masks. A
concatenation becomes one plain copy for each part.
"""

from collections.abc import Iterator
from typing import NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.buffers import Access
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.tiles import access_at, possible_values
from lumora.graph import index as ix
from lumora.graph.index import Index, Var

MAX_CONDITIONS = 12  # Each may add a piece, and so a copy of the code. Padding 3 axes takes 6.


class Piece(NamedTuple):
    target: Access
    value: Expr
    axes: tuple[Axis, ...]


Ranges = dict[Axis, tuple[Index, Index]]  # The first position of a piece, and the one after it.


def can_partition(value: Expr, axes: tuple[Axis, ...]) -> bool:
    return 0 < len(_conditions(value, axes)) <= MAX_CONDITIONS


def partition(whole: Piece, name: str) -> list[Piece]:
    """Pieces that together cover `whole`. The names of their new axes include `name`."""
    pieces = []
    ranges: Ranges = {axis: (0, axis.extent) for axis in whole.axes}
    for i, (value, own) in enumerate(_split(whole.value, ranges, frozenset())):
        axes, positions = [], dict[Var, Index]()
        for axis, (start, end) in own.items():
            is_whole = (start, end) == (0, axis.extent)
            axes.append(axis if is_whole else Axis(f"{axis}{name}_{i}", _tightened(end - start)))
            positions[axis] = start + axes[-1].index
        if all(ix.high(axis.extent) > 0 for axis in axes):
            target = access_at(whole.target, positions)
            pieces.append(Piece(target, ex.substitute(value, positions), tuple(axes)))
    return pieces


def _tightened(extent: Index) -> Index:
    """The same number, with bounds as tight as its possible values allow."""
    if (values := possible_values(extent)) is None:
        return extent
    return max(values) if len(values) == 1 else ix.least(extent, max(values))


def _conditions(value: Expr, axes: tuple[Axis, ...]) -> list[tuple[Expr, Axis, int]]:
    """The conditions outside reductions that bound one axis: each with it, and its coefficient."""
    found = []
    # The indices in a load or a condition are not rewritten, so what is inside them cannot count.
    for x in ex.walk([value], into=lambda x: x.op not in (*ex.REDUCTIONS, "load", "holds")):
        if x.op == "holds" and len(own := ex.axes_of(x)) == 1 and not x.parts:
            (axis,) = own
            step = dict(ix.parts(x.attr)[0]).get(axis, 0)
            if axis in axes and abs(step) == 1 and axis not in ix.free(x.attr - step * axis.index):
                found.append((x, axis, step))
    return found


def _split(value: Expr, ranges: Ranges, known: frozenset[Index]) -> Iterator[tuple[Expr, Ranges]]:
    """`known` are the margins that are at least zero throughout `ranges`."""
    conditions = _conditions(value, tuple(ranges))
    if not conditions:
        yield _without_guards(value, known), ranges
        return
    condition, axis, step = conditions[0]
    margin, (start, end) = condition.attr, ranges[axis]
    rest = margin - step * axis.index
    edge = -rest if step > 0 else rest + 1
    middle = ix.least(-ix.least(-edge, -start), end)
    for is_true, part in ((step < 0, (start, middle)), (step > 0, (middle, end))):
        if possible_values(part[1] - part[0]) != frozenset([0]):
            proven = margin if is_true else -margin - 1
            yield from _split(_assuming(value, proven), ranges | {axis: part}, known | {proven})


def _assuming(value: Expr, margin: Index) -> Expr:
    """`value`, simplified where `margin` is at least zero."""

    def decide(x: Expr) -> Expr | None:
        if x.op == "holds" and ix.low(x.attr - margin) >= 0:
            return ex.TRUE
        return ex.FALSE if x.op == "holds" and ix.high(x.attr + margin) < 0 else None

    return ex.replace_outermost(value, decide)


def _implies(known: Index, margin: Index) -> bool:
    """Whether `margin >= 0` follows from `known >= 0`. It may be a multiple, under a stride."""
    steps = dict(ix.parts(margin)[0])
    factors = {steps.get(atom, 0) // step for atom, step in ix.parts(known)[0]}
    return any(factor > 0 and ix.low(margin - factor * known) >= 0 for factor in factors)


def _without_guards(value: Expr, known: frozenset[Index]) -> Expr:
    def unguard(x: Expr) -> Expr | None:
        if x.op != "load" or not x.attr.guarded:
            return None
        is_inside = all(any(_implies(k, margin) for k in known) for margin in x.attr.margins)
        return ex.load(x.attr._replace(guarded=not is_inside))

    return ex.replace_outermost(value, unguard)
