"""A graph for other dynamic sizes, without tracing its function again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lumora.graph.index import Affine, Index, free, substitute
from lumora.graph.node import Graph, Node, ScanLoop, make
from lumora.graph.recording import require
from lumora.graph.rewriting import rewrite


def resize(graph: Graph, sizes: Mapping[Any, Index]) -> Graph:
    """`graph` with each of these dynamic sizes replaced by another, which is within its bounds."""
    values = {var: new for old, new in sizes.items() for var in free(old)}

    def resized(x: Any) -> Any:
        if isinstance(x, ScanLoop):
            return replace(x, body=resize(x.body, sizes), length=resized(x.length))
        if isinstance(x, tuple):
            return tuple(map(resized, x))
        return substitute(x, values) if isinstance(x, Affine) else x

    def rule(node: Node, inputs: tuple[Node, ...]) -> Node:
        return make(node.op, inputs, node.dtype, resized(node.shape), resized(node.attr), node.line)

    for margin, message in graph.conditions:
        require(resized(margin), message)
    new = rewrite(graph.inputs + graph.outputs, rule)
    return Graph(tuple(new[x] for x in graph.inputs), tuple(new[x] for x in graph.outputs))
