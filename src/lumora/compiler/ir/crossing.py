"""Crossed sums: two sums of one matrix of inner results, along its rows and along its columns.

    dk[a, d] = sum_r(s[r, a] * q[r, d])        dq[a, d] = sum_r(s[a, r] * k[r, d])

With `a` and `r` exchanged, the second has the same `s`. So one sweep can compute each block of `s`
once, and add to both. That is how attention's backward pass saves two of its seven products.
"""

from collections.abc import Sequence
from typing import NamedTuple

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.ir.region import Region


class Crossing(NamedTuple):
    axis: Axis  # The `a`.
    results: list[int]  # The positions of the region's values whose sums are crossed.
    exchanged: dict[Expr, Expr]  # Those sums, each with `a` and `r` exchanged in its term.


def find_crossing(region: Region) -> Crossing | None:
    """Of the two sets of results, the smaller counts as crossed."""
    if len(region.values) < 2 or region.guard or region.serial:
        return None
    sums = [_outer_sum(value) for value in region.values]
    found = []
    for total in filter(None, sums):
        inner, (reduced,) = {*ex.reductions(total.args)}, total.attr
        for axis in (a for a in region.axes if a.extent == reduced.extent and a in total.free):
            exchanged = {
                x: other
                for x in sums
                if x and x.attr == total.attr and inner.isdisjoint(ex.reductions(x.args))
                if (other := _exchanged(x, axis))
                and not inner.isdisjoint(ex.reductions(other.args))
            }
            if exchanged:
                results = [i for i, x in enumerate(sums) if x in exchanged]
                found.append(Crossing(axis, results, exchanged))
    return min(found, key=lambda crossing: len(crossing.results), default=None)


def shared_values(region: Region) -> Sequence[Expr]:
    """Expressions whose sums are those that a kernel computes, if it crosses what it can."""
    if (crossing := find_crossing(region)) is None:
        return region.values
    return [ex.replace_outermost(value, crossing.exchanged.get) for value in region.values]


def _outer_sum(value: Expr) -> Expr | None:
    """The value's one reduction, if that is a plain sum over one axis."""
    outside = ex.walk([value], into=lambda x: x.op not in ex.REDUCTIONS)
    found = [x for x in outside if x.op in ex.REDUCTIONS]
    is_plain = len(found) == 1 and found[0].op == "sum" and len(found[0].args) == 1
    return found[0] if is_plain and len(found[0].attr) == 1 else None


def _exchanged(total: Expr, axis: Axis) -> Expr | None:
    (reduced,) = total.attr
    # An inner reduction that lacks one of the two could have its name, and capture it.
    if not all(x.free >= {axis, reduced} for x in ex.reductions(total.args)):
        return None
    term = ex.substitute(total.args[0], {axis: reduced.index, reduced: axis.index})
    return ex.make("sum", (term,), total.dtype, total.attr)
