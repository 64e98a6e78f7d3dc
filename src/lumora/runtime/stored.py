"""The compiler's cuts, for an extension that has to divide a graph into several programs."""

from lumora.compiler.fusion.boundaries import cut
from lumora.graph.node import Graph, Node, walk
from lumora.graph.rewriting import inline_calls


def stored_nodes(graph: Graph) -> set[Node]:
    """The nodes that a program keeps in memory, unless a search finds better. Others are fused."""
    plain = dict(
        zip(graph.nodes(), inline_calls(Graph((), (*graph.nodes(),))).outputs, strict=True)
    )
    cuts = cut(walk(plain[x] for x in graph.results), map(plain.__getitem__, graph.results), (), 0)
    return {node for node, value in plain.items() if value in cuts.stored}
