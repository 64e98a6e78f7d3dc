"""Keeps a rewritten sum from overflowing or underflowing where the sum as written does not.

A sum is rewritten in two ways: factors and divisors are hoisted out of it, and its terms use a
running maximum. Either moves its intermediate values. Intervals prove many such sums safe. For the
others, a kernel tests the few values that could have left the range, and if one has, it computes
that tile as written.

There is one allowance, which is flash attention's: softmax weights, which are at most 1, may be
multiplied by values and summed before they are divided.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache, reduce
from itertools import combinations
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.compiler.algebra.intervals import interval
from lumora.compiler.algebra.online import anywhere, is_online_sum
from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import FALSE, TRUE, Expr, all_of, negation
from lumora.graph import dtypes
from lumora.graph.interval import Interval

# These mark `sum(a) * c` and `sum(a) / c` where the program has `c` inside the sum.
HOISTED = {"hoisted mul": "mul", "hoisted div": "div"}
# The three bounds below define what counts as accurate, so they are not tuning constants.
# Hoisting a factor this large loses two bits, and only of terms that are nearly subnormal.
HARMLESS_SCALE = 4
# A term that underflows loses less than the smallest normal number. In a sum that is this many
# times larger, millions of such losses stay under one rounding.
HEADROOM = 2.0**46
# A sum of exactly 0 is common. It is trusted if it is scaled up by less than this, since terms that
# underflowed to 0 would have kept at most 10 bits as written.
MAX_SCALE_OF_ZERO = 2.0**10


class _RewrittenSum(NamedTuple):
    """A sum that is online, or has had factors or divisors hoisted out of it."""

    total: Expr
    steps: list[Expr]  # Each applies one hoisted factor or divisor, the outermost first.

    @property
    def enlarging(self) -> list[Expr]:
        """The steps that could bring a sum that underflowed back among the normal numbers."""
        steps = [step for step in self.steps if _scale(step).high > 1]
        return steps if prod(_scale(step).high for step in steps) > HARMLESS_SCALE else []

    @property
    def may_overflow(self) -> bool:
        """Whether a partial result could overflow where the sum as written does not."""
        if not (is_online_sum(self.total) or any(_scale(step).low < 1 for step in self.steps)):
            return False
        largest = float(np.finfo(self.total.dtype).max)
        partial_results = [self.total, *(step.args[0] for step in self.steps)]
        if all(interval(x).magnitude.high <= largest for x in partial_results):
            return False
        # The allowance is for the sum alone, and not for a step that a later one would take back.
        scales = [_scale(step) for step in self.steps]
        overshoots = any(later.low < 1 < early.high for later, early in combinations(scales, 2))
        return overshoots or not _is_weighted_value(self.total.args[0])


def _match_rewritten_sum(x: Expr) -> _RewrittenSum | None:
    steps = []
    while x.op in HOISTED:
        steps.append(x)
        x = x.args[0]
    return _RewrittenSum(x, steps) if is_online_sum(x) or (x.op == "sum" and steps) else None


def _scale(x: Expr) -> Interval:
    """Bounds on how much a product or a quotient enlarges its first operand."""
    size = interval(x.args[1]).magnitude
    return (size.reciprocal if HOISTED.get(x.op, x.op) == "div" else size).magnitude


def _factors(term: Expr) -> Iterator[tuple[Expr, float]]:
    """The factors and divisors of a term, each with a bound on how much it scales the term."""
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
    """Whether `term` is `select(mask, value, 0)`."""
    return term.op == "select" and term.args[2].value == 0


def _is_weighted_value(term: Expr) -> bool:
    """Whether `term` is one value times weights that subtracting a maximum keeps at most 1."""
    values = [x for x, bound in _factors(term) if bound > 1]
    weights = [x for x, bound in _factors(term) if bound <= 1]
    has_maximum = any(x.op in ("max", "run") for x in ex.walk(weights))
    return has_maximum and len(values) <= 1 and all(x.op != "div" for x in values)


@lru_cache(maxsize=1 << 12)
def needs_guard(x: Expr) -> bool:
    """Whether `x` is a rewritten sum that intervals do not prove safe."""
    rewritten = _match_rewritten_sum(x)
    return rewritten is not None and (rewritten.may_overflow or bool(rewritten.enlarging))


def out_of_range(root: Expr, as_written: Mapping[Expr, Expr]) -> Expr:
    """A condition that is true wherever a sum under `root` may have overflowed or underflowed.

    `as_written` maps each rewritten sum to its original.
    """
    exprs = ex.walk([root])
    # A sum with hoisted steps is tested once, at its outermost step.
    outermost = {root, *(a for x in exprs for a in (x.args[1:] if x.op in HOISTED else x.args))}
    tests = []
    for x in exprs:
        if x not in outermost or (rewritten := _match_rewritten_sum(x)) is None:
            continue
        if rewritten.may_overflow:  # An infinity or a NaN survives all later steps.
            tests.append(negation(_is_below(x, float("inf"))))
        if steps := rewritten.enlarging:
            tests += [_sum_underflows(step, len(steps)) for step in steps]
            source = as_written.get(x)
            written = {*_products(source.args[0])} if source and source.op == "sum" else set()
            tests.append(_terms_underflow(rewritten.total, written))
    return _any(tests)


def _sum_underflows(step: Expr, step_count: int) -> Expr:
    """A condition: the value that `step` scales up is too small to trust.

    `step_count` steps scale it up in all, and they share `MAX_SCALE_OF_ZERO`.
    """
    (partial_result, factor), limits = step.args, np.finfo(step.dtype)
    max_scale = MAX_SCALE_OF_ZERO ** (1 / step_count)
    if _scale(step).high < max_scale:
        is_large = FALSE
    elif step.op == "hoisted mul":
        is_large = negation(_is_below(factor, max_scale))
    else:
        is_large = _is_below(factor, 1 / max_scale)
    is_small = _is_below(partial_result, float(limits.tiny) * HEADROOM)
    return all_of([is_small, _any([_is_nonzero(partial_result), is_large])])


def _products(term: Expr) -> Iterator[Expr]:
    """The products and quotients that are factors of `term`."""
    if _is_masked(term):
        yield from _products(term.args[1])
    elif term.op in ("mul", "div"):
        yield term
        for factor in term.args if term.op == "mul" else term.args[:1]:
            yield from _products(factor)


def _terms_underflow(total: Expr, written: set[Expr]) -> Expr:
    """A condition: a product inside a term underflows, and later factors would scale it up.

    The sum itself does not show this. Products in `written` need no test: the program as written
    computes them too.
    """
    term, tiny = total.args[0], float(np.finfo(total.dtype).tiny)

    def tests(x: Expr, later_scale: float, is_selected: Expr) -> Iterator[Expr]:
        if _is_masked(x):
            yield from tests(x.args[1], later_scale, all_of([is_selected, x.args[0]]))
        if x.op not in ("mul", "div") or x in written:
            return
        a, b = x.args
        if later_scale > HARMLESS_SCALE and not any(map(_is_zero_or_one, x.args)):
            yield all_of([is_selected, _is_below(x, tiny), _is_nonzero(a), _is_nonzero(b)])
        yield from tests(a, later_scale * _scale(x).high, is_selected)
        if x.op == "mul":
            yield from tests(b, later_scale * interval(a).magnitude.high, is_selected)

    return anywhere(_any([*tests(term, 1, TRUE)]), total.attr, total.dtype)


def _is_zero_or_one(x: Expr) -> bool:
    return x.value == 1 or (x.op == "cast" and x.args[0].dtype == dtypes.bool_)


def _is_below(x: Expr, limit: float) -> Expr:
    return ex.compute("less", ex.compute("abs", x), ex.const(limit, x.dtype))


def _is_nonzero(x: Expr) -> Expr:
    return ex.compute("less", ex.const(0, x.dtype), ex.compute("abs", x))


def _any(tests: list[Expr]) -> Expr:
    def either(a: Expr, b: Expr) -> Expr:
        return a if b is FALSE else ex.compute("select", a, TRUE, b)

    return reduce(either, tests, FALSE)
