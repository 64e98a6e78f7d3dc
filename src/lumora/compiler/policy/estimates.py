"""Estimates of what it takes to compute each node, from which `fusion.py` prices its options."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from lumora.compiler.fusion.boundaries import IN_MEMORY
from lumora.compiler.tuning import Tuning
from lumora.graph import index as ix
from lumora.graph.node import VIEWS, Node

# The instructions for one element, if not one. A gather does not vectorise.
OPERATIONS = {"exp2": 10, "log2": 20, "sin": 30, "div": 4, "sqrt": 4, "gather": 32, "bitcast": 0}
MAX_STEPS = 64  # Expressions are followed this far. A longer one is expensive whatever else it has.


class Estimate(NamedTuple):
    """Sizes count elements."""

    size: int
    # The largest array that the value is expanded from. It is 0 if positions alone make it.
    source_size: int
    # The operations that compute it from `leaves`, which are arguments and results of reductions.
    steps: frozenset[Node] = frozenset()
    leaves: frozenset[Node] = frozenset()
    # If the value is a reduction or that reduction's epilogue: the terms in each result, the
    # number of results, and the operations for each of those. Else 0.
    reduction_length: int = 0
    reduction_size: int = 0
    reduction_operations: int = 0
    # The largest result of a reduction that feeds the value, and the largest that feeds those.
    feeding_reduction_size: int = 0
    inner_reduction_size: int = 0
    is_from_weights: bool = False  # Mostly from weights or states, through no reduction.
    is_small_reduction: bool = False  # From a reduction so small that each tile may repeat it.
    has_windows: bool = False  # It is a view of windows, or their reduction and its epilogue.
    is_mask: bool = False  # It comes from comparing two positions, and from no data.

    @property
    def operations(self) -> int:
        """For one element, since the last reduction or argument."""
        return sum(OPERATIONS.get(step.op, 1) for step in self.steps)


def estimate(nodes: list[Node], tuning: Tuning) -> dict[Node, Estimate]:
    positions, readers = {node: i for i, node in enumerate(nodes)}, defaultdict(set)
    for node in nodes:
        for operand in node.inputs:
            readers[operand].add(node)
    known: dict[Node, Estimate] = {}
    continued: dict[Node | None, list[Estimate]] = defaultdict(list)  # By their next epilogue.
    stored: set[Node] = set()
    for node in nodes:
        size = ix.high(ix.count(node.shape))
        if node.op in ("const", "arange"):
            known[node] = Estimate(size, source_size=0)
        elif not node.inputs or node.op in IN_MEMORY:
            is_weight = node.op in ("weight", "state", "scatter")
            known[node] = Estimate(size, size, leaves=frozenset([node]), is_from_weights=is_weight)
        elif node.op == "reduce":
            known[node] = _reduction(node, size, known, tuning)
        else:
            value = _pointwise(node, size, known, continued.pop(node, []), tuning)
            known[node] = _with_steps(value, node, known, stored)
        if _will_be_stored(known[node], readers[node], tuning):
            stored.add(node)
        if known[node].reduction_length:
            continued[_post_dominator(node, readers, positions)].append(known[node])
    return known


def _will_be_stored(value: Estimate, readers: set[Node], tuning: Tuning) -> bool:
    """Whether it is too expensive to repeat, and is read in two ways, as a softmax's input is."""
    has_two_uses = len(readers) > 1 and any(x.op in (*VIEWS, "reduce") for x in readers)
    return has_two_uses and value.operations > 2 * tuning.operations_per_element


def _post_dominator(
    node: Node, readers: Mapping[Node, set[Node]], positions: Mapping[Node, int]
) -> Node | None:
    """The node's only reader, or where its elementwise readers meet again, as a ReLU's two do."""
    frontier = set(readers[node])
    if len(frontier) == 1:
        return frontier.pop()
    for _ in range(MAX_STEPS):
        first = min(frontier, key=positions.__getitem__, default=None)
        if first is None or first.op in (*VIEWS, *IN_MEMORY, "reduce", "gather"):
            return None
        if len(frontier) == 1:
            return first
        if not readers[first]:
            return None
        frontier = frontier - {first} | readers[first]
    return None


def _source_size(size: int, operand: Estimate) -> int:
    """A value counts as its own source, unless it at least doubles what it is made from."""
    return operand.source_size if size >= 2 * operand.source_size else size


