"""What a backward pass materialises, and what it rematerialises."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import fusion

import lumora as lm
from lumora import train
from lumora.compiler.choices import FusionChoices
from lumora.compiler.search.fusion_search import fit_in_memory
from lumora.graph import trace
from lumora.graph.rewriting import inline_calls

WEIGHTS = list(np.random.default_rng(0).standard_normal((4, 16, 16), np.float32) / 4)
X = np.random.default_rng(1).standard_normal((8192, 16), np.float32)


def deep(weights, x, tanh=lm.tanh):
    for weight in weights:
        x = tanh(x @ weight)
        x = tanh(tanh(x) * x + 1)
    return (x * x).mean()


@pytest.mark.slow
def test_a_limit_on_memory_is_met_by_rematerialising():
    free = lm.compile(train.grad(deep), threads=1).report(WEIGHTS, X).scratch_bytes
    limited = lm.compile(train.grad(deep), threads=1, memory=free * 3 // 4)
    assert limited.report(WEIGHTS, X).scratch_bytes < free * 0.8
    weights = [torch.tensor(weight, requires_grad=True) for weight in WEIGHTS]
    expected = torch.autograd.grad(deep(weights, torch.tensor(X), torch.tanh), weights)
    assert_allclose(limited(WEIGHTS, X), np.stack(expected), rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize(
    ("memory", "message"), [(1000, r"needs [\d,]+"), ("1G", "number of bytes")]
)
def test_a_limit_that_cannot_be_met_is_named(memory, message):
    with pytest.raises(lm.LumoraError, match=message):
        lm.compile(train.grad(deep), memory=memory)(WEIGHTS[:1], X)


@pytest.mark.parametrize("variant", ["plain", "capped", "dropout"])
def test_attention_goes_backward_in_linear_memory(variant):
    def loss(q, k, v, key):
        scores = q @ k.mT / 8
        weights = lm.softmax(30 * lm.tanh(scores / 30) if variant == "capped" else scores)
        if variant == "dropout":
            weights = lm.where(lm.random.bernoulli(key, 0.9, weights.shape), weights / 0.9, 0)
        return lm.sum(lm.square(weights @ v))

    for length in (1024, 16384):
        q = lm.zeros((2, length, 64))
        graph = inline_calls(trace(train.grad(loss, (0, 1, 2)), q, q, q, lm.random.key(0)))
        # No decision has to be reversed, and none is found if the scores are stored.
        limit = 3 * q.size * 4
        assert fit_in_memory(fusion.pipeline(graph), FusionChoices(), limit) == FusionChoices()
