"""The budgets and cost weights of algebraic rewriting. They affect speed, never correctness."""

from lumora.compiler.ir.expr import Expr

# Saturation stops at either limit, which bounds compile time. The forms found so far stay valid.
MAX_ENODES = 5_000
MAX_ITERATIONS = 24  # Each iteration carries a fact one operation further up a sum's body.

# The rough cost of an operation, in additions. Any other operation costs 1. The transcendental
# functions are polynomials of about this many instructions.
OP_COSTS = {"exp2": 12, "log2": 16, "sin": 20, "div": 4, "hoisted div": 4, "sqrt": 4, "const": 0}
GUARD_COST = 8  # The operations that test one result of a rewritten sum for overflow or underflow.


def is_worth_rewriting(total: Expr) -> bool:
    """False for a sum of loads, or of products of loads along its axes, such as a plain matmul.

    No rule improves such a sum, so its region need not wait for an e-graph.
    """
    body = total.args[0]
    factors = body.args if body.op == "mul" else [body]
    sources = [x.args[0] if x.op == "cast" else x for x in factors]
    return any(x.op != "load" or x.free.isdisjoint(total.attr) for x in sources)
