"""What an online sum's rescaling factor means outside its loop."""

from collections.abc import Callable
from functools import reduce

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes

TRUE, FALSE = ex.const(True, dtypes.bool_), ex.const(False, dtypes.bool_)


def at_least(x: Expr, floor: Expr) -> Expr:
    return ex.compute("select", ex.compute("less", x, floor), floor, x)


def negation(condition: Expr) -> Expr:
    return ex.compute("select", condition, FALSE, TRUE)


def anywhere(condition: Expr, axes: tuple[Axis, ...]) -> Expr:
    """Whether `condition` is ever true along `axes`. As a sum, it lets false blocks be skipped."""
    if condition.free.isdisjoint(axes):
        return condition
    zero, one = ex.const(0, dtypes.float32), ex.const(1, dtypes.float32)
    count = ex.make("sum", (ex.compute("select", condition, one, zero),), dtypes.float32, axes)
    return ex.compute("less", zero, count)


def step(total: Expr, before: Callable[[Expr], Expr], after: Callable[[Expr, Expr], Expr]) -> Expr:
    """The factor that carries `total` from one value of each of its maxima to another.

    `before` is given the maximum as a reduction, and `after` its floor as well.
    """

    def change(x: Expr) -> Expr | None:
        if x.op not in ex.RUNNING:
            return None
        peak, floor = ex.make("max", x.args[:1], x.dtype, total.attr), x.args[1]
        return at_least(before(peak), floor) if x.op == "prev" else after(peak, floor)

    return ex.rewrite(total.args[1], change)


def rescaled(total: Expr, factor: Expr) -> Expr:
    """`total * factor`. Factors apply in turn, for their product alone could underflow."""
    if factor.op == "mul":
        return reduce(rescaled, factor.args, total)
    return ex.compute("mul", total, factor)


def finished(total: Expr) -> Expr:
    """A last step leads from the floored maximum to the true one.

    It is 1, unless the maximum never left its floor: then it gives the source program's NaN.
    But a sum that selects none of its terms is 0 whatever the maximum.
    """
    result = ex.compute("mul", total, step(total, lambda peak: peak, lambda peak, _: peak))
    has_terms = anywhere(_selected(total.args[0]), total.attr)
    return ex.compute("select", has_terms, result, ex.const(0, total.dtype))


def _selected(term: Expr) -> Expr:
    """The condition under which a term of an online sum depends on its running maximum."""
    is_live = any(x.op in ex.RUNNING for x in ex.walk([term]))
    if is_live and term.op == "select":
        return ex.compute("bitand", term.args[0], _selected(term.args[1]))
    if is_live and term.op in ("mul", "div"):
        return ex.compute("bitand", *map(_selected, term.args))
    return TRUE
