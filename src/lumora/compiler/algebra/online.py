"""Online sums: the generalisation of online softmax that the rules in rules.egg discover.

An online sum's terms use the running maximum in place of the final one. After each block it does
`total = total * r + block`, where `r` depends on the maximum before (`prev`) and after (`run`) the
block. The running maximum starts at a finite floor, so that a masked block gives no NaN. This
module applies `r` outside that loop: to finish the sum, and to merge the parts of a split-K sum.
"""

from collections.abc import Callable
from functools import reduce

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes


def is_online_sum(x: Expr) -> bool:
    return x.op == "sum" and len(x.args) > 1


def at_least(x: Expr, floor: Expr) -> Expr:
    return ex.compute("select", ex.compute("less", x, floor), floor, x)


def anywhere(condition: Expr, axes: tuple[Axis, ...], dtype: dtypes.DType = dtypes.float32) -> Expr:
    """Whether `condition` is ever true along `axes`.

    It is written as a count in `dtype`, so that blocks in which it is false can be skipped.
    """
    if condition.free.isdisjoint(axes):
        return condition
    zero, one = ex.const(0, dtype), ex.const(1, dtype)
    count = ex.make("sum", (ex.compute("select", condition, one, zero),), dtype, axes)
    return ex.compute("less", zero, count)


def rescaling_factor(
    total: Expr, before: Callable[[Expr], Expr], after: Callable[[Expr, Expr], Expr]
) -> Expr:
    """The factor that rescales the online sum `total` when each of its maxima changes.

    `before(maximum)` gives the old value of a maximum and `after(maximum, floor)` the new one,
    where `maximum` is that maximum as an ordinary reduction.
    """

    def change(x: Expr) -> Expr | None:
        if x.op not in ex.RUNNING:
            return None
        maximum, floor = ex.make("max", x.args[:1], x.dtype, total.attr), x.args[1]
        return at_least(before(maximum), floor) if x.op == "prev" else after(maximum, floor)

    return ex.replace_outermost(total.args[1], change)


def rescaled(total: Expr, factor: Expr) -> Expr:
    """`total * factor`, applying one factor at a time, since their product could underflow."""
    if factor.op == "mul":
        return reduce(rescaled, factor.args, total)
    return ex.compute("mul", total, factor)


def finalise(total: Expr) -> Expr:
    """The result of an online sum, rescaled from the floored maximum to the true one.

    That factor is 1 unless the maximum never left its floor, when it gives the NaN that the program
    as written gives. But a sum that selects none of its terms is 0, whatever the maximum.
    """
    factor = rescaling_factor(
        total, before=lambda maximum: maximum, after=lambda maximum, _: maximum
    )
    result = ex.compute("mul", total, factor)
    has_terms = anywhere(_is_selected(total.args[0]), total.attr)
    return ex.compute("select", has_terms, result, ex.const(0, total.dtype))


def _is_selected(term: Expr) -> Expr:
    """The condition under which a term of an online sum depends on its running maximum."""
    uses_maximum = any(x.op in ex.RUNNING for x in ex.walk([term]))
    if uses_maximum and term.op == "select":
        return ex.compute("bitand", term.args[0], _is_selected(term.args[1]))
    if uses_maximum and term.op in ("mul", "div"):
        return ex.compute("bitand", *map(_is_selected, term.args))
    return ex.TRUE
