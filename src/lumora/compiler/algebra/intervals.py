"""Interval analysis: bounds on the value of an expression, whatever its inputs are.

The bounds say nothing about NaN, and ignore the last rounding.
"""

from functools import lru_cache
from math import inf, isnan, log2, sqrt
from typing import NamedTuple

import numpy as np

from lumora.compiler.ir import expr as ex
from lumora.compiler.ir.expr import Expr
from lumora.graph import dtypes
from lumora.graph import index as ix


class Interval(NamedTuple):
    low: float = -inf
    high: float = inf

    @property
    def magnitude(self) -> "Interval":
        """The bounds of the absolute value."""
        return Interval(max(self.low, -self.high, 0), max(-self.low, self.high))

    @property
    def reciprocal(self) -> "Interval":
        if self.low > 0 or self.high < 0:
            return Interval(1 / self.high, 1 / self.low)
        return Interval()

    def times(self, other: "Interval") -> "Interval":
        # Zero times infinity is NaN, and zero times anything else is zero.
        corners = [a * b if a and b else 0.0 for a in self for b in other]
        return Interval(min(corners), max(corners))


@lru_cache(maxsize=1 << 14)
def interval(x: Expr) -> Interval:
    low, high = _interval(x)
    if isnan(low) or isnan(high):
        return Interval()
    if x.dtype in dtypes.FLOATS:  # A value that may overflow has no bound on that side.
        largest = float(np.finfo(x.dtype).max)
        low, high = min(low, largest), max(high, -largest)
        return Interval(low if low >= -largest else -inf, high if high <= largest else inf)
    return Interval(low, high)


def _interval(x: Expr) -> tuple[float, float]:
    if x.op == "const":
        return float(x.value), float(x.value)
    if x.op == "index":
        return ix.low(x.attr), ix.high(x.attr)
    if x.dtype == dtypes.bool_:
        return 0, 1
    if x.dtype in dtypes.INTEGERS:
        return np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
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
        case "select":
            a = interval(x.args[1])
            return min(a.low, b.low), max(a.high, b.high)
        case "add" if (shift := _shift(x)) is not None:
            return (-inf, 0) if shift.sign > 0 else (0, inf)
        case "add":
            return a.low + b.low, a.high + b.high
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
            low, high = a.times(Interval(ix.low(terms), ix.high(terms)))
            return (1 if _has_a_term_of_one(x) else low), high
    return Interval()


def _exp2(exponent: float) -> float:
    # A result below the normal float32 numbers may be flushed to zero.
    return 0.0 if exponent < -126 else inf if exponent > 1023 else 2.0**exponent


class _Shift(NamedTuple):
    """`sign` times the distance of a value below `peak`, its maximum: 0 where the value peaks."""

    peak: Expr
    sign: float


def _shift(x: Expr) -> _Shift | None:
    """Matches `y - max(y)` and `max(y) - y`, perhaps times or over constants."""
    if x.op == "neg":
        inner = _shift(x.args[0])
        return inner and inner._replace(sign=-inner.sign)
    orders = [x.args, x.args[::-1]] if x.op in ("add", "mul") else [x.args] * (x.op == "div")
    for a, b in orders:
        if x.op != "add":
            if b.op == "const" and 0 < abs(b.value) < inf and (inner := _shift(a)):
                return inner._replace(sign=inner.sign * float(np.sign(b.value)))
        elif b.op == "neg" and b.args[0].op in ("max", "run") and b.args[0].args[0] is a:
            return _Shift(b.args[0], 1)
        elif b.op in ("max", "run") and _are_opposite(a, b.args[0]):
            return _Shift(b, -1)
    return None


def _are_opposite(a: Expr, b: Expr) -> bool:
    return (a.op == "neg" and a.args[0] is b) or (b.op == "neg" and b.args[0] is a)


def _is_over_its_maximum(x: Expr) -> bool:
    value, peak = x.args
    return peak.op in ("max", "run") and peak.args[0].op == "abs" and peak.args[0].args[0] is value


def _has_a_term_of_one(total: Expr) -> bool:
    """Whether `total` is a softmax's denominator. It is not empty, since it has a maximum."""
    term = total.args[0]
    shift = _shift(term.args[0]) if term.op == "exp2" else None
    if shift is None:
        return False
    peak = shift.peak
    return peak.op in ex.RUNNING or peak.attr == total.attr
