"""Keeps a rewritten sum from overflowing or underflowing where the sum as written does not.

A sum is rewritten in two ways: factors and divisors are hoisted out of it, and its terms use a
running maximum. Either moves its intermediate values. Intervals prove many such sums safe. For the
others, a kernel tests the few values that could have left the range, and if one has, it computes
that tile as written.

There is one allowance, which is flash attention's: softmax weights, which are at most 1, may be
multiplied by values and summed before they are divided.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache, partial, reduce
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.compiler.algebra.intervals import Interval, interval
from lumora.compiler.algebra.online import FALSE, TRUE, negation
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.graph import dtypes

# These mark `sum(a) * c` and `sum(a) / c` where the program has `c` inside the sum.
HOISTED = {"hoisted mul": "mul", "hoisted div": "div"}
# Hoisting this much costs two bits, and only of terms that are next to the subnormal numbers.
HARMLESS_SCALE = 4
# A term that underflows loses less than the smallest normal number. In a sum that is this many
# times larger, millions of such losses stay under one rounding.
HEADROOM = 2.0**46
# A sum of exactly 0 is common. It stands if it is enlarged by less than this, since terms that
# vanished whole would have kept at most 10 bits as written.
LARGEST_SCALE_OF_ZERO = 2.0**10


class _Rewritten(NamedTuple):
    total: Expr
    steps: list[Expr]  # Each applies one hoisted factor or divisor, the outermost first.

    @property
    def enlarging(self) -> list[Expr]:
        """The steps that could bring a sum that underflowed back among the normal numbers."""
        steps = [step for step in self.steps if _scale(step).high > 1]
        return steps if prod(_scale(step).high for step in steps) > HARMLESS_SCALE else []

    @property
    def may_overflow(self) -> bool:
        is_online = len(self.total.args) > 1
        if not (is_online or any(_scale(step).low < 1 for step in self.steps)):
            return False
        largest = float(np.finfo(self.total.dtype).max)
        partial_results = [self.total, *(step.args[0] for step in self.steps)]
        if all(interval(x).magnitude.high <= largest for x in partial_results):
            return False
        # The allowance is for the sum alone, and not for a step that a later one would take back.
        scales = [_scale(step) for step in self.steps]
        overshoots = any(later.low < 1 < early.high for later, early in combinations(scales, 2))
        return overshoots or not _is_weighted_value(self.total.args[0])


def _parse(x: Expr) -> _Rewritten | None:
    steps = []
    while x.op in HOISTED:
        steps.append(x)
        x = x.args[0]
    return _Rewritten(x, steps) if x.op == "sum" and (steps or len(x.args) > 1) else None


def _scale(x: Expr) -> Interval:
    """Bounds on how much a product or a quotient enlarges its first operand."""
    size = interval(x.args[1]).magnitude
    return (size.reciprocal if HOISTED.get(x.op, x.op) == "div" else size).magnitude


def _factors(term: Expr) -> Iterator[tuple[Expr, float]]:
    """The factors and divisors of a term, each with the most that it can multiply by."""
    if _is_masked(term):
        yield from _factors(term.args[1])
    elif term.op == "mul":
        yield from (factor for arg in term.args for factor in _factors(arg))
    elif term.op == "div" and interval(term).magnitude.high > 1:
        yield from _factors(term.args[0])
        yield term, _scale(term).high
    else:
        yield term, interval(term).magnitude.high


def _is_masked(term: Expr) -> bool:
    return term.op == "select" and term.args[2].value == 0


def _is_weighted_value(term: Expr) -> bool:
    """Whether `term` is one value times weights that subtracting a maximum keeps at most 1."""
    values = [x for x, most in _factors(term) if most > 1]
    weights = [x for x, most in _factors(term) if most <= 1]
    has_maximum = any(x.op in ("max", "run") for x in ex.walk(weights))
    return has_maximum and len(values) <= 1 and all(x.op != "div" for x in values)


@lru_cache(maxsize=1 << 12)
def needs_guard(x: Expr) -> bool:
    """Whether `x` is a rewritten sum that intervals do not prove safe."""
    found = _parse(x)
    return found is not None and (found.may_overflow or bool(found.enlarging))


def out_of_range(root: Expr, as_written: Mapping[Expr, Expr]) -> Expr:
    """True wherever a sum under `root` may have lost range. `as_written` has each one's source."""
    exprs = ex.walk([root])
    whole = {root, *(a for x in exprs for a in (x.args[1:] if x.op in HOISTED else x.args))}
    tests = []
    for x in exprs:
        if x in whole and (found := _parse(x)):
            if found.may_overflow:  # An infinity or a NaN survives all later steps.
                tests.append(negation(_is_below(x, float("inf"))))
            for step in found.enlarging:
                tests.append(_sum_underflows(step, len(found.enlarging)))
            if found.enlarging:
                source = as_written.get(x)
                written = {*_products(source.args[0])} if source and source.op == "sum" else set()
                tests.append(_terms_underflow(found.total, written))
    return _any(tests)


