"""The graph: trace a function, walk its nodes, rebuild it, interpret it."""

from lumora.graph import primitives, trees
from lumora.graph.atomic import scatters_into
from lumora.graph.index import concrete, least
from lumora.graph.index_checks import check_indices
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, make, walk
from lumora.graph.recording import require
from lumora.graph.rewriting import rebuild, rewrite, rewrite_graph
from lumora.graph.tracing import trace

__all__ = ["Graph", "Node", "concrete", "interpret", "least", "make", "primitives", "rebuild"]
__all__ += [
    "check_indices",
    "require",
    "rewrite",
    "rewrite_graph",
    "scatters_into",
    "trace",
    "trees",
    "walk",
]
