"""A graph for other dynamic sizes, without tracing its function again."""

from collections.abc import Mapping
from typing import Any

from lumora.graph.index import Index, free, substitute
from lumora.graph.node import Graph
from lumora.graph.recording import require
from lumora.graph.stages import with_sizes


def resize(graph: Graph, sizes: Mapping[Any, Index]) -> Graph:
    """`graph` with each of these dynamic sizes replaced by another, which is within its bounds."""
    values = {var: new for old, new in sizes.items() for var in free(old)}
    for margin, message in graph.conditions:
        require(substitute(margin, values), message)
    return with_sizes(Graph(graph.inputs, graph.outputs), values)
