"""Matching short sums of narrow products against a device's table of dot instructions."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.compiler.target import Dot
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import DType

LONGEST = 32  # Terms of a sum that stays in registers, inside its reader's loop.


class Match(NamedTuple):
    """`terms` pairs a weight, perhaps a bit field, with a load that all lanes share."""

    dot: Dot
    terms: list[tuple[Expr, Expr]]


@lru_cache(maxsize=1 << 12)
def match(total: Expr, dots: Sequence[Dot]) -> Match | None:
    """The first instruction that computes `total` exactly along its last axis."""
    if total.op != "sum" or len(total.args) > 1 or not isinstance(total.attr[-1].extent, int):
        return None
    axis, terms = total.attr[-1], []
    for product in addends(total.args[0]):
        if product.op != "mul" or any(x.op != "cast" for x in product.args):
            return None
        shared, weight = sorted((x.args[0] for x in product.args), key=_is_weight)
        loads = [source(weight), shared]
        if not _is_weight(weight) or not all(_runs_along(x, axis) for x in loads):
            return None
        terms.append((weight, shared))
    length = min(axis.extent, LONGEST)
    for dot in dots:
        fits = all(_fits(a, dot.weight) and b.dtype == dot.shared for a, b in terms)
        if fits and dot.total == total.dtype and not (axis.extent % length or length % dot.group):
            most = sum(max(map(abs, _range(a))) * -_range(b)[0] for a, b in terms if dot.limit)
            if most * length // 2 <= dot.limit:
                return Match(dot, terms)
    return None


def in_registers(x: Expr, dots: Sequence[Dot]) -> Match | None:
    """The match for a sum that is short enough to need no stage, on weights laid out for it."""
    found = match(x, dots)
    if found is None or len(x.attr) > 1 or x.attr[0].extent > LONGEST:
        return None
    panels = [source(weight).attr.buffer.panel for weight, _ in found.terms]
    return found if all(panel and panel[2] == found.dot.group for panel in panels) else None


def shorten(root: Expr, dots: Sequence[Dot]) -> Expr:
    """Make each long sum that an instruction matches a sum of short ones."""

    def change(x: Expr) -> Expr | None:
        if not match(x, dots) or in_registers(x, dots):
            return None
        *others, axis = x.attr
        inner = Axis(f"{axis}i", min(axis.extent, LONGEST))
        outer = Axis(f"{axis}o", axis.extent // inner.extent)
        body = ex.substitute(x.args[0], {axis: outer.index * inner.extent + inner.index})
        short = ex.make("sum", (body,), x.dtype, (inner,))
        axes = (*others, *[outer] * (outer.extent != 1))
        return ex.make("sum", (short,), x.dtype, axes) if axes and in_registers(short, dots) else x

    return ex.rewrite(root, change)


def source(x: Expr) -> Expr:
    """The load under a bit field's masks and shifts."""
    is_field = x.op == "bitand" or (x.op == "div" and ex.shift_of(x.args[1]) is not None)
    return source(x.args[0]) if is_field and x.args[1].op == "const" else x


def addends(x: Expr) -> list[Expr]:
    return [term for arg in x.args for term in addends(arg)] if x.op == "add" else [x]


def _is_weight(x: Expr) -> bool:
    return source(x).op == "load" and source(x).attr.buffer.scope == "weight"


def _runs_along(x: Expr, axis: Axis) -> bool:
    if x.op != "load" or x.attr.guarded or not x.attr.at:
        return False
    *leading, last = x.attr.at
    start = last - axis.index
    is_aligned = ix.divide(start, min(axis.high + 1, 4))[1] == 0
    return is_aligned and all(axis not in ix.free(i) for i in (*leading, start))


def _range(x: Expr) -> tuple[int, int]:
    if x.op == "bitand" and x.args[1].value >= 0:
        return 0, int(x.args[1].value)
    if x.op == "div":
        low, high = _range(x.args[0])
        return low // int(x.args[1].value), high // int(x.args[1].value)
    return int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max)


def _fits(x: Expr, dtype: DType) -> bool:
    if x.dtype not in dtypes.INTEGERS or dtype not in dtypes.INTEGERS:
        return x.dtype == dtype
    (low, high), limits = _range(x), np.iinfo(dtype)
    return x.dtype.itemsize <= dtype.itemsize and limits.min <= low and high <= limits.max
