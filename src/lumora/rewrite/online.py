"""What an online sum's rescaling factor means outside its loop."""

from collections.abc import Callable

from lumora.rewrite import expr as ex
from lumora.rewrite.expr import Expr


def at_least(x: Expr, floor: Expr) -> Expr:
    return ex.compute("select", ex.compute("less", x, floor), floor, x)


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


def finished(total: Expr) -> Expr:
    """A last step leads from the floored maximum to the true one.

    It is 1, unless the maximum never left its floor: then it gives the source program's NaN.
    """
    return ex.compute("mul", total, step(total, lambda peak: peak, lambda peak, _: peak))
