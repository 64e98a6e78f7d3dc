"""The pipeline's first stage alone, which needs no C compiler."""

from types import SimpleNamespace

from lumora.compiler.choices import FusionChoices
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.steps import kernel_calls
from lumora.compiler.policy.interface import Policy
from lumora.compiler.target import Target
from lumora.compiler.tuning import Tuning
from lumora.graph.rewriting import inline_calls

AVX2 = Target(vector_bytes=32, registers=16, workers=2)


def pipeline(graph, target=AVX2, **tuning):
    device = SimpleNamespace(policy=Policy(target, Tuning(**tuning)))
    return Pipeline(inline_calls(graph), {}, device)


def fused(graph, target=AVX2, **tuning):
    return pipeline(graph, target, **tuning).fuse(FusionChoices())


def calls(graph, target=AVX2, **tuning):
    """The kernel calls in order, those in loops too."""
    return [call for call, _ in kernel_calls(fused(graph, target, **tuning).steps)]
