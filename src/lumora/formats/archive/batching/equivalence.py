"""Deciding whether two programs for one row are the same function, by value numbering.

Each node gets a number, such that nodes with equal numbers have equal elements in row-major order.
Tracing a batch of one row takes short cuts that tracing a symbolic batch cannot: it omits views
of axes of size 1, and folds small constants. So the numbering ignores both differences.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lumora.errors import BoundsError
from lumora.formats.archive.batching.ranges import SymbolicRange
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.dtypes import Array
from lumora.graph.index import Index
from lumora.graph.interpreter import interpret
from lumora.graph.node import ELEMENTWISE, VIEWS, Node, Weight, walk

# Constants of up to this many elements are folded. Importers fold only far smaller ones.
_MAX_FOLDED = 4096
# Large weights are compared in full only if they start the same, so most are never read.
_PREFIX_ELEMENTS = 64


class _Operation(NamedTuple):
    """What determines a value. `operands` are value numbers."""

    op: str
    dtype: Any
    elements: Index
    settings: Any
    operands: tuple[int, ...] = ()


class ValueNumbering:
    """Numbers the nodes of several programs together, so that they can be compared."""

    def __init__(self) -> None:
        self._numbers: dict[_Operation, int] = {}
        # The next three are indexed by value number.
        self._operations: list[tuple[_Operation, str]] = []  # Each with a source line.
        self._constants: dict[int, Array] = {}  # Flat, or a scalar that fills the tensor.
        self._fills: dict[int, Index] = {}  # The integer or size that fills an int64 tensor.
        self._weights_by_prefix: dict[Any, list[Weight]] = {}
        self._nodes: dict[Node, int] = {}

    def first_difference(self, one: Node, other: Node) -> str | None:
        """The line at which the two begin to differ, or None if they are equal."""
        a, b = (self._number(node, self._nodes, 0) for node in (one, other))
        if a == b:
            return None if one.shape == other.shape else one.line
        while True:  # Descend while the operations are the same, and only their operands differ.
            (left, line), (right, other_line) = self._operations[a], self._operations[b]
            pairs = [(x, y) for x, y in zip(left.operands, right.operands, strict=False) if x != y]
            if left[:-1] != right[:-1] or not pairs:
                # The later number is made from the earlier one, if either is.
                return line if a > b else other_line
            a, b = pairs[0]

    def _number(self, root: Node, known: dict[Node, int], depth: int) -> int:
        """Number `root`, which is inside `depth` scans. `known` has the innermost's inputs."""
        for node in walk([root], stop=known.__contains__):
            if node not in known:
                operands = [known[x] for x in node.inputs]
                if node.op == "scan":
                    known[node] = self._scan(node, operands, depth + 1)
                else:
                    known[node] = self._value(node, operands)
        return known[root]

    def _intern(self, node: Node, op: str, settings: Any, operands: Sequence[int] = ()) -> int:
        """The number of an operation with `node`'s type, which is new unless it was seen before."""
        operation = _Operation(op, node.dtype, ix.count(node.shape), settings, tuple(operands))
        if operation not in self._numbers:
            self._numbers[operation] = len(self._operations)
            self._operations.append((operation, node.line))
        return self._numbers[operation]

    def _scan(self, node: Node, operands: list[int], depth: int) -> int:
        """Scans are equal if their bodies are, with carries and rows numbered by position."""
        loop = node.attr
        # What is captured keeps its number, so it does not matter what was hoisted from the body.
        inner = dict(zip(loop.body.inputs, operands, strict=True))
        varying = loop.carries + loop.sequences
        for position, x in enumerate(loop.body.inputs[:varying]):
            inner[x] = self._intern(x, "body input", (depth, position))
        results = [self._number(x, inner, depth) for x in loop.body.outputs]
        settings = loop.carries, loop.sequences, loop.length, loop.reverse, loop.ends_early
        return self._intern(node, "scan", settings, [*operands[:varying], *results])

    def _value(self, node: Node, operands: list[int]) -> int:
        """The number of its operand, if it changes nothing, or else of its simplest form."""
        if (settings := _settings(node)) is None:
            return operands[0]
        if (size := self._fill(node, operands)) is not None:
            if isinstance(size, int):
                return self._constant(node, np.array(size, node.dtype))
            number = self._intern(node, "size", size)
            self._fills[number] = size
            return number
        if (values := self._folded(node, operands)) is not None:
            return self._constant(node, values)
        if node.op == "weight":
            return self._weight(node)
        return self._intern(node, node.op, settings, operands)

    def _fill(self, node: Node, operands: list[int]) -> Index | None:
        """The size that fills a tensor, if it is a sum or a product of other sizes."""
        if node.op == "arange" and node.shape == (1,):
            size: Index = node.attr
        elif not operands or any(x not in self._fills for x in operands):
            return None
        elif node.op in ("add", "mul"):
            a, b = (self._fills[x] for x in operands)
            size = a + b if node.op == "add" else a * b
        else:
            return self._fills[operands[0]] if node.op == "broadcast" else None
        return size if SymbolicRange(size, size).fits(node.dtype) else None

    def _folded(self, node: Node, operands: list[int]) -> Array | None:
        """The node's values, if it is small or uniform, and its operands are constants."""
        if node.op in ("input", "state", "result") or not self._constants.keys() >= {*operands}:
            return None
        values = [self._constants[x] for x in operands]
        # Uniform operands give a uniform result of any size, so one element is computed.
        if values and not any(x.ndim for x in values) and node.op != "pad":
            if node.op in VIEWS:
                return values[0]
            if node.op in ELEMENTWISE:
                scalar = Node(node.op, node.inputs, node.dtype, (), None, node.line)
                return interpret([scalar], dict(zip(node.inputs, values, strict=True)), {})[0]
        counts = [ix.count(x.shape) for x in (node, *node.inputs)]
        if not all(isinstance(count, int) and 0 < count <= _MAX_FOLDED for count in counts):
            return None
        given = {
            x: np.broadcast_to(flat, ix.count(x.shape)).reshape(x.shape)  # type: ignore[arg-type]
            for x, flat in zip(node.inputs, values, strict=True)
        }
        try:
            return interpret([node], given, {})[0]
        except (BoundsError, KeyError):  # It fails as it runs, or it needs a dynamic size.
            return None

    def _constant(self, node: Node, values: Array) -> int:
        """Constants are numbered by their bytes. One whose elements are all equal keeps one."""
        flat: Array = np.reshape(values, -1)
        data, first = flat.tobytes(), flat[:1].tobytes()
        if data == first * flat.size:
            flat, data = flat[:1].reshape(()), first
        number = self._intern(node, "constant", data)
        self._constants[number] = flat
        if node.dtype == dtypes.int64 and not flat.ndim:
            self._fills[number] = int(flat)
        return number

    def _weight(self, node: Node) -> int:
        """Weights are numbered by their values, since each trace may have made its own copy."""
        array = node.attr.array
        prefix = array.dtype, array.size, array.flat[:_PREFIX_ELEMENTS].tobytes()
        alike = self._weights_by_prefix.setdefault(prefix, [])
        if node.attr not in alike:
            for other in alike:
                if _same_bits(other.array, array):
                    return self._intern(node, "weight", other)
            alike.append(node.attr)
        return self._intern(node, "weight", node.attr)


