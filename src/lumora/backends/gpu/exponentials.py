"""Finds the exponentials that can do without `exp2`'s three instructions for subnormal results."""

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.graph import dtypes

MAY_FLUSH, MAY_SQUARE = "may flush", "may square"  # The `attr` of such an `exp2`.
_ABSORBS_SUBNORMALS = 2.0**-100  # Adding a subnormal to a float32 this large changes nothing.


def mark_cheap_exponentials(root: Expr) -> Expr:
    """Marks each `exp2` that may flush a subnormal result to zero, or be `exp2(x / 2) ** 2`.

    It may flush if it is only added to a constant, as in a sigmoid. The square keeps subnormals
    for one more instruction and about twice the error, so it is for the weights of an online
    softmax that are rounded to 16 bits. Those must not be flushed: they may weigh a huge value.
    """
    exprs = ex.walk([root])
    online = ex.walk(x.args[0] for x in exprs if x.op == "sum" and len(x.args) > 1)
    rounded = {x.args[0] for x in online if x.op == "cast" and x.dtype in dtypes.HALVES}
    needed = {root}  # The expressions whose subnormal values could affect the result.
    for x in reversed(exprs):
        if not _absorbs(x) and (x in needed or x.op != "neg"):
            needed.update(x.parts)

    marked: dict[Expr, Expr] = {}
    for x in exprs:
        args = tuple(marked[arg] for arg in x.args)
        is_exponential = x.op == "exp2" and x.dtype == dtypes.float32
        if is_exponential and (x in rounded or x not in needed):
            marked[x] = ex.make(x.op, args, x.dtype, MAY_SQUARE if x in needed else MAY_FLUSH)
        else:
            marked[x] = ex.with_args(x, args)
    return marked[root]


def halved(x: Expr) -> Expr:
    """`x / 2`. It costs nothing if `x` has a constant factor, as the exponent of `exp` does."""
    if x.op == "mul" and x.args[1].op == "const" and ex.is_moderate(x.args[1]):
        return ex.compute("mul", x.args[0], ex.const(x.args[1].value / 2, x.dtype))
    return ex.compute("mul", x, ex.const(0.5, x.dtype))


def _absorbs(x: Expr) -> bool:
    adds_constant = x.op == "add" and x.args[1].op == "const"
    return adds_constant and abs(float(x.args[1].value)) >= _ABSORBS_SUBNORMALS
