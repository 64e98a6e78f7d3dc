"""The graph: trace a function, walk its nodes, rebuild it, interpret it."""

from lumora import _trees as trees
from lumora.graph import primitives
from lumora.graph.index import concrete, least
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, make, rebuild, walk
from lumora.graph.tracing import trace

__all__ = ["Graph", "Node", "concrete", "interpret", "least", "make", "primitives", "rebuild"]
__all__ += ["trace", "trees", "walk"]
