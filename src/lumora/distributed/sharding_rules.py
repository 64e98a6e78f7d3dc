"""The sharding rule of each primitive: which shardings of its operands and result go together.

As in an einsum, the axes of a node's operands and result have labels. Sharding one label shards
every axis that has it. If the result lacks that label, each rank is left with a partial sum.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.distributed.comm_ops import strip_views
from lumora.distributed.sharding import PARTIAL, REPLICATED, Shape, Sharded, Sharding
from lumora.graph import Node
from lumora.graph.primitives import first_index_position

RESULT = -1  # In place of an operand's position.
Labels = Sequence[Hashable | None]  # None marks an axis that cannot be sharded.


class Strategy(NamedTuple):
    """One way to compute a node, with each rank working on its own shards."""

    result: Sharding
    operands: tuple[Sharding, ...]


def uniform(node: Node, sharding: Sharding) -> Strategy:
    return Strategy(sharding, (sharding,) * len(node.inputs))


def sharded_strategy(node: Node, position: int, sharded: Sharded, ranks: int) -> Strategy | None:
    """The strategy, if any, in which the operand at `position`, or the `RESULT`, is `sharded`."""
    if not node.inputs:
        return Strategy(sharded, ())
    if node.op == "reshape" and position == RESULT:
        operand = _reshaped(sharded, node.shape, node.inputs[0].shape, ranks)
        return operand and Strategy(sharded, (operand,))
    if node.op == "reshape":
        reshaped = _reshaped(sharded, node.inputs[0].shape, node.shape, ranks)
        return reshaped and Strategy(reshaped, (sharded,))

    all_labels = _labels(node)
    label = all_labels[position][sharded.axis]
    if label is None:
        return None
    shardings: list[Sharding] = [
        Sharded(labels.index(label), sharded.block) if label in labels else REPLICATED
        for labels in all_labels
    ]
    for x, sharding in zip([*node.inputs, node], shardings, strict=True):
        if isinstance(sharding, Sharded) and not sharding.divides(x.shape, ranks):
            return None
    # An offset must be a whole number of cycles, or elements would move to another rank.
    if node.op in ("slice", "pad") and node.attr[0][sharded.axis] % (sharded.block * ranks) != 0:
        return None
    *operands, result = shardings
    # A max or product over the sharded axis is replicated: `partition` combines the ranks' results.
    if result is not REPLICATED or (node.op == "reduce" and node.attr[0] != "sum"):
        return Strategy(result, tuple(operands))
    if node.op == "scatter":  # Each rank adds its own values, and only one starts from the base.
        return Strategy(PARTIAL, (PARTIAL, *operands[1:])) if node.attr == "add" else None
    return Strategy(PARTIAL, tuple(operands))


def partial_strategy(node: Node, is_partial: Sequence[bool]) -> Strategy | None:
    """If the node is linear in its partial operands, the all-reduce can wait until after it."""
    match node.op:
        case "add" | "reshape" | "permute" | "slice" | "call":
            is_linear = all(is_partial)
        case "pad":
            is_linear = not any(node.attr[1])  # The fill value's bytes are all zero.
        case "reduce":
            is_linear = node.attr[0] == "sum"
        case "mul":
            is_linear = _is_safe_factor(node.inputs[1 if is_partial[0] else 0])
        case "div":
            is_linear = node.dtype.kind == "f" and is_partial[0] and _is_safe_factor(node.inputs[1])
        case "scatter" if node.attr == "add":
            is_linear = all(is_partial[:2]) and not any(is_partial[2:])
        case _:
            is_linear = False
    operands = tuple(PARTIAL if x else REPLICATED for x in is_partial)
    return Strategy(PARTIAL, operands) if is_linear else None


def is_zeros(node: Node) -> bool:
    source = strip_views(node)
    return source.op == "const" and not any(source.attr)


def batch_axes(node: Node) -> list[int | None]:
    """For each index of a gather or scatter, the axis along which it merely counts, if it does.

    The first index of `x[arange(n), i]` is one: element `k` reads row `k`, so they shard together.
    """
    found: list[int | None] = []
    indices = node.inputs[first_index_position(node) :]
    for index, size in zip(indices, node.inputs[0].shape, strict=False):
        column = index.inputs[0] if index.op == "broadcast" else index
        counter = column.inputs[0] if column.op == "reshape" else column
        axis = None
        if counter.op == "arange" and counter.attr == 0 and counter.shape == (size,):
            sizes = enumerate(column.shape, len(index.shape) - len(column.shape))
            axis = next((a for a, n in sizes if n == size), None)
        found.append(None if axis in found else axis)
    return found


def _is_safe_factor(node: Node) -> bool:
    """A finite, non-zero constant. Partial sums that were scaled by infinity may add up to NaN."""
    source = strip_views(node)
    return source.op == "const" and 0 < abs(np.frombuffer(source.attr, source.dtype)[0]) < np.inf


def _labels(node: Node) -> list[Labels]:
    """The labels of each operand, and then those of the result."""
    x = node.inputs[0]
    x_axes, result_axes = range(len(x.shape)), range(len(node.shape))
    added = len(result_axes) - len(x_axes)
    match node.op:
        case "permute":
            return [x_axes, node.attr]
        case "broadcast":
            kept = [a + added if x.shape[a] == node.shape[a + added] else None for a in x_axes]
            return [kept, result_axes]
        case "reduce":
            return [x_axes, [a for a in x_axes if a not in node.attr[1]]]
        case "slice":
            kept = [a if step == 1 else None for a, step in enumerate(node.attr[1])]
            return [kept, kept]
        case "window":
            kept = [None if a == node.attr[0] else a for a in x_axes]
            return [kept, [*kept, None]]
        case "gather" | "scatter":
            return _indexing_labels(node)
        case "exchange" if added:  # An all-gather along another axis of the mesh.
            return [x_axes, [None, *x_axes]]
    return [result_axes] * (len(node.inputs) + 1)


def _indexing_labels(node: Node) -> list[Labels]:
    table, indices = node.inputs[0], node.inputs[first_index_position(node) :]
    index_labels: Labels = [("index", a) for a in range(len(indices[0].shape))]
    table_labels: list[Hashable | None] = list(range(len(table.shape)))
    for axis, batch_axis in enumerate(batch_axes(node)):
        if batch_axis is not None:
            table_labels[axis] = index_labels[batch_axis]
        elif node.attr == "set":  # A rank can mask another's write only by adding zero.
            table_labels[axis] = None
    value_labels = [*index_labels, *table_labels[len(indices) :]]
    of_indices = [index_labels] * len(indices)
    if node.op == "gather":
        return [table_labels, *of_indices, value_labels]
    return [table_labels, value_labels, *of_indices, table_labels]


def _reshaped(sharded: Sharded, old: Shape, new: Shape, ranks: int) -> Sharded | None:
    """The sharding of the shape `new` that gives each rank the same elements, if there is one."""
    run = sharded.block * prod(old[sharded.axis + 1 :])  # Consecutive elements on one rank.
    for axis in range(len(new)):
        stride = prod(new[axis + 1 :])
        only_stride_is_dynamic = isinstance(run, int) and not isinstance(stride, int)
        if stride == 0 or only_stride_is_dynamic or run % stride != 0:
            continue
        block = run // stride
        if isinstance(block, int) and Sharded(axis, block).divides(new, ranks):
            return Sharded(axis, block)
    return None
