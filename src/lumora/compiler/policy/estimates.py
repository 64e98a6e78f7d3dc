"""Estimates of what it takes to compute each node, for the heuristics in `fusion.py`."""

from collections import Counter
from typing import NamedTuple

from lumora.compiler.tuning import Tuning
from lumora.graph import index as ix
from lumora.graph.node import VIEWS, Node


class Estimate(NamedTuple):
    """Sizes count elements."""

    size: int
    # The largest array that the value is expanded from. It is 0 if positions alone make it.
    source_size: int
    # The operations for one element, since the last reduction or argument.
    operations: int = 0
    # If the value is a reduction or that reduction's epilogue, the terms in each result. Else 0.
    reduction_length: int = 0
    # The largest result of a reduction that feeds the value, and the largest that feeds those.
    feeding_reduction_size: int = 0
    inner_reduction_size: int = 0
    is_from_weights: bool = False  # Mostly from weights or states, through no reduction.
    is_small_reduction: bool = False  # From a reduction so small that each tile may repeat it.
    has_windows: bool = False  # It is a view of windows, or their reduction and its epilogue.


def estimate(nodes: list[Node], tuning: Tuning) -> dict[Node, Estimate]:
    readers = Counter(operand for node in nodes for operand in set(node.inputs))
    known: dict[Node, Estimate] = {}
    for node in nodes:
        size = ix.high(ix.count(node.shape))
        if node.op in ("const", "arange"):
            known[node] = Estimate(size, source_size=0)
        elif not node.inputs or node.op in ("scan", "result", "scatter"):
            is_weight = node.op in ("weight", "state", "scatter")
            known[node] = Estimate(size, source_size=size, is_from_weights=is_weight)
        elif node.op == "reduce":
            known[node] = _reduction(node, size, known, tuning)
        else:
            known[node] = _pointwise(node, size, known, readers, tuning)
    return known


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
    return Estimate(
        size,
        source_size,
        reduction_length=length,
        feeding_reduction_size=size,
        inner_reduction_size=terms.feeding_reduction_size,
        has_windows=terms.has_windows and not terms.reduction_length,
        is_small_reduction=0 < terms.size <= tuning.small_reduction_elements,
    )


def _pointwise(
    node: Node, size: int, known: dict[Node, Estimate], readers: Counter[Node], tuning: Tuning
) -> Estimate:
    """An elementwise operation, a view or a gather."""
    operands = [known[x] for x in dict.fromkeys(node.inputs)]
    largest = max(operands, key=lambda x: x.source_size)
    is_lookup = node.op == "gather" and known[node.inputs[1]].source_size > 0
    source_size = size if is_lookup else _source_size(size, largest)
    feeding = max(x.feeding_reduction_size for x in operands)
    inner = max(x.inner_reduction_size for x in operands)
    if node.op == "slice":  # One row needs no more than one row of what it is computed from.
        feeding, inner = min(feeding, size), min(inner, size)
    # The node is the epilogue of the reductions that have no other reader.
    fused = [known[x] for x in node.inputs if known[x].reduction_length and readers[x] == 1]
    earlier_operations = sum(x.operations for x in operands if not x.reduction_length)
    return Estimate(
        size,
        source_size,
        # Shared operands count once for each path, so the total is capped where it stops mattering.
        operations=min(earlier_operations + _operations(node, tuning), tuning.cheap_operations + 1),
        reduction_length=0
        if node.op == "window"
        else max((x.reduction_length for x in fused), default=0),
        feeding_reduction_size=feeding,
        inner_reduction_size=inner,
        has_windows=node.op == "window" or _passes_on_windows(node, operands),
        is_from_weights=largest.is_from_weights and not feeding,
        is_small_reduction=(
            any(x.is_small_reduction for x in operands)
            and all(x.is_small_reduction for x in fused)
            and source_size <= tuning.small_reduction_elements
        ),
    )


def _passes_on_windows(node: Node, operands: list[Estimate]) -> bool:
    """Broadcasting a result starts another product, which has no windows of its own."""
    return any(
        x.has_windows and not (x.reduction_length and node.op == "broadcast") for x in operands
    )


def _operations(node: Node, tuning: Tuning) -> int:
    if node.op in ("exp2", "log2", "sin"):
        return tuning.transcendental_operations
    if node.op == "gather":  # It does not vectorise, so it is never cheap to repeat.
        return tuning.cheap_operations + 1
    return 0 if node.op in VIEWS else 1
