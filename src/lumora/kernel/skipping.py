"""Finding the blocks of a reduction that provably add nothing to it.

A value is assumed (a condition is false, say) and constants are folded. If every body then
becomes its reduction's identity, a block in which the assumption holds throughout is skipped.
The folding takes other values to be finite, so a NaN in a skipped block is not seen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index
from lumora.rewrite import expr as ex
from lumora.rewrite.expr import Axis, Expr


class Needed(NamedTuple):
    """A block is needed if all of `by_range` are true, and each of `by_data` is true somewhere."""

    by_range: list[Expr]
    by_data: list[Expr]


def needed(bodies: Sequence[tuple[str, Expr]], axes: Sequence[Axis]) -> Needed:
    """`bodies` pairs each reduction's kind with its body; `axes` are those of the block."""
    exprs = ex.walk([body for _, body in bodies], lambda x: x.op not in ex.REDUCTIONS)
    space = ex.axes_of(*(body for _, body in bodies))
    plain: set[Expr] = set()
    for x in exprs:
        if x.op not in (*ex.REDUCTIONS, *ex.RUNNING) and plain.issuperset(x.args):
            plain.add(x)

    def is_idle(x: Expr, value: float) -> bool:
        results = ((kind, _assume(body, x, ex.const(value, x.dtype))) for kind, body in bodies)
        return all(result.value == dtypes.identity(kind, result.dtype) for kind, result in results)

    found = Needed([], [])
    covered: set[Expr] = set()
    for x in reversed(exprs):
        if x not in plain or x.free.isdisjoint(axes):
            continue
        if x.op == "holds":
            for value, margin in ((False, x.attr), (True, -x.attr - 1)):
                if (largest := _largest(margin)) is not None and is_idle(x, value):
                    found.by_range.append(ex.holds(largest))
        elif x not in covered and any(part.op == "load" for part in ex.walk([x])):
            if x.dtype == dtypes.bool_:
                tests = {False: x, True: ex.compute("select", x, *map(_truth, (False, True)))}
            elif x.dtype in dtypes.FLOATS and x.op == "load" and x.free & space:
                lowest = ex.compute("less", x, ex.const(np.finfo(x.dtype).min, x.dtype))
                tests = {-np.inf: ex.compute("select", lowest, *map(_truth, (False, True)))}
                # A bias is worth a look; the reduced values themselves would be read twice.
                tests = tests if any(p.op in ex.REDUCTIONS for p in exprs) else {}
            else:
                tests = {}
            for value, test in tests.items():
                if is_idle(x, value):
                    found.by_data.append(test)
                    covered.update(ex.walk([x]))
    return found


def _truth(value: bool) -> Expr:
    return ex.const(value, dtypes.bool_)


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
    if x.op in ("neg", "abs"):
        return ex.const(-known.value if x.op == "neg" else abs(known.value), x.dtype)
    is_zero = known.value == 0 and (x.op == "mul" or (x.op == "div" and x.args[0] is known))
    return known if is_zero or (x.op == "add" and np.isinf(known.value)) else x
