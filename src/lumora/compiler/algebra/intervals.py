"""Range analysis of scalar expressions: bounds on a value, whatever the inputs are.

Beyond interval arithmetic it knows the patterns of a stable softmax or norm, such as that
`y - max(y)` is at most 0. The bounds say nothing about NaN, and ignore the last rounding.
"""

from functools import lru_cache
from math import inf, isnan, log2, sqrt
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.interval import Interval, hull, index_bounds, integer_limits

_MAXIMA = ("max", "run")  # A final or a running maximum: each is at least its argument.


@lru_cache(maxsize=1 << 14)
def interval(x: Expr) -> Interval:
    low, high = _exact_interval(x)
    if isnan(low) or isnan(high):
        return Interval()
    if x.dtype in dtypes.FLOATS:  # A value that may overflow has no bound on that side.
        largest = float(np.finfo(x.dtype).max)
        low, high = min(low, largest), max(high, -largest)
        return Interval(low if low >= -largest else -inf, high if high <= largest else inf)
    return Interval(low, high)


def _exact_interval(x: Expr) -> tuple[float, float]:
    """Bounds on `x` if its last operation could not overflow."""
    if x.op == "const":
        return float(x.value), float(x.value)
    if x.op == "index":
        return index_bounds(x.attr)
    if x.dtype == dtypes.bool_:
        return 0, 1
    if x.dtype in dtypes.INTEGERS:
        return integer_limits(x.dtype)
    if not x.args:
        return Interval()
    a, b = interval(x.args[0]), interval(x.args[-1])
    match x.op:
        case "cast" | "max" | "prev" | "run":
            return a
        case "neg":
            return -a.high, -a.low
        case "abs":
            return a.magnitude
        case "sin":
            return -1, 1
        case "sqrt":
            return sqrt(max(a.low, 0)), sqrt(max(a.high, 0))
        case "exp2":
            return _exp2(a.low), _exp2(a.high)
        case "log2":
            return (log2(a.low) if a.low > 0 else -inf), (log2(a.high) if a.high > 0 else -inf)
        case "select" if _is_negated_magnitude(x):
            return -b.magnitude.high, 0
        case "select":
            return hull(*interval(x.args[1]), *b)
        case "add" if (shift := _match_shift(x)) is not None:
            return (-inf, 0) if shift.sign > 0 else (0, inf)
        case "add":
            return a.plus(b)
        case "mul" if x.args[0] is x.args[1]:
            return a.magnitude.times(a.magnitude)
        case "mul" | "hoisted mul":
            return a.times(b)
        case "div" if _is_over_its_maximum(x):
            return -1, 1
        case "div" | "hoisted div":
            return a.times(b.reciprocal)
        case "sum":
            terms = ix.count(axis.extent for axis in x.attr)
            low, high = a.times(index_bounds(terms))
            return (1 if _has_a_term_of_one(x) else low), high
    return Interval()


def _exp2(exponent: float) -> float:
    # A result below the normal float32 numbers may be flushed to zero.
    if exponent < np.finfo(np.float32).minexp:
        return 0.0
    return 2.0**exponent if exponent < np.finfo(np.float64).maxexp else inf


class _ShiftedByMax(NamedTuple):
    """`c * (y - maximum)`, where `maximum` is that of `y` and the constant `c` has this `sign`."""

    maximum: Expr
    sign: float


def _match_shift(x: Expr) -> _ShiftedByMax | None:
    """Matches `y - max(y)` and `max(y) - y`, perhaps negated or scaled by constants."""
    if x.op == "neg":
        inner = _match_shift(x.args[0])
        return inner and inner._replace(sign=-inner.sign)
    if x.op not in ("add", "mul", "div"):
        return None
    operand_orders = [x.args] if x.op == "div" else [x.args, x.args[::-1]]
    for a, b in operand_orders:
        if x.op == "add":
            if b.op == "neg" and b.args[0].op in _MAXIMA and b.args[0].args[0] is a:
                return _ShiftedByMax(b.args[0], 1)
            if b.op in _MAXIMA and _are_opposite(a, b.args[0]):
                return _ShiftedByMax(b, -1)
        elif b.op == "const" and 0 < abs(b.value) < inf and (inner := _match_shift(a)):
            return inner._replace(sign=inner.sign * float(np.sign(b.value)))
    return None


def _are_opposite(a: Expr, b: Expr) -> bool:
    return (a.op == "neg" and a.args[0] is b) or (b.op == "neg" and b.args[0] is a)


def _is_negated_magnitude(x: Expr) -> bool:
    """Whether the selection `x` is `y if y < 0 else -y`."""
    test, negative, other = x.args
    is_sign_test = test.op == "less" and test.args[0] is negative and test.args[1].value == 0
    return is_sign_test and _are_opposite(negative, other)


def _is_over_its_maximum(x: Expr) -> bool:
    """Whether the quotient `x` is `y / max(abs(y))`."""
    value, divisor = x.args
    return divisor.op in _MAXIMA and divisor.args[0] is ex.make("abs", (value,), value.dtype)


def _has_a_term_of_one(total: Expr) -> bool:
    """Whether `total` is a softmax's denominator. It is not empty, since it has a maximum."""
    term = total.args[0]
    if term.op != "exp2" or (shift := _match_shift(term.args[0])) is None:
        return False
    return shift.maximum.op in ex.RUNNING or shift.maximum.attr == total.attr
