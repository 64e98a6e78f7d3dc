"""Builds one boolean node that says whether every gather and scatter index is in bounds.

Indices that range analysis proves safe are left out. Equal nodes are shared, so layers that use the
same indices share one check. A scan accumulates the checks of its body in an extra carry.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

from lumora.graph import dtypes, interval, primitives, rewriting
from lumora.graph import index as ix
from lumora.graph.integer_ranges import Ranges, integer_ranges
from lumora.graph.node import Graph, Node, indices_of, make, walk
from lumora.graph.primitives import broadcast, constant, elementwise


class CheckedRoots(NamedTuple):
    """`roots` equal the original roots, but share their scans with `in_range`.

    Use them in place of the originals, or each scan that has a check will run twice.
    """

    roots: tuple[Node, ...]
    in_range: Node | None  # None if no index can be out of bounds.


def check_indices(roots: Sequence[Node]) -> CheckedRoots:
    """A boolean scalar that is true if every index under `roots` is in bounds."""
    return _check(roots, {})


def _check(roots: Sequence[Node], known: Ranges) -> CheckedRoots:
    nodes = walk(roots)
    ranges = integer_ranges(nodes, known)

    def add_carries(node: Node, inputs: tuple[Node, ...]) -> Node | None:
        if node.op == "scan":
            return _checked_scan(node, inputs, ranges)
        if node.op == "result" and node.attr >= node.inputs[0].attr.carries:
            # Stacked results come after the carries, so a new carry moves them along.
            added = inputs[0].attr.carries - node.inputs[0].attr.carries
            return make("result", inputs, node.dtype, node.shape, node.attr + added, node.line)
        return None

    new = rewriting.rewrite(roots, add_carries)
    checks = []
    for node in nodes:
        if node.op == "scan" and new[node].attr is not node.attr:
            checks.append(primitives.scan_result(new[node], node.attr.carries))
        checks += [_all_in_bounds(new[index], size) for index, size in _unproven(node, ranges)]
    in_range = reduce(partial(elementwise, "bitand"), dict.fromkeys(checks)) if checks else None
    return CheckedRoots(tuple(new[x] for x in roots), in_range)


def _checked_scan(scan: Node, inputs: tuple[Node, ...], ranges: Ranges) -> Node | None:
    """`scan` with a last carry that says whether all indices so far were in bounds, if needed."""
    body, carries = scan.attr.body, scan.attr.carries
    # Sequences and captured values keep their ranges inside the body. Carries do not.
    operands = zip(body.inputs[carries:], scan.inputs[carries:], strict=True)
    known = {inner: ranges[outer] for inner, outer in operands if outer in ranges}
    outputs, in_range = _check(body.outputs, known)
    if in_range is None:
        return None

    def with_carry(nodes: tuple[Node, ...], carry: Node) -> tuple[Node, ...]:
        return (*nodes[:carries], carry, *nodes[carries:])

    before = primitives.placeholder(dtypes.bool_, ())
    after = elementwise("bitand", before, in_range)
    body = Graph(with_carry(body.inputs, before), with_carry(outputs, after))
    loop = replace(scan.attr, body=body, carries=carries + 1)
    inputs = with_carry(inputs, constant(True, dtypes.bool_))
    return make("scan", inputs, scan.dtype, scan.shape, loop, scan.line)


def _unproven(node: Node, ranges: Ranges) -> Iterator[tuple[Node, ix.Index]]:
    """The indices of `node` that may be out of bounds, each with the size of its axis."""
    for axis, given in enumerate(indices_of(node)):
        index, size = distinct_elements(given), node.inputs[0].shape[axis]
        first, last = map(int, ranges[index])
        if index.op == "arange":  # Its ends may move together with a dynamic size.
            first, last = index.attr, index.attr + index.shape[0] - 1
        is_proven = ix.low(first + size) >= 0 and ix.high(last - size) < 0
        if not (is_proven or _is_remainder(index, size)) and ix.high(ix.count(index.shape)) > 0:
            yield index, size


def _is_remainder(index: Node, size: ix.Index) -> bool:
    """Whether `index` is something modulo `size`. Ranges cannot say that of a dynamic size."""
    if index.op != "mod" or ix.low(size) < 1:
        return False
    divisor = distinct_elements(index.inputs[1])
    if divisor.op == "cast" and ix.high(size) <= interval.integer_limits(divisor.dtype).high:
        divisor = distinct_elements(divisor.inputs[0])
    return divisor is primitives.arange(1, size)


def _all_in_bounds(index: Node, size: ix.Index) -> Node:
    """A scalar that says whether `-size <= index < size` for every element."""
    index = widened(index, size)

    def bound(value: ix.Index) -> Node:
        if isinstance(value, int):
            return full(index.shape, value, index.dtype)
        scalar = primitives.reshape(primitives.arange(1, value), ())
        return broadcast(primitives.cast(scalar, index.dtype), index.shape)

    is_inside = elementwise("less", index, bound(size))
    if index.dtype.kind == "i":
        is_inside = elementwise("bitand", is_inside, elementwise("less", bound(-size - 1), index))
    if not index.shape:
        return is_inside
    zeros, ones = (full(index.shape, value, dtypes.int32) for value in (0, 1))
    is_outside = elementwise("select", is_inside, zeros, ones)
    any_outside = primitives.reduce("max", is_outside, range(len(index.shape)))
    return elementwise("less", any_outside, constant(1, dtypes.int32))


def distinct_elements(index: Node) -> Node:
    """`index` without the views that only repeat or rearrange its elements."""
    while index.op in ("reshape", "permute", "broadcast"):
        if index.op == "broadcast" and ix.low(ix.count(index.shape)) <= 0:
            break  # A broadcast that may be empty may use none of its operand's elements.
        index = index.inputs[0]
    return index


def full(shape: ix.Shape, value: float, dtype: dtypes.DType) -> Node:
    return broadcast(constant(value, dtype), shape)


def widened(index: Node, size: ix.Index) -> Node:
    """`index` in a type that can represent `size`."""
    fits = ix.high(size) <= interval.integer_limits(index.dtype).high
    return index if fits else primitives.cast(index, dtypes.int64)
