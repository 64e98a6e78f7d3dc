"""Block skipping: finds the blocks that provably add nothing to a reduction, as when masked.

The pass assumes a value for a subexpression (that a mask is false, say) and folds constants. If
every body then becomes its reduction's identity, a block in which the assumption holds throughout
can be skipped. The folding takes other values to be finite, so a NaN in such a block is not seen,
as in flash attention or a triangular product of a BLAS. A plain `sum(x * mask)` is never skipped.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.assumptions import OPAQUE, assume
from lumora.compiler.ir.expr import FALSE, TRUE, Axes, Axis, Expr, all_of, negation
from lumora.compiler.ir.tiles import loads
from lumora.graph import dtypes
from lumora.graph import index as ix


def block_conditions(bodies: list[tuple[str, Expr]], axes: Axes) -> tuple[list[Expr], list[Expr]]:
    """When a block over `axes` must run. `bodies` pairs each reduction's kind with its body.

    Gives conditions on positions, which are scalars that must all be true, and conditions on data,
    each of which must be true somewhere in the block.
    """
    running = [x for x in ex.walk(body for _, body in bodies) if x.op in ex.RUNNING]
    bodies = bodies + [("max", x.args[0]) for x in running]  # These must not change either.
    exprs = ex.walk([body for _, body in bodies], into=lambda x: x.op not in ex.REDUCTIONS)
    opaque = ex.containing(exprs, OPAQUE)
    if not opaque and any(_is_multiplied_by_mask(body) for _, body in bodies):
        return [], []

    def adds_nothing(x: Expr, value: float) -> bool:
        results = ((kind, assume(body, x, ex.const(value, x.dtype))) for kind, body in bodies)
        return all(result.value == dtypes.identity(kind, result.dtype) for kind, result in results)

    # Scanning a float bias can save an inner reduction. Otherwise it only doubles the reads.
    has_inner_reduction = any(x.op in ex.REDUCTIONS for x in exprs)
    on_positions: list[Expr] = []
    on_data: list[Expr] = []
    tested: set[Expr] = set()  # The parts of conditions on data need no test of their own.
    for x in reversed(exprs):
        if x in opaque or x.free.isdisjoint(axes):
            continue
        is_untested = x not in tested
        for value, differs in _assumptions(x, has_inner_reduction):
            is_data, corner_tests = is_untested and loads(x), _corner_tests(differs, True)
            if (corner_tests or is_data) and adds_nothing(x, value):
                on_positions += corner_tests
                if is_data:
                    on_data.append(differs)
                    tested.update(ex.walk([x]))
    return [*dict.fromkeys(on_positions)], on_data


def _is_multiplied_by_mask(term: Expr) -> bool:
    """Whether `term` is like `x * mask`, in which a masked NaN or infinity must give NaN.

    The terms of a matrix product do not count: none of its operands has all of its axes.
    """
    has_mask = any(x.op == "cast" and x.args[0].dtype == dtypes.bool_ for x in ex.walk([term]))
    is_elementwise = any(ex.axes_of(x) == ex.axes_of(term) for x in loads(term) if x.dtype != bool)
    return has_mask and is_elementwise and term.dtype in dtypes.FLOATS


def tile_condition(values: Sequence[Expr]) -> tuple[Expr, list[Expr]] | None:
    """When a tile needs its reductions at all, by its position, and its values if it does not."""
    outside = ex.walk(values, into=lambda x: x.op not in ex.REDUCTIONS)
    masks = [x for x in reversed(outside) if x.dtype == dtypes.bool_ and not loads(x)]
    for x in masks if any(x.op in ex.REDUCTIONS for x in outside) else ():
        for value, differs in _assumptions(x, with_floats=False):
            # Only a `select` may drop a sum here. Multiplying by zero would have to keep a NaN.
            known = {x: ex.const(value, x.dtype)}
            rest = [ex.replace_outermost(y, known.get) for y in values]
            if not ex.reductions(rest) and (tests := _corner_tests(differs, True)):
                return all_of(tests), rest
    return None


def without_masks(value: Expr) -> tuple[Expr, Expr] | None:
    """When every mask of positions in `value` is true throughout a block, and `value` there."""
    masks = (x for x in ex.walk([value], into=lambda x: x.op != "load") if x.op == "holds")
    tests = {x: _corner_tests(x, False) for x in masks if ex.axes_of(x) and not x.parts}
    known = {x: TRUE for x, own in tests.items() if own}
    is_clear = all_of([negation(all_of(tests[x])) for x in known])
    return (is_clear, ex.replace_outermost(value, known.get)) if known else None


def _assumptions(x: Expr, with_floats: bool) -> list[tuple[float, Expr]]:
    """Values of `x` that may rule a block out, each with the test that `x` has another value."""
    if x.dtype == dtypes.bool_:
        return [(False, x), (True, negation(x))]
    is_loaded = (x.args[0] if x.op == "cast" else x).op == "load"
    if with_floats and is_loaded and x.dtype in (dtypes.float32, dtypes.float64):
        lowest = ex.const(np.finfo(x.dtype).min, x.dtype)
        return [(-np.inf, negation(ex.compute("less", x, lowest)))]
    return []


@lru_cache(maxsize=1 << 10)
def _corner_tests(x: Expr, value: bool) -> list[Expr]:
    """Tests at a block's corners, which all pass if `x` has `value` anywhere in the block."""
    if x.op == "const":
        return [] if x.value == value else [FALSE]
    if x.op == "holds":
        largest = _maximum_in_block(x.attr if value else -x.attr - 1)
        return [] if largest is None or ix.low(largest) >= 0 else [ex.is_nonnegative(largest)]
    if (branches := _as_select(x)) is None:
        return []
    condition, if_true, if_false = branches
    first = _corner_tests(condition, True) + _corner_tests(if_true, value)
    second = _corner_tests(condition, False) + _corner_tests(if_false, value)
    if FALSE in first or FALSE in second:
        return second if FALSE in first else first
    return [ex.compute("select", all_of(first), TRUE, all_of(second))] if first and second else []


def _as_select(x: Expr) -> tuple[Expr, ...] | None:
    """A condition as the arguments of a `select`: `abs(d) < w` is one of two linear tests."""
    if x.op == "select":
        return x.args
    if x.op == "bitand":
        return *x.args, FALSE
    select = next((arg for arg in x.args if arg.op == "select"), None)
    if x.op != "less" or not select or select.dtype not in dtypes.INTEGERS:
        return None
    condition, *arms = select.args
    sides = [[arm if arg is select else arg for arg in x.args] for arm in arms]
    return condition, *(ex.compute("less", *pair) for pair in sides)


def _maximum_in_block(index: ix.Index) -> ix.Index | None:
    """The maximum of `index` over the block, if it is linear and so peaks at a corner."""
    terms, constant = ix.parts(index)
    largest: ix.Index = constant
    for atom, coefficient in terms:
        if isinstance(atom, Axis):
            largest += (atom.extent - 1) * max(coefficient, 0)
        elif any(isinstance(var, Axis) for var in atom.free):
            return None
        else:
            largest += atom.index * coefficient
    return largest