def _same_bits(a: Array, b: Array) -> bool:
    bits = f"u{a.itemsize}"
    return bool(np.array_equal(a.view(bits).reshape(-1), b.view(bits).reshape(-1)))


def _squeezed(sizes: Sequence[Index]) -> tuple[Index, ...]:
    return tuple(size for size in sizes if size != 1)


def _settings(node: Node) -> Any:
    """What a node does to its operands, ignoring axes of size 1. None if it changes no element."""
    if node.op in ELEMENTWISE:
        return ()
    if not node.inputs or node.op == "result":
        return (node.attr,)
    source = node.inputs[0].shape
    axes = [axis for axis, size in enumerate(source) if size != 1]
    if node.op in ("gather", "scatter"):
        indexed = len(node.inputs) - (1 if node.op == "gather" else 2)
        return node.attr, source[:indexed], ix.count(source[indexed:])
    if node.op == "window":
        axis, *spacing = node.attr
        return ix.count(source[:axis]), source[axis], node.shape[-1], *spacing
    if node.op == "permute":
        order = [axes.index(axis) for axis in node.attr if axis in axes]
        return None if order == sorted(order) else (_squeezed(source), tuple(order))
    if node.op == "slice":
        views = tuple((source[i], node.shape[i], node.attr[0][i], node.attr[1][i]) for i in axes)
        is_whole = all((size, start, step) == (old, 0, 1) for old, size, start, step in views)
        return None if is_whole and ix.count(node.shape) == ix.count(source) else views
    if node.op == "reshape" or _squeezed(node.shape) == _squeezed(source):
        return None
    if node.op == "reduce":
        return node.attr[0], tuple((source[axis], axis in node.attr[1]) for axis in axes)
    if node.op == "pad":
        widths = zip(source, node.shape, node.attr[0], strict=True)
        return node.attr[1], tuple(width for width in widths if width != (1, 1, 0))
    assert node.op == "broadcast"
    pairs = zip((1,) * (len(node.shape) - len(source)) + source, node.shape, strict=True)
    return tuple(pair for pair in pairs if pair != (1, 1))