def _sum_underflows(step: Expr, steps: int) -> Expr:
    """Whether what `step` enlarges is too small to trust. `steps` enlarge it in all."""
    (partial_result, factor), limits = step.args, np.finfo(step.dtype)
    largest_scale = LARGEST_SCALE_OF_ZERO ** (1 / steps)
    if step.op == "hoisted mul":
        is_large = negation(_is_below(factor, largest_scale))
    else:
        is_large = _is_below(factor, 1 / largest_scale)
    is_large = FALSE if _scale(step).high < largest_scale else is_large
    is_small = _is_below(partial_result, float(limits.tiny) * HEADROOM)
    return _all([is_small, _any([_is_nonzero(partial_result), is_large])])


def _products(term: Expr) -> Iterator[Expr]:
    """The products and quotients that are factors of `term`."""
    if _is_masked(term):
        yield from _products(term.args[1])
    elif term.op in ("mul", "div"):
        yield term
        for factor in term.args if term.op == "mul" else term.args[:1]:
            yield from _products(factor)


def _terms_underflow(total: Expr, written: set[Expr]) -> Expr:
    """A product that underflows inside a term does not show in the sum if more factors follow.

    Those that the same term has as `written` need no test, since they underflow there too.
    """
    term, tiny = total.args[0], float(np.finfo(total.dtype).tiny)

    def tests(x: Expr, later_scale: float, is_selected: Expr) -> Iterator[Expr]:
        if _is_masked(x):
            yield from tests(x.args[1], later_scale, _all([is_selected, x.args[0]]))
        if x.op not in ("mul", "div") or x in written:
            return
        a, b = x.args
        if later_scale > HARMLESS_SCALE and not any(map(_is_zero_or_one, x.args)):
            yield _all([is_selected, _is_below(x, tiny), _is_nonzero(a), _is_nonzero(b)])
        yield from tests(a, later_scale * _scale(x).high, is_selected)
        if x.op == "mul":
            yield from tests(b, later_scale * interval(a).magnitude.high, is_selected)

    if (underflows := _any([*tests(term, 1, TRUE)])) is FALSE:
        return FALSE
    zero, one = ex.const(0, total.dtype), ex.const(1, total.dtype)
    count = ex.compute("select", underflows, one, zero)
    return ex.compute("less", zero, ex.make("sum", (count,), total.dtype, total.attr))


def _is_zero_or_one(x: Expr) -> bool:
    return x.value == 1 or (x.op == "cast" and x.args[0].dtype == dtypes.bool_)


def _is_below(x: Expr, limit: float) -> Expr:
    return ex.compute("less", ex.compute("abs", x), ex.const(limit, x.dtype))


def _is_nonzero(x: Expr) -> Expr:
    return ex.compute("less", ex.const(0, x.dtype), ex.compute("abs", x))


def _all(tests: list[Expr]) -> Expr:
    return reduce(partial(ex.compute, "bitand"), tests, TRUE)


def _any(tests: list[Expr]) -> Expr:
    def either(a: Expr, b: Expr) -> Expr:
        return a if b is FALSE else ex.compute("select", a, TRUE, b)

    return reduce(either, tests, FALSE)
