"""The default fusion boundaries, for an extension that divides a graph into several programs."""

from lumora.compiler.tuning import Tuning
from lumora.graph.node import Graph, Node, walk
from lumora.graph.rewriting import inline_calls

# What one program keeps for another is in no cache by then, so more is worth recomputing.
BETWEEN_PROGRAMS = Tuning(operations_per_element=16)


def stored_nodes(graph: Graph) -> set[Node]:
    """The nodes that a program keeps in memory, unless a search finds better. Others are fused."""
    # `import lumora` loads this file, and a warm start needs none of these.
    from lumora.compiler.fusion.boundaries import place_boundaries
    from lumora.compiler.fusion.scans import BasicBlock
    from lumora.compiler.policy.fusion import DefaultFusionPolicy

    every_node = Graph((), tuple(graph.nodes()))
    inlined = dict(zip(graph.nodes(), inline_calls(every_node).outputs, strict=True))
    results = [inlined[node] for node in graph.results]
    block = BasicBlock(results, walk(results), loops={})
    policy = DefaultFusionPolicy(block.nodes, BETWEEN_PROGRAMS, save_memory=False)
    materialised = place_boundaries(block, policy, flipped=()).materialised
    return {node for node, value in inlined.items() if value in materialised}
