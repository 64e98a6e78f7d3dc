"""Constant folding: what depends on weights alone is computed once, and not in every call.

It runs before a plan is looked up in the cache, so on warm starts too. It therefore imports no
other pass, takes linear time, and leaves large arrays to be computed when they are loaded.
"""

from collections import Counter

from lumora.compiler.constants.affine import collapse_affine_chains
from lumora.compiler.constants.analysis import Constants
from lumora.compiler.constants.derived import DerivedWeight, origin_in_files
from lumora.compiler.constants.scans import fold_in_scans
from lumora.compiler.constants.subgraphs import fold_subgraphs
from lumora.graph.node import Graph, Node

__all__ = ["DerivedWeight", "fold_constants", "origin_in_files"]


def fold_constants(graph: Graph) -> Graph:
    """A graph with the same inputs and results, or `graph` itself if nothing folds."""
    # A result that needs no argument is usually wanted once, and kernels compute it faster.
    if not graph.inputs and not graph.leaves("state"):
        return graph
    return _fold(graph, Counter())


def _fold(graph: Graph, outside_readers: Counter[Node]) -> Graph:
    constants = Constants(graph, outside_readers)
    # Chains go before subgraphs, so a weight that is both rearranged and scaled is derived once.
    for step in (lambda x: fold_in_scans(x, _fold), collapse_affine_chains):
        if (changed := step(constants)) is not constants.graph:
            constants = Constants(changed, outside_readers)
    return fold_subgraphs(constants)
