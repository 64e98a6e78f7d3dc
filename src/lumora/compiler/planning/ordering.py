"""Puts a block's kernels in an order that respects their dependencies."""

from collections import defaultdict
from collections.abc import Callable

from lumora.compiler.fusion.dataflow import Dataflow
from lumora.graph import index as ix
from lumora.graph.node import Node


def order_kernels(dataflow: Dataflow, runs_early: Callable[[int, int], bool]) -> Dataflow:
    """The program's order, but a reader moves up if `runs_early(result bytes, operand bytes)`.

    A weight's gradient, for example, runs as soon as it can, which frees a large activation.
    """
    predecessors, readers = dataflow.predecessors, defaultdict(list)
    for node, operands in predecessors.items():
        for operand in operands:
            readers[operand].append(node)
    ordered: dict[Node, list[Node]] = {}

    def missing(node: Node) -> list[Node]:
        return [x for x in predecessors[node] if x in predecessors and x not in ordered]

    stack = list(reversed(predecessors))
    while stack:
        if needed_first := missing(stack[-1]):
            stack += needed_first
        elif (node := stack.pop()) not in ordered:
            ordered[node] = predecessors[node]
            ready = [x for x in reversed(readers[node]) if not missing(x)]
            stack += [x for x in ready if runs_early(nbytes_of(x), nbytes_of(node))]
    return Dataflow({x: dataflow.groups[x] for x in ordered if x in dataflow.groups}, ordered)


def nbytes_of(node: Node) -> int:
    return max(ix.high(ix.count(node.shape)), 0) * node.dtype.itemsize
