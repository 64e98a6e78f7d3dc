"""Rewrites one level of a graph."""

from lumora.graph.node import Graph, Node
from lumora.graph.rewriting import Rule, rewrite_graph


def edit(graph: Graph, rule: Rule) -> Graph:
    """`graph` rewritten by `rule`. The bodies of its scans are left as they are."""

    def outside_scans(node: Node, inputs: tuple[Node, ...]) -> Node:
        return rule(node, inputs) or (node if inputs == node.inputs else node.with_inputs(inputs))

    return rewrite_graph(graph, outside_scans)
