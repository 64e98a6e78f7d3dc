"""The budgets and cost weights of algebraic rewriting. They affect speed, never correctness."""

from collections.abc import Collection

from lumora.compiler.ir.expr import Expr, walk

# Saturation stops at either limit, which bounds compile time. The forms found so far stay valid.
MAX_ENODES = 5_000
MAX_ITERATIONS = 24  # Each iteration carries a fact one operation further up a sum's body.

# The rough cost of an operation, in additions. Any other operation costs 1. The transcendental
# functions are polynomials of about this many instructions.
OP_COSTS = {"exp2": 12, "log2": 16, "sin": 20, "div": 4, "hoisted div": 4, "sqrt": 4, "const": 0}
GUARD_COST = 8  # The operations that test one result of a rewritten sum for overflow or underflow.


def is_worth_rewriting(reductions: Collection[Expr]) -> bool:
    """Every rule that changes the work starts from a maximum, or from a factor to hoist.

    So a plain matmul or convolution need not wait for an e-graph.
    """
    return any(x.op == "max" or _has_invariant_factor(x) for x in reductions)


def _has_invariant_factor(total: Expr) -> bool:
    products = walk(total.args, into=lambda x: x.op in ("mul", "div", "select"))
    factors = (arg for x in products if x.op in ("mul", "div") for arg in x.args)
    return any(factor.free.isdisjoint(total.attr) for factor in factors)
