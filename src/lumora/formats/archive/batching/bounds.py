"""The least and greatest values of an integer tensor, as expressions in the open sizes."""

from typing import NamedTuple

import numpy as np

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index
from lumora.graph.node import Node, walk

_MOVES = ("reshape", "permute", "broadcast", "slice", "window", "gather")
# Products of long sums of sizes would grow without end, and no index needs them.
_MOST_TERMS = 16


class Interval(NamedTuple):
    low: Index
    high: Index

    def is_within(self, low: Index, high: Index) -> bool:
        return ix.low(self.low - low) >= 0 and ix.low(high - self.high) >= 0


def range_of(dtype: dtypes.DType) -> Interval:
    if dtype == dtypes.bool_:
        return Interval(0, 1)
    return Interval(int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


class Bounds:
    def __init__(self) -> None:
        self._known: dict[Node, Interval] = {}

    def __call__(self, root: Node) -> Interval:
        for node in walk([root], lambda x: x in self._known or x.dtype not in dtypes.INTEGERS):
            if node not in self._known and node.dtype in (*dtypes.INTEGERS, dtypes.bool_):
                found, whole = self._exact(node), range_of(node.dtype)
                # A result that may wrap round can be anything.
                self._known[node] = found if found and found.is_within(*whole) else whole
        return self._known[root]

    def equate(self, stand_in: Node, value: Node) -> None:
        if value.dtype in dtypes.INTEGERS:
            self._known[stand_in] = self(value)

    def _exact(self, node: Node) -> Interval | None:
        """The bounds if integers never wrapped, or None if they are not known."""
        if node.dtype == dtypes.bool_:
            return None
        operands = [self._known.get(x) for x in node.inputs]
        match node.op, operands:
            case "const", _:
                value = int(np.frombuffer(node.attr, node.dtype)[0])
                return Interval(value, value)
            case "weight", _ if node.attr.array.size:
                return Interval(int(node.attr.array.min()), int(node.attr.array.max()))
            case "arange", _:
                return Interval(node.attr, node.attr + node.shape[0] - 1)
            case "add", [Interval() as a, Interval() as b]:
                return Interval(a.low + b.low, a.high + b.high)
            case "mul", [Interval() as a, Interval() as b]:
                return _scaled(a, b) or _scaled(b, a)
            case "mod", [_, Interval() as divisor] if ix.low(divisor.low) > 0:
                return Interval(0, divisor.high - 1)
            case "select", [_, Interval() as a, Interval() as b]:
                return Interval(_lower(a.low, b.low), -_lower(-a.high, -b.high))
            case "reduce", [x] if node.attr[0] == "max":
                is_filled = all(ix.low(node.inputs[0].shape[axis]) > 0 for axis in node.attr[1])
                return x if is_filled else None
        return operands[0] if node.op in (*_MOVES, "cast") else None


def _scaled(x: Interval, factor: Interval) -> Interval | None:
    if factor.low != factor.high or any(len(ix.parts(n)[0]) > _MOST_TERMS for n in (*x, *factor)):
        return None
    if ix.low(factor.low) >= 0:
        return Interval(x.low * factor.low, x.high * factor.low)
    return Interval(x.high * factor.low, x.low * factor.low) if ix.high(factor.low) <= 0 else None


def _lower(a: Index, b: Index) -> Index:
    if ix.low(b - a) >= 0:
        return a
    return b if ix.low(a - b) >= 0 else min(ix.low(a), ix.low(b))
