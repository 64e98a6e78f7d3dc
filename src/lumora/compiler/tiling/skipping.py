"""Finding the blocks of a reduction that provably add nothing to it.

A value is assumed (a condition is false, say) and constants are folded. If every body then
becomes its reduction's identity, a block in which the assumption holds throughout is skipped.
The folding takes other values to be finite, so a NaN in a skipped block is not seen.
"""

from collections.abc import Sequence
from functools import lru_cache, partial, reduce
from typing import NamedTuple

import numpy as np

from lumora.compiler.algebra.online import FALSE, TRUE, negation
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Axis, Expr
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index


class Needed(NamedTuple):
    """A block is needed if all of `by_range` are true, and each of `by_data` is true somewhere."""

    by_range: list[Expr]
    by_data: list[Expr]


def needed(bodies: Sequence[tuple[str, Expr]], axes: Sequence[Axis]) -> Needed:
    """`bodies` pairs each reduction's kind with its body; `axes` are those of the block."""
    exprs = ex.walk([body for _, body in bodies], lambda x: x.op not in ex.REDUCTIONS)
    plain: set[Expr] = set()
    for x in exprs:
        if x.op not in (*ex.REDUCTIONS, *ex.RUNNING) and plain.issuperset(x.args):
            plain.add(x)

    def is_idle(x: Expr, value: float) -> bool:
        results = ((kind, _assume(body, x, ex.const(value, x.dtype))) for kind, body in bodies)
        return all(result.value == dtypes.identity(kind, result.dtype) for kind, result in results)

    # A bias is worth a look, but the reduced values themselves would be read twice.
    is_costly = any(x.op in ex.REDUCTIONS for x in exprs)
    by_range: dict[Expr, None] = {}
    by_data: list[Expr] = []
    covered: set[Expr] = set()
    for x in reversed(exprs):
        if x not in plain or x.free.isdisjoint(axes):
            continue
        is_new = x not in covered
        for value, differs in _assumptions(x, is_costly):
            is_data = is_new and any(part.op == "load" for part in ex.walk([x]))
            limits = _possible(differs, True)
            if (limits or is_data) and is_idle(x, value):
                by_range.update(dict.fromkeys(limits))
                if is_data:
                    by_data.append(differs)
                    covered.update(ex.walk([x]))
    return Needed(list(by_range), by_data)


def _assumptions(x: Expr, with_floats: bool) -> list[tuple[float, Expr]]:
    """Values of `x` that may rule a block out, each with the test that `x` has another."""
    if x.dtype == dtypes.bool_:
        return [(False, x), (True, negation(x))]
    is_stored = (x.args[0] if x.op == "cast" else x).op == "load"
    if with_floats and is_stored and x.dtype in (dtypes.float32, dtypes.float64):
        lowest = ex.const(np.finfo(x.dtype).min, x.dtype)
        return [(-np.inf, negation(ex.compute("less", x, lowest)))]
    return []


@lru_cache(maxsize=1 << 10)
def _possible(x: Expr, value: bool) -> list[Expr]:
    """Tests of a block's corners. All of them pass if `x` has `value` anywhere in the block."""
    if x.op == "const":
        return [] if x.value == value else [FALSE]
    if x.op == "holds":
        largest = _largest(x.attr if value else -x.attr - 1)
        return [] if largest is None or ix.low(largest) >= 0 else [ex.holds(largest)]
    if (branches := _branches(x)) is None:
        return []
    condition, if_true, if_false = branches
    first = _possible(condition, True) + _possible(if_true, value)
    second = _possible(condition, False) + _possible(if_false, value)
    if FALSE in first or FALSE in second:
        return second if FALSE in first else first
    return [ex.compute("select", _all(first), TRUE, _all(second))] if first and second else []


def _branches(x: Expr) -> tuple[Expr, ...] | None:
    """A truth value as the arguments of a `select`: `abs(d) < w` is one of two linear tests."""
    if x.op == "select":
        return x.args
    if x.op == "bitand":
        return *x.args, FALSE
    for choice in x.args if x.op == "less" and x.args[0].dtype in dtypes.INTEGERS else ():
        if choice.op == "select":
            condition, *arms = choice.args
            sides = [[arm if arg is choice else arg for arg in x.args] for arm in arms]
            return condition, *(ex.compute("less", *pair) for pair in sides)
    return None


def _all(tests: list[Expr]) -> Expr:
    return reduce(partial(ex.compute, "bitand"), tests)


def _largest(margin: Index) -> Index | None:
    """The largest value over the block, which lies at one of its corners."""
    terms, total = ix.parts(margin)
    largest: Index = total
    for atom, c in terms:
        if isinstance(atom, Axis):
            largest = largest + (atom.extent - 1) * max(c, 0)
        elif any(isinstance(var, Axis) for var in atom.free):
            return None
        else:
            largest = largest + atom.index * c
    return largest


def _assume(root: Expr, given: Expr, value: Expr) -> Expr:
    done = {given: value}

    def visit(x: Expr) -> Expr:
        if x not in done:
            opaque = x.op in (*ex.REDUCTIONS, *ex.RUNNING)
            done[x] = x if opaque else _absorb(ex.with_args(x, tuple(map(visit, x.args))))
        return done[x]

    return visit(root)


def _absorb(x: Expr) -> Expr:
    """Let zero and infinity swallow the unknown operand beside them."""
    constants = [arg for arg in x.args if arg.op == "const"]
    if len(constants) != 1 or x.op == "select":
        return x
    known = constants[0]
    is_zero = known.value == 0 and (x.op == "mul" or (x.op == "div" and x.args[0] is known))
    return known if is_zero or (x.op == "add" and np.isinf(known.value)) else x
