"""The graph: trace a function, walk its nodes, rebuild it, interpret it."""

from lumora import _trees as trees
from lumora.graph import primitives
from lumora.graph.index import least
from lumora.graph.interpreter import interpret
from lumora.graph.node import Graph, Node, rebuild, walk
from lumora.graph.tracing import trace

__all__ = ["Graph", "Node", "interpret", "least", "primitives", "rebuild", "trace", "trees", "walk"]
