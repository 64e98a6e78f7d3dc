"""Applies the laws of algebra to a graph for XLA, which fuses the algorithm that it is given."""

from lumora.backends.gpu import tuning as gpu_tuning
from lumora.compiler.constants import fold_constants
from lumora.compiler.ir.expr import Axes
from lumora.compiler.laws.apply import RewrittenGraph, apply_laws
from lumora.compiler.laws.rewrite import Offer
from lumora.compiler.policy.interface import Policy
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning
from lumora.graph.node import Graph

_TARGET = Target(vector_bytes=64, registers=32, workers=1)  # Only its cache size is used.


def with_laws(graph: Graph, is_host: bool, allows_checks: bool) -> RewrittenGraph:
    """Nothing can be timed kernel by kernel here, so the policy's estimate alone decides."""
    policy = Policy(_TARGET, Tuning() if is_host else gpu_tuning.SHARED)

    def choose(name: str, offer: Offer, axes: Axes) -> str:
        # XLA stores the result of every product, so a fused form would gain nothing.
        unfused = {law: x for law, x in offer.rewrites.items() if not x.is_fused}
        return policy.algorithms(offer._replace(rewrites=unfused), axes)[0]

    rewritten = apply_laws(fold_constants(graph), choose, allows_checks)
    return rewritten if rewritten.applied else RewrittenGraph(graph)
