"""A mean and a variance in one pass.

Online softmax lets terms use a stand-in for the maximum, and repairs their sum afterwards. Here the
stand-in for the mean is a `pivot`, the average of a few terms, and the repair is one subtraction:

    sum((x - mean)**2)  =  sum((x - pivot)**2) - sum(x - pivot)**2 / n

A pivot of 0 gives the textbook formula, which cancels. One from the data is within a deviation or
two of the mean. A guard tests that it was, and otherwise the tile is computed as written.
"""

from dataclasses import replace
from functools import partial, reduce

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.compiler.ir.region import RangeGuard, Region
from lumora.graph import dtypes
from lumora.graph import index as ix

RULE = "pivot-for-mean"
PIVOT_TERMS = 4  # A power of two, so that equal terms give exactly their own value.
MAX_CANCELLATION = 8  # The subtraction may shrink the sum by this factor, which loses three bits.


def in_one_pass(region: Region) -> Region | None:
    """None unless the region has squared deviations from a mean."""
    repaired, tests = {}, []
    for total in ex.reductions(region.values):
        if (x := _deviating_term(total)) and ex.axes_of(total) <= {*region.axes}:
            repaired[total], test = _around_pivot(x, total)
            tests.append(test)
    if not repaired:
        return None
    values = tuple(ex.replace_outermost(value, repaired.get) for value in region.values)
    guard = RangeGuard(ex.negation(ex.all_of(tests)), region.values)
    return replace(region, values=values, guard=guard)


def is_square(x: Expr) -> bool:
    return x.op == "mul" and x.args[0] is x.args[1] and x.args[0].op == "add"


def _count(total: Expr) -> Expr:
    number = ex.integer(ix.count(axis.extent for axis in total.attr))
    return ex.compute("cast", number, dtype=total.dtype)


def _minus(a: Expr, b: Expr) -> Expr:
    return ex.compute("add", a, ex.compute("neg", b))


def _sum(term: Expr, like: Expr) -> Expr:
    return ex.make("sum", (term,), term.dtype, like.attr)


def _deviating_term(total: Expr) -> Expr | None:
    """The `x`, if `total` is `sum((x - sum(x) / n)**2)`."""
    if total.op != "sum" or total.dtype not in dtypes.FLOATS or not is_square(total.args[0]):
        return None
    deviation = total.args[0].args[0]
    x = deviation.args[0]
    if ex.reductions([x]) or any(ix.low(axis.extent) < 1 for axis in total.attr):
        return None
    return x if deviation is _minus(x, ex.compute("div", _sum(x, total), _count(total))) else None


def _around_pivot(x: Expr, total: Expr) -> tuple[Expr, Expr]:
    """The repaired sum, and whether it is accurate."""
    samples = [
        ex.substitute(x, {axis: axis.extent * odd // (2 * PIVOT_TERMS) for axis in total.attr})
        for odd in range(1, 2 * PIVOT_TERMS, 2)
    ]
    add = partial(ex.compute, "add")
    halves = reduce(add, samples[::2]), reduce(add, samples[1::2])
    shifted = _minus(x, ex.compute("div", add(*halves), ex.const(PIVOT_TERMS, x.dtype)))
    first, second = _sum(shifted, total), _sum(ex.compute("mul", shifted, shifted), total)
    result = _minus(second, ex.compute("mul", first, ex.compute("div", first, _count(total))))
    limit = ex.compute("mul", result, ex.const(MAX_CANCELLATION, x.dtype))
    smallest = ex.const(np.finfo(x.dtype).smallest_subnormal, x.dtype)
    return result, ex.compute("less", second, add(limit, smallest))
