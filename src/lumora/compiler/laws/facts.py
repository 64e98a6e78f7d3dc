"""Dataflow analyses of a graph, one pass each, by which the laws skip most nodes cheaply."""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property

from lumora.compiler.constants.derived import DerivedWeight, is_host_weight
from lumora.compiler.constants.shapes import merges_axes
from lumora.graph import dtypes
from lumora.graph import index as ix
from lumora.graph.node import ELEMENTWISE, VIEWS, Graph, Node, indices_of

PLAIN_VIEWS = tuple(op for op in VIEWS if op != "pad")  # Each element is one of the operand's.
SUMMED_TYPES = (dtypes.float32, dtypes.float64)
MIN_MASK_SIDE = 16  # A smaller matrix has too few zeros to be worth a rewrite.


def is_float_sum(node: Node) -> bool:
    return node.op == "reduce" and node.attr[0] == "sum" and node.dtype in SUMMED_TYPES


def under_views(node: Node) -> Node:
    while node.op in PLAIN_VIEWS:
        node = node.inputs[0]
    return node


def factors_of(node: Node) -> tuple[Node, ...]:
    """The two arrays whose products it sums, or none."""
    is_product = is_float_sum(node) and node.inputs[0].op == "mul"
    return tuple(map(under_views, node.inputs[0].inputs)) if is_product else ()


def size_of(node: Node) -> int:
    return ix.high(ix.count(node.shape))


class GraphFacts:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes()

    def _inherited(self, has_it: Callable[[Node, set[Node]], bool]) -> set[Node]:
        found: set[Node] = set()
        for node in self.nodes:
            if has_it(node, found):
                found.add(node)
        return found

    def _all_from(self, leaves: tuple[str, ...]) -> set[Node]:
        return self._inherited(
            lambda x, found: found.issuperset(x.inputs) if x.inputs else x.op in leaves
        )

    @cached_property
    def positional(self) -> set[Node]:
        """The nodes that are made from positions and literals alone."""
        return self._all_from(("const", "arange"))

    @cached_property
    def constant(self) -> set[Node]:
        return self._all_from(("const", "arange", "weight"))

    @cached_property
    def products(self) -> dict[frozenset[Node], Node]:
        """The first sum of products of each pair of arrays."""
        return {frozenset(own): x for x in reversed(self.nodes) if (own := factors_of(x))}

    @cached_property
    def dissolvable(self) -> set[Node]:
        """The nodes that nothing would need any more, if the sums that read them were regrouped.

        One with several readers counts if it outgrows its operands and they are all sums, as the
        scores of linear attention and their gradient are.
        """
        readers, is_summed = Counter(self.graph.results), defaultdict[Node, bool](lambda: True)
        is_summed.update(dict.fromkeys(self.graph.results, False))
        for node in reversed(self.nodes):
            passes_on = is_summed[node] and node.op in (*PLAIN_VIEWS, "mul", "div")
            for operand in node.inputs:
                readers[operand] += 1
                is_summed[operand] &= passes_on or is_float_sum(node)

        def is_expanded(node: Node, found: set[Node]) -> bool:
            if is_float_sum(node):
                factors = (under_views(x) for x in node.inputs[0].inputs)
                return size_of(node) >= 2 * sum(map(size_of, factors))
            return node.op in (*PLAIN_VIEWS, "mul", "div") and not found.isdisjoint(node.inputs)

        shared = {node for node in self._inherited(is_expanded) if is_summed[node]}
        return shared | {node for node in self.nodes if readers[node] == 1}

    @cached_property
    def linear_in_sums(self) -> set[Node]:
        """The dissolvable nodes that are sums, or that only scale and shift one."""

        def is_linear(node: Node, found: set[Node]) -> bool:
            if node not in self.dissolvable:
                return False
            if node.op in (*PLAIN_VIEWS, "div"):
                return node.inputs[0] in found
            is_affine = node.op in ("mul", "add") and not found.isdisjoint(node.inputs)
            return is_affine or is_float_sum(node)

        return self._inherited(is_linear)

    @cached_property
    def windowed(self) -> set[Node]:
        """Overlapping windows, and their products."""

        def has_windows(node: Node, found: set[Node]) -> bool:
            if node.op == "window" and size_of(node) > size_of(node.inputs[0]):
                return True
            return node.op in (*PLAIN_VIEWS, "mul") and not found.isdisjoint(node.inputs)

        return self._inherited(has_windows)

    @cached_property
    def masked(self) -> set[Node]:
        """What a condition on two positions goes into, up to the next reduction.

        Whatever uses the maximum of a masked value is left out, for the online sums to find.
        """
        found: set[Node] = set()
        from_maximum: set[Node] = set()
        for node in self.nodes:
            if node.op == "reduce" and node.attr[0] == "max" and node.inputs[0] in found:
                from_maximum.add(node)
            elif not (node.op in (*ELEMENTWISE, *PLAIN_VIEWS) or may_be_mask(node)):
                continue
            elif not from_maximum.isdisjoint(node.inputs):
                from_maximum.add(node)
            elif not found.isdisjoint(node.inputs) or may_be_mask(node) or self._compares(node):
                found.add(node)
        return found

    def _compares(self, node: Node) -> bool:
        rank = sum(size != 1 for size in node.shape)
        return node.op == "less" and rank > 1 and node in self.positional

    @cached_property
    def stretched(self) -> set[Node]:
        """What may hold each element several times in a row, or have zeros between its elements."""

        def is_stretched(node: Node, found: set[Node]) -> bool:
            if node in self.positional:
                return False
            if node.op in ("gather", "scatter"):
                source = node.inputs[node.op == "scatter"]
                has_fixed_places = self.constant.issuperset(indices_of(node))
                return has_fixed_places and size_of(node) > size_of(source)
            if node.op == "reshape" and node.inputs[0].op in ("broadcast", "pad", "select"):
                return merges_axes(node.inputs[0].shape, node.shape) or node.inputs[0] in found
            if node.op not in (*ELEMENTWISE, *VIEWS, "reduce") or found.isdisjoint(node.inputs):
                return False
            if node.op == "reduce":
                return node.inputs[0] not in self.windowed
            return all(x in found or under_views(x) is not x for x in node.inputs)

        return self._inherited(is_stretched)


def may_be_mask(node: Node) -> bool:
    """Whether it is a stored square whose two far corners suggest a mask. This reads little."""
    if node.op != "weight" or isinstance(node.attr, DerivedWeight) or not is_host_weight(node):
        return False
    is_square = len(node.shape) > 1 and node.shape[-1] == node.shape[-2]
    if not is_square or ix.low(node.shape[-1]) < MIN_MASK_SIDE:
        return False
    if node.dtype not in (*SUMMED_TYPES, dtypes.bool_) or not size_of(node):
        return False
    square = node.attr.array[(0,) * (len(node.shape) - 2)]
    return bool(square[0, -2] == square[1, -1] and square[-2, 0] == square[-1, 1])
