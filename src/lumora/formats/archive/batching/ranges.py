"""The minimum and maximum of each integer tensor, as expressions in the dynamic sizes.

`graph/integer_ranges.py` gives only numbers, which cannot show that `i % length` is below `length`.
The proof needs that for an index such as `arange(rows) * length + i % length`.
"""

from typing import NamedTuple

import numpy as np

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.index import Index
from lumora.graph.interval import integer_limits
from lumora.graph.node import Node, walk

_KEEP_VALUES = ("reshape", "permute", "broadcast", "slice", "window", "gather", "cast")
# Products of long sums of sizes would grow without end, and no index needs them.
_MAX_TERMS = 16


class SymbolicRange(NamedTuple):
    low: Index
    high: Index

    def is_within(self, low: Index, high: Index) -> bool:
        return ix.low(self.low - low) >= 0 and ix.low(high - self.high) >= 0

    def fits(self, dtype: dtypes.DType) -> bool:
        return self.is_within(*_range_of_type(dtype))


def _range_of_type(dtype: dtypes.DType) -> SymbolicRange:
    low, high = (0, 1) if dtype == dtypes.bool_ else integer_limits(dtype)
    return SymbolicRange(int(low), int(high))


class SymbolicRanges:
    """Computes each node's range once."""

    def __init__(self) -> None:
        self._known: dict[Node, SymbolicRange] = {}

    def of(self, root: Node) -> SymbolicRange:
        for node in walk([root], stop=lambda x: x in self._known or x.dtype not in dtypes.INTEGERS):
            if node not in self._known and node.dtype in (*dtypes.INTEGERS, dtypes.bool_):
                found, whole = self._unwrapped(node), _range_of_type(node.dtype)
                # A result that may wrap around can be anything.
                self._known[node] = found if found and found.fits(node.dtype) else whole
        return self._known[root]

    def alias(self, placeholder: Node, value: Node) -> None:
        """Give a scan body's placeholder the range of the value that it stands for."""
        if value.dtype in dtypes.INTEGERS:
            self._known[placeholder] = self.of(value)

    def _unwrapped(self, node: Node) -> SymbolicRange | None:
        """The range if integers never wrapped, or None if it is not known."""
        if node.dtype == dtypes.bool_:
            return None
        operands = [self._known.get(x) for x in node.inputs]
        match node.op, operands:
            case "const", _:
                value = int(np.frombuffer(node.attr, node.dtype)[0])
                return SymbolicRange(value, value)
            case "weight", _ if node.attr.array.size:
                return SymbolicRange(int(node.attr.array.min()), int(node.attr.array.max()))
            case "arange", _:
                return SymbolicRange(node.attr, node.attr + node.shape[0] - 1)
            case "add", [SymbolicRange() as a, SymbolicRange() as b]:
                return SymbolicRange(a.low + b.low, a.high + b.high)
            case "mul", [SymbolicRange() as a, SymbolicRange() as b]:
                return _scaled(a, b) or _scaled(b, a)
            case "mod", [_, SymbolicRange() as divisor] if ix.low(divisor.low) > 0:
                return SymbolicRange(0, divisor.high - 1)
            case "select", [_, SymbolicRange() as a, SymbolicRange() as b]:
                return SymbolicRange(_lower(a.low, b.low), -_lower(-a.high, -b.high))
            case "reduce", [x] if node.attr[0] == "max":
                is_nonempty = all(ix.low(node.inputs[0].shape[axis]) > 0 for axis in node.attr[1])
                return x if is_nonempty else None
        return operands[0] if node.op in _KEEP_VALUES else None


def _scaled(x: SymbolicRange, factor: SymbolicRange) -> SymbolicRange | None:
    """The range of a product, if `factor` is a single value of known sign."""
    if factor.low != factor.high or any(len(ix.parts(n)[0]) > _MAX_TERMS for n in (*x, *factor)):
        return None
    if ix.low(factor.low) >= 0:
        return SymbolicRange(x.low * factor.low, x.high * factor.low)
    is_negative = ix.high(factor.low) <= 0
    return SymbolicRange(x.high * factor.low, x.low * factor.low) if is_negative else None


def _lower(a: Index, b: Index) -> Index:
    """A value that is at most both: one of them, if their order is known."""
    if ix.low(b - a) >= 0:
        return a
    return b if ix.low(a - b) >= 0 else min(ix.low(a), ix.low(b))
