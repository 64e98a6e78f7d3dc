"""The ways in which ranks can share one primitive.

As in an einsum, the axes of a node's result and of its operands have labels. Splitting one label
splits every axis that has it. If the result lacks it, each rank is left with a part of a sum.
"""

from collections.abc import Hashable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.distributed.layouts import PARTIAL, WHOLE, Layout, Shape, Split, base
from lumora.graph import Node

RESULT = -1
Labels = Sequence[Hashable | None]  # None marks an axis that cannot be split.


class Way(NamedTuple):
    result: Layout
    operands: tuple[Layout, ...]


def uniformly(node: Node, layout: Layout) -> Way:
    return Way(layout, (layout,) * len(node.inputs))


def splitting(node: Node, place: int, split: Split, ranks: int) -> Way | None:
    """The way in which the operand at `place`, or the `RESULT`, is split like this."""
    if node.op == "reshape":
        return _reshaping(node, place, split, ranks)
    if not node.inputs:
        return Way(split, ())
    labels, tensors = _labels(node), [*node.inputs, node]
    if (label := labels[place][split.axis]) is None:
        return None
    layouts: list[Layout] = [
        Split(own.index(label), split.block) if label in own else WHOLE for own in labels
    ]
    pairs = zip(layouts, tensors, strict=True)
    if not all(layout.fits(x.shape, ranks) for layout, x in pairs if isinstance(layout, Split)):
        return None
    if node.op in ("slice", "pad") and node.attr[0][split.axis] % (split.block * ranks) != 0:
        return None
    *operands, result = layouts
    if result is not WHOLE or (node.op == "reduce" and node.attr[0] != "sum"):
        return Way(result, tuple(operands))
    if node.op == "scatter":  # Each rank adds its own values, and one of them starts from `x`.
        return Way(PARTIAL, (PARTIAL, *operands[1:])) if node.attr == "add" else None
    return Way(PARTIAL, tuple(operands))


def summing_later(node: Node, partial: Sequence[bool]) -> Way | None:
    """The way in which a linear node leaves its `partial` operands to be summed after it."""
    operands = tuple(PARTIAL if x else WHOLE for x in partial)
    match node.op:
        case "add" | "reshape" | "permute" | "slice" | "call":
            is_linear = all(partial)
        case "pad":
            is_linear = not any(node.attr[1])
        case "reduce":
            is_linear = node.attr[0] == "sum"
        case "mul":
            is_linear = _is_plain_factor(node.inputs[partial[0]])
        case "div":
            is_linear = node.dtype.kind == "f" and partial[0] and _is_plain_factor(node.inputs[1])
        case "scatter" if node.attr == "add":
            is_linear = all(partial[:2]) and not any(partial[2:])
        case _:
            is_linear = False
    return Way(PARTIAL, operands) if is_linear else None


def is_zeros(node: Node) -> bool:
    return base(node).op == "const" and not any(base(node).attr)


def _is_plain_factor(node: Node) -> bool:
    """Parts of a sum that were each multiplied by infinity might add up to NaN."""
    if (source := base(node)).op != "const":
        return False
    return bool(0 < abs(np.frombuffer(source.attr, source.dtype)[0]) < np.inf)


def _labels(node: Node) -> list[Labels]:
    """Those of each operand, and then the result's."""
    x = node.inputs[0]
    own, its = range(len(node.shape)), range(len(x.shape))
    match node.op:
        case "permute":
            return [its, node.attr]
        case "broadcast":
            added = len(own) - len(its)
            return [[a + added if x.shape[a] == node.shape[a + added] else None for a in its], own]
        case "reduce":
            return [its, [a for a in its if a not in node.attr[1]]]
        case "slice":
            return [[a if node.attr[1][a] == 1 else None for a in own]] * 2
        case "window":
            kept = [None if a == node.attr[0] else a for a in its]
            return [kept, [*kept, None]]
        case "gather" | "scatter":
            return _indexing_labels(node)
        case "exchange" if len(own) > len(its):
            return [its, [None, *its]]
    return [own] * (len(node.inputs) + 1)


def indices_of(node: Node) -> tuple[Node, ...]:
    return node.inputs[1 if node.op == "gather" else 2 :]


def _indexing_labels(node: Node) -> list[Labels]:
    table, indices = node.inputs[0], indices_of(node)
    of_indices: Labels = [("index", a) for a in range(len(indices[0].shape))]
    of_table: list[Hashable | None] = list(range(len(table.shape)))
    for axis, followed in enumerate(followed_axes(node)):
        if followed is not None:
            of_table[axis] = of_indices[followed]
        elif node.attr == "set":
            of_table[axis] = None
    picked = [*of_indices, *of_table[len(indices) :]]
    if node.op == "gather":
        return [of_table, *[of_indices] * len(indices), picked]
    return [of_table, picked, *[of_indices] * len(indices), of_table]


def followed_axes(node: Node) -> list[int | None]:
    """For each index that only counts along one of its own axes, as `x[:, i]` has: that axis."""
    found: list[int | None] = []
    for index, size in zip(indices_of(node), node.inputs[0].shape, strict=False):
        spread = index.inputs[0] if index.op == "broadcast" else index
        counter = spread.inputs[0] if spread.op == "reshape" else spread
        axis = None
        if (counter.op, counter.attr, counter.shape) == ("arange", 0, (size,)):
            axes = range(len(index.shape) - len(spread.shape), len(index.shape))
            axis = next((a for a, n in zip(axes, spread.shape, strict=True) if n == size), None)
        found.append(None if axis in found else axis)
    return found


def _reshaping(node: Node, place: int, split: Split, ranks: int) -> Way | None:
    old, new = node.inputs[0].shape, node.shape
    other = _same_elements(split, *((new, old) if place == RESULT else (old, new)), ranks)
    if other is None:
        return None
    return Way(split, (other,)) if place == RESULT else Way(other, (split,))


def _same_elements(split: Split, old: Shape, new: Shape, ranks: int) -> Split | None:
    """In row-major order, a split deals out runs of elements whatever the shape."""
    run = split.block * prod(old[split.axis + 1 :])
    for axis in range(len(new)):
        row = prod(new[axis + 1 :])
        if row == 0 or (isinstance(run, int) and not isinstance(row, int)) or run % row != 0:
            continue
        if isinstance(block := run // row, int) and Split(axis, block).fits(new, ranks):
            return Split(axis, block)
    return None
