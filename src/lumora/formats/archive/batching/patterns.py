"""Recognising what some library functions trace to, where the proof must treat it as a whole.

For example, `stack([rows, i])[..., 0]` is `rows`, though the stack has no single step per row.
"""

from collections.abc import Iterator

import numpy as np

from lumora.graph import dtypes, primitives
from lumora.graph import index as ix
from lumora.graph.index import Index, Shape
from lumora.graph.node import Node


def _unviewed(node: Node) -> Node:
    """`node` without its reshapes and broadcasts: a tensor with the same set of values."""
    while node.op in ("reshape", "broadcast"):
        node = node.inputs[0]
    return node


def fill_value(node: Node) -> Index | None:
    """The integer or symbolic size that every element of a tensor is, if that is evident."""
    node = _unviewed(node)
    if node.op == "const" and node.dtype in (*dtypes.INTEGERS, dtypes.bool_):
        return int(np.frombuffer(node.attr, node.dtype)[0])
    return node.attr if node.op == "arange" and node.shape == (1,) else None


def filled(size: Index, shape: Shape) -> Node:
    """The inverse of `fill_value`, for int64."""
    return primitives.broadcast(primitives.reshape(primitives.arange(1, size), ()), shape)


def position_limit(node: Node) -> Index | None:
    """The `limit` of `arange(...) < limit`."""
    is_test = node.op == "less" and _unviewed(node.inputs[0]).op == "arange"
    return fill_value(node.inputs[1]) if is_test else None


def index_tested_for_sign(node: Node) -> Node | None:
    """The `i` of `where(i < 0, ..., i)`, which is how negative indices are wrapped or refused."""
    if node.op != "select" or node.dtype not in dtypes.INTEGERS:
        return None
    test, _, index = node.inputs
    is_test = test.op == "less" and test.inputs[0] is index and fill_value(test.inputs[1]) == 0
    return index if is_test else None


def simplified(node: Node) -> Node | None:
    """An equal node that is easier to reason about."""
    if node.op == "scatter" and 0 in node.inputs[1].shape:
        return node.inputs[0]
    if node.op == "slice" and node.dtype in dtypes.INTEGERS and node.shape[-1] == 1:
        (*starts, column), steps = node.attr
        is_whole = node.shape[:-1] == node.inputs[0].shape[:-1] and set(steps) == {1}
        if is_whole and set(starts) <= {0} and isinstance(column, int):
            return _column(node.inputs[0], column)
    return None


def _column(stacked: Node, column: int) -> Node | None:
    """One of the indices that were stacked along the last axis, as for ONNX's GatherND.

    A stack traces to its parts, each padded to the whole shape, and a `select` by position.
    """
    if stacked.op == "weight":
        return primitives.weight(stacked.attr.array[..., column : column + 1])
    while stacked.op == "select":
        test = stacked.inputs[0]
        test = test.inputs[0] if test.op == "broadcast" else test
        if test.op != "less" or test.shape != stacked.shape[-1:]:
            return None
        positions, end = test.inputs[0], fill_value(test.inputs[1])
        if positions.op != "arange" or positions.attr != 0 or not isinstance(end, int):
            return None
        stacked = stacked.inputs[1 if column < end else 2]
    if stacked.op != "pad" or stacked.attr[0][-1] != column:
        return None
    return stacked.inputs[0] if stacked.inputs[0].shape == (*stacked.shape[:-1], 1) else None


def is_assertion(gather: Node) -> bool:
    """A graph asserts by looking up `True` at an index that is out of range if a claim fails."""
    table, index = gather.inputs[:2]
    is_booleans = table.op == "weight" and table.dtype == dtypes.bool_ and len(table.shape) == 1
    return is_booleans and not index.shape and bool(table.attr.array.all())


def claims(assertion: Node) -> Iterator[Node]:
    """Split an assertion into tensors, each of which must be all true or all false for it to hold.

    This looks through `&`, `~` and `all`, so that no reduction over the rows remains.
    """
    table, index = assertion.inputs
    failures = _failures(index, ix.high(table.shape[0]))
    if failures is None:
        yield index
        return
    stack, seen = [(failure, False) for failure in failures], set[tuple[Node, bool]]()
    while stack:
        node, required = item = stack.pop()
        if item in seen:
            continue
        seen.add(item)
        if node.op in ("reshape", "broadcast") and ix.low(ix.count(node.shape)) > 0:
            stack.append((node.inputs[0], required))
        elif node.op == "select" and [*map(fill_value, node.inputs[1:])] == [0, 1]:
            stack.append((node.inputs[0], not required))  # This is how `~` traces.
        elif node.op == "bitand" and required:
            stack += [(x, True) for x in node.inputs]
        elif not required and (operand := _operand_of_any(node)):
            stack.append((operand, False))
        else:
            yield node


def _failures(index: Node, size: int) -> list[Node] | None:
    """The booleans in an index of the form `size * sum(failures)`."""
    if index.op != "mul" or index.dtype.itemsize < 4:
        return None
    total = next((a for a, b in (index.inputs, index.inputs[::-1]) if fill_value(b) == size), None)
    failures, stack, seen = [], [total], set[Node]()
    while stack:
        # A sum that repeats its parts could wrap around to zero.
        if (node := stack.pop()) is None or (node.op == "add" and node in seen):
            return None
        seen.add(node)
        if node.op == "add":
            stack += node.inputs
        elif node.op == "cast" and node.inputs[0].dtype == dtypes.bool_:
            failures.append(node.inputs[0])
        elif fill_value(node) != 0:
            return None
    return failures


def _operand_of_any(node: Node) -> Node | None:
    """The `x` of `any(x)`, which traces to the maximum of `x` as bytes."""
    if node.op != "cast" or (source := node.inputs[0]).dtype != dtypes.uint8:
        return None
    if source.op == "reduce" and source.attr[0] == "max":
        source = source.inputs[0]
    is_from_booleans = source.op == "cast" and source.inputs[0].dtype == dtypes.bool_
    return source.inputs[0] if is_from_booleans else None
