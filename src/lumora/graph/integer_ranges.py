"""Range analysis of a graph's integer nodes, which proves that many indices need no check."""

from collections.abc import Iterable, Mapping

from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.interval import Interval, hull, index_bounds, integer_limits
from lumora.graph.node import VIEWS, Node

Ranges = Mapping[Node, Interval]


def integer_ranges(nodes: Iterable[Node], known: Ranges) -> dict[Node, Interval]:
    """Bounds on the elements of each integer node. `nodes` must come after their inputs.

    An input that is not in `known` may hold any value of its type.
    """
    ranges = dict(known)
    for node in nodes:
        if node.dtype in dtypes.INTEGERS and node not in ranges:
            limits, exact = integer_limits(node.dtype), _exact_range(node, ranges)
            may_wrap = exact.low < limits.low or exact.high > limits.high
            ranges[node] = limits if may_wrap else exact
    return ranges


def _exact_range(node: Node, ranges: Ranges) -> Interval:
    """The range that `node` would have if integers never wrapped."""
    if node.op == "const":
        return hull(int(dtypes.from_bytes(node.attr, node.dtype)))
    if node.op == "arange":
        return hull(ix.low(node.attr), ix.high(node.attr + node.shape[0] - 1))
    if node.op == "select":
        return _select_range(node, ranges)
    if node.op == "cast" and node.inputs[0].dtype == dtypes.bool_:
        return Interval(0, 1)
    if not node.inputs or node.inputs[0] not in ranges:
        return Interval()
    first = ranges[node.inputs[0]]
    if node.op == "pad":
        return hull(*first, int(dtypes.from_bytes(node.attr[1], node.dtype)))
    if node.op in (*VIEWS, "gather", "call", "cast", "bitcast"):
        return first
    if node.op == "scatter" and node.attr == "set":
        return hull(*first, *ranges[node.inputs[1]])
    if node.op == "reduce":
        kind, axes = node.attr
        terms = index_bounds(ix.count(node.inputs[0].shape[axis] for axis in axes))
        if kind == "sum":
            return first.times(terms)
        return first if kind == "max" and terms.low > 0 else Interval()
    return _binary_range(node.op, first, ranges.get(node.inputs[-1], Interval()))


def _binary_range(op: str, a: Interval, b: Interval) -> Interval:
    if op == "add":
        return a.plus(b)
    if op == "mul":
        return a.times(b)
    if op == "bitand" and max(a.low, b.low) >= 0:
        return Interval(0, min(mask.high for mask in (a, b) if mask.low >= 0))
    if op == "div" and b.low > 0:
        return hull(*(x // y for x in a for y in b))
    if op == "mod" and b.low > 0:
        return Interval(0, b.high - 1)
    return Interval()


def _select_range(node: Node, ranges: Ranges) -> Interval:
    """A branch that the condition compares is bounded by it, as in `minimum` and `clip`."""
    condition, if_true, if_false = node.inputs
    (true_low, true_high), (false_low, false_high) = ranges[if_true], ranges[if_false]
    if condition.op == "less" and condition.inputs[0] in ranges:
        left, right = condition.inputs
        if if_true is left:
            true_high = min(true_high, ranges[right].high - 1)
        if if_true is right:
            true_low = max(true_low, ranges[left].low + 1)
        if if_false is left:
            false_low = max(false_low, ranges[right].low)
        if if_false is right:
            false_high = min(false_high, ranges[left].high)
    return hull(true_low, true_high, false_low, false_high)
