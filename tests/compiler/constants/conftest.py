import numpy as np
import pytest

from lumora import graph
from lumora.compiler.constants import fold_constants
from lumora.graph.rewriting import inline_calls


class Folded:
    """A function's graph before and after folding, and what the interpreter makes of the latter."""

    def __init__(self, function, *args):
        self.traced = inline_calls(graph.trace(function, *args))
        self.graph, self.args = fold_constants(self.traced), args

    @property
    def is_unchanged(self):
        return self.graph is self.traced

    @property
    def result(self):
        given = dict(zip(self.graph.inputs, map(np.asarray, self.args), strict=True))
        return graph.interpret(self.graph.outputs, given, {})[0]

    @property
    def weights(self):
        return self.graph.leaves("weight")

    def count(self, *ops):
        return sum(node.op in ops for node in self.graph.nodes(deep=True))


@pytest.fixture
def fold():
    return Folded


@pytest.fixture
def normal():
    generator = np.random.default_rng(0)
    return lambda *shape: generator.standard_normal(shape).astype(np.float32)
