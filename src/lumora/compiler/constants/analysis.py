"""Finds the nodes that are the same in every call, and what it would cost to store each."""

from collections import Counter
from math import prod
from typing import NamedTuple

import numpy as np

from lumora.compiler.constants import shapes
from lumora.compiler.constants.derived import is_host_weight
from lumora.compiler.constants.shapes import CompactShape
from lumora.graph import dtypes
from lumora.graph.node import ELEMENTWISE, UNARY, VIEWS, Graph, Node

# An array of this many elements takes microseconds to compute and no memory worth counting, so it
# may be computed at every start, and stored even if its sources are smaller.
SMALL_ELEMENTS = 1 << 16
# The interpreter materialises intermediate results, which may outgrow the weights by this factor.
_MAX_TEMPORARY_GROWTH = 4

_EVALUATED = {*ELEMENTWISE, *VIEWS, "reduce", "gather", "scatter"}


class Trait:
    """Bits for what goes into a constant. They are plain integers, since `enum.Flag` is slow."""

    WEIGHT = 1  # Without this it is made from literals and positions alone.
    ARITHMETIC = 2  # Anything but a view, or a cast that loses nothing.
    REARRANGED = 4  # A view that kernels cannot index cheaply, or that keeps a weight unpacked.
    PERMUTED = 8  # Its elements are no longer in the order of memory.
    CONVERTED = 16  # A cast that loses nothing.
    NOT_AFFINE = 32  # A selection or a division of something that varies.
    MASK = 64  # A condition on positions, by which kernels may skip blocks.


class Constant(NamedTuple):
    shape: CompactShape
    traits: int
    # The bytes of weights that a call reads for it. Readers of one value share its bytes, so no
    # set of constants can claim more than the weights hold.
    source_bytes: float
    largest_weight: int = 0  # In elements, as are the next two.
    largest_temporary: int = 0
    largest_expensive: int = 0  # The largest result of a reduction or a transcendental function.

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_view(self) -> bool:
        """Whether it only moves the elements of one weight."""
        mask = Trait.WEIGHT | Trait.ARITHMETIC | Trait.CONVERTED
        return self.traits & mask == Trait.WEIGHT

    @property
    def is_affordable(self) -> bool:
        """Whether computing it takes memory in proportion to the weights."""
        allowed = _MAX_TEMPORARY_GROWTH * self.largest_weight, self.source_bytes, SMALL_ELEMENTS
        return self.largest_temporary <= max(allowed)


class Constants:
    """A graph's constants. For a scan's body, `outside_readers` counts their readers elsewhere."""

    def __init__(self, graph: Graph, outside_readers: Counter[Node]) -> None:
        self.graph, self.nodes = graph, graph.nodes()
        self.readers = Counter([x for node in self.nodes for x in node.inputs])
        self.readers.update(graph.results)
        self.readers.update(outside_readers)
        self.found: dict[Node, Constant] = {}
        for node in self.nodes:
            if node.inputs and not (node.inputs[-1] in self.found and node.op in _EVALUATED):
                continue
            if 0 not in node.shape and (constant := self._describe(node)):
                self.found[node] = constant

    def fits_its_sources(self, node: Node) -> bool:
        """Whether a call reads no more if this constant is stored than if it is computed."""
        constant = self.found[node]
        # Padding is read as if it were there, so a weight may take on as much as its own size.
        allowed = constant.source_bytes * (2 if constant.is_view else 1)
        return constant.size * node.dtype.itemsize <= round(allowed)

    def _describe(self, node: Node) -> Constant | None:
        if not node.inputs:
            return _describe_leaf(node)
        if len(node.inputs) > 1 and not all(x in self.found for x in node.inputs):
            return None
        operands = [self.found[x] for x in node.inputs]
        if (shape := _compact_shape(node, operands)) is None:
            return None
        if node.op in ("broadcast", "reshape", "permute"):  # Most constants are one of these.
            source, readers = operands[0], self.readers[node.inputs[0]]
            traits = self._traits(node, source.traits, shape)
            return Constant(shape, traits, source.source_bytes / readers, *source[3:])
        traits, source_bytes, weight, temporary, expensive = 0, 0.0, 0, 0, 0
        for x, operand in zip(node.inputs, operands, strict=True):
            traits |= operand.traits
            source_bytes += operand.source_bytes / self.readers[x]
            weight = max(weight, operand.largest_weight)
            temporary = max(temporary, operand.largest_temporary, _materialised(node, x, operand))
            expensive = max(expensive, operand.largest_expensive)
        if node.op in ("slice", "gather"):
            source_bytes = _bytes_of_part(node, operands[0])
        if node.op == "reduce" or (node.op in UNARY and prod(shape) > 1):
            expensive = max(expensive, prod(shape))
        traits = self._traits(node, traits, shape)
        return Constant(shape, traits, source_bytes, weight, temporary, expensive)

    def _traits(self, node: Node, traits: int, shape: CompactShape) -> int:
        """Those of `node`, given all those of its operands."""
        op, first = node.op, node.inputs[0]
        if op == "permute":
            return traits | Trait.PERMUTED
        if op == "reshape":
            is_copy = traits & Trait.PERMUTED and shapes.merges_axes(first.shape, node.shape)
            return traits | Trait.REARRANGED if is_copy else traits
        if op == "pad" or (op == "slice" and min(node.attr[1]) < 0):
            return traits | Trait.REARRANGED
        if op in VIEWS:
            return traits
        if op == "bitcast" or is_widening(node):
            return traits | Trait.CONVERTED
        traits = traits & ~Trait.PERMUTED | Trait.ARITHMETIC
        if op == "reduce":
            return traits & ~Trait.MASK
        if op in ("select", "div", "mod") and prod(shape) > 1:
            traits |= Trait.NOT_AFFINE
        return traits | Trait.MASK if self._is_mask(node, traits, shape) else traits

    def _is_mask(self, node: Node, traits: int, shape: CompactShape) -> bool:
        """A comparison of two axes' positions, or a choice of an infinity by position."""
        if node.op not in ("less", "select"):
            return False
        first = self.found[node.inputs[0]]
        if first.traits & Trait.WEIGHT or first.largest_expensive:
            return False
        if node.op == "select":
            return any(map(_is_infinity, node.inputs[1:]))
        axes = sum(size != 1 for size in shape)
        return axes > 1 and node.inputs[0].dtype.kind in "iu" and not traits & Trait.WEIGHT