def _reduction(node: Node, size: int, known: dict[Node, Estimate], tuning: Tuning) -> Estimate:
    terms = known[node.inputs[0]]
    length = max(terms.size // max(size, 1), 1)
    # A second layer grows from the first one's results, not from the first one's operands.
    source_size = max(_source_size(size, terms), min(size, terms.feeding_reduction_size))
    reads_weights = any(known[factor].is_from_weights for factor in node.inputs[0].inputs)
    is_expensive = length > tuning.cheap_sum_terms or reads_weights
    if is_expensive and size < tuning.expensive_expansion_ratio * source_size:
        source_size = size
    # A product's factors are computed once for many terms, and its multiply is fused with the add.
    is_product = node.inputs[0].op == "mul" and node.attr[0] == "sum"
    return Estimate(
        size,
        source_size,
        leaves=frozenset([node]),
        reduction_length=length,
        reduction_size=size,
        reduction_operations=length * (1 if is_product else 1 + terms.operations),
        feeding_reduction_size=size,
        inner_reduction_size=terms.feeding_reduction_size,
        has_windows=terms.has_windows and not terms.reduction_length,
        is_small_reduction=0 < terms.size <= tuning.small_reduction_elements,
    )


def _pointwise(
    node: Node, size: int, known: dict[Node, Estimate], fused: list[Estimate], tuning: Tuning
) -> Estimate:
    """An elementwise operation, a view or a gather. It is the epilogue of the `fused` values."""
    operands = [known[x] for x in dict.fromkeys(node.inputs)]
    largest = max(operands, key=lambda x: x.source_size)
    is_lookup = node.op == "gather" and known[node.inputs[1]].source_size > 0
    source_size = size if is_lookup else _source_size(size, largest)
    feeding = max(x.feeding_reduction_size for x in operands)
    inner = max(x.inner_reduction_size for x in operands)
    if node.op == "slice":  # One row needs no more than one row of what it is computed from.
        feeding, inner = min(feeding, size), min(inner, size)
    value = Estimate(
        size,
        source_size,
        feeding_reduction_size=feeding,
        inner_reduction_size=inner,
        has_windows=node.op == "window" or _passes_on_windows(node, operands, fused),
        is_mask=not source_size and (_compares_positions(node) or any(x.is_mask for x in operands)),
        is_from_weights=largest.is_from_weights and not feeding,
        is_small_reduction=(
            any(x.is_small_reduction for x in operands)
            and all(x.is_small_reduction for x in fused)
            and source_size <= tuning.small_reduction_elements
        ),
    )
    if not fused or node.op == "window":
        return value
    costliest = max(fused, key=lambda x: x.reduction_size * x.reduction_operations)
    return value._replace(
        reduction_length=max(x.reduction_length for x in fused),
        reduction_size=min(costliest.reduction_size, size),
        reduction_operations=costliest.reduction_operations,
    )


def _compares_positions(node: Node) -> bool:
    return node.op == "less" and sum(size != 1 for size in node.shape) > 1


def _with_steps(
    value: Estimate, node: Node, known: Mapping[Node, Estimate], stored: set[Node]
) -> Estimate:
    # Arithmetic on positions, as in a causal mask, folds into indices.
    has_no_data = all(known[x].source_size <= 1 for x in node.inputs)
    is_free = node.op in VIEWS or (has_no_data and node.dtype.kind in "ib")
    steps, leaves = frozenset(() if is_free else [node]), frozenset[Node]()
    for x in node.inputs:
        if known[x].reduction_length or x in stored:  # An epilogue counts with its reduction.
            leaves |= known[x].leaves if x.op == "broadcast" else {x}
        elif len(known[x].steps) >= MAX_STEPS:
            return value._replace(steps=known[x].steps, leaves=known[x].leaves)
        else:
            steps, leaves = steps | known[x].steps, leaves | known[x].leaves
    return value._replace(steps=steps, leaves=leaves)


def _passes_on_windows(node: Node, operands: list[Estimate], fused: list[Estimate]) -> bool:
    """Broadcasting a result starts another product, which has no windows of its own."""
    is_term = any(x.has_windows and not x.reduction_length for x in operands)
    return is_term or (node.op != "broadcast" and any(x.has_windows for x in fused))
