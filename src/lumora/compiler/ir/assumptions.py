"""Folds an expression under an assumption, such as that a mask is false.

It takes other values to be finite, so zero times anything is zero.
"""

from functools import cache

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import FALSE, Expr

OPAQUE = (*ex.REDUCTIONS, *ex.RUNNING)  # Nothing is assumed about these, or folded inside them.


def assume(root: Expr, given: Expr, value: Expr) -> Expr:
    """`root` with `value` in place of `given`, and its constants folded."""

    @cache
    def fold(x: Expr) -> Expr:
        if x is given or x.op in OPAQUE:
            return value if x is given else x
        return _absorb(ex.with_args(x, tuple(map(fold, x.args))))

    return fold(root)


def fold_zeros(root: Expr) -> Expr:
    """`root` with `0 * y` and its like folded."""
    return assume(root, FALSE, FALSE)


def _absorb(x: Expr) -> Expr:
    """Folds `0 * y`, `0 / y` and `y + inf` to their constant, whatever `y` is."""
    constants = [arg for arg in x.args if arg.op == "const"]
    if len(constants) != 1:
        return x
    known = constants[0]
    is_zero = known.value == 0 and (x.op == "mul" or (x.op == "div" and x.args[0] is known))
    return known if is_zero or (x.op == "add" and np.isinf(known.value)) else x
