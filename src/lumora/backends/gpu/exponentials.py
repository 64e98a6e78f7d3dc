"""Finds the exponentials whose subnormal results cannot matter. Those take one instruction."""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.graph import dtypes

MAY_FLUSH = "may flush"  # The `attr` of such an `exp2`.
_ABSORBS_SUBNORMALS = 2.0**-100  # Adding a subnormal to a float32 this large changes nothing.


def mark_flushable(root: Expr) -> Expr:
    """Marks each `exp2` that may flush a subnormal result to zero.

    These are the weights of an online softmax, of which the largest is 1, and the exponentials that
    are only added to a constant, as in a sigmoid.
    """
    exprs = ex.walk([root])
    online = ex.walk(x.args[0] for x in exprs if x.op == "sum" and len(x.args) > 1)
    weights = {x for x in online if x.op == "exp2" and _has_running_maximum(x.args[0])}
    needed = {root}  # The expressions whose subnormal values could affect the result.
    for x in reversed(exprs):
        if not _absorbs(x) and (x in needed or x.op != "neg"):
            needed.update(x.parts)

    marked: dict[Expr, Expr] = {}
    for x in exprs:
        args = tuple(marked[arg] for arg in x.args)
        may_flush = x.op == "exp2" and (x in weights or x not in needed)
        if may_flush and x.dtype == dtypes.float32:
            marked[x] = ex.make(x.op, args, x.dtype, MAY_FLUSH)
        else:
            marked[x] = ex.with_args(x, args)
    return marked[root]


def _has_running_maximum(x: Expr) -> bool:
    is_linear = x.op in ("add", "mul", "neg")
    return x.op == "run" or (is_linear and any(map(_has_running_maximum, x.args)))


def _absorbs(x: Expr) -> bool:
    adds_constant = x.op == "add" and x.args[1].op == "const"
    return adds_constant and abs(float(x.args[1].value)) >= _ABSORBS_SUBNORMALS
