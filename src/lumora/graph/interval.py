"""Interval arithmetic, for the range analyses of integer nodes and of float expressions."""

from __future__ import annotations

from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from lumora.graph import index as ix
from lumora.graph.dtypes import DType


class Interval(NamedTuple):
    """The numbers from `low` to `high`, both included. Bounds that are integers stay exact."""

    low: float = -inf
    high: float = inf

    @property
    def magnitude(self) -> Interval:
        """The bounds of the absolute value."""
        return Interval(max(self.low, -self.high, 0), max(-self.low, self.high))

    @property
    def reciprocal(self) -> Interval:
        if self.low > 0 or self.high < 0:
            return Interval(1 / self.high, 1 / self.low)
        return Interval()

    def plus(self, other: Interval) -> Interval:
        return Interval(self.low + other.low, self.high + other.high)

    def times(self, other: Interval) -> Interval:
        # Zero times infinity is NaN, which bounds ignore, and zero times anything else is zero.
        return hull(*(a * b if a and b else 0 for a in self for b in other))


def hull(*values: float) -> Interval:
    """The smallest interval that contains all of `values`."""
    return Interval(min(values), max(values))


def index_bounds(x: ix.Index) -> Interval:
    return Interval(ix.low(x), ix.high(x))


@cache
def integer_limits(dtype: DType) -> Interval:
    return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