def is_widening(node: Node) -> bool:
    return node.op == "cast" and node.dtype.itemsize > node.inputs[0].dtype.itemsize


def is_sum_of_products(node: Node) -> bool:
    return node.op == "reduce" and node.attr[0] == "sum" and node.inputs[0].op == "mul"


def literal_value(node: Node) -> float | None:
    """The number that `node` repeats, if it is a literal."""
    while node.op in ("broadcast", "reshape"):
        node = node.inputs[0]
    return float(dtypes.from_bytes(node.attr, node.dtype)) if node.op == "const" else None


def _is_infinity(node: Node) -> bool:
    return literal_value(node) in (np.inf, -np.inf)


def _describe_leaf(node: Node) -> Constant | None:
    if (shape := shapes.static(node.shape)) is None:
        return None
    if is_host_weight(node):
        size = prod(shape)
        return Constant(shape, Trait.WEIGHT, size * node.dtype.itemsize, size)
    is_fixed = node.op == "const" or (node.op == "arange" and isinstance(node.attr, int))
    return Constant(shape, 0, 0) if is_fixed else None


def _compact_shape(node: Node, operands: list[Constant]) -> CompactShape | None:
    """None if the node's values depend on a dynamic size."""
    first = operands[0].shape
    if node.op == "broadcast":
        return (1,) * (len(node.shape) - len(first)) + first
    if node.op in ELEMENTWISE:
        return tuple(map(max, first, *(x.shape for x in operands)))
    if node.op == "permute":
        return tuple(first[axis] for axis in node.attr)
    if node.op == "reshape" and first != node.inputs[0].shape:
        found = shapes.reshaped(first, node.inputs[0].shape, node.shape)
        return None if found is None else found[1]
    offsets = node.attr[0] if node.op in ("slice", "pad") else ()
    if shapes.static((*offsets, *(size for x in node.inputs for size in x.shape))) is None:
        return None
    return shapes.static(node.shape)


def _materialised(node: Node, operand: Node, constant: Constant) -> int:
    """How many elements of `operand` the interpreter holds or visits to compute `node`."""
    if is_sum_of_products(node):
        return 0
    return constant.size if node.op in ELEMENTWISE else prod(shapes.static(operand.shape) or ())


def _bytes_of_part(node: Node, whole: Constant) -> float:
    """What a call reads of a slice's or a gather's source, whoever else reads the rest."""
    size = prod(shapes.static(node.shape) or ())
    if whole.is_view:
        return min(size * node.dtype.itemsize, whole.source_bytes)
    return whole.source_bytes * min(size / whole.size, 1)
