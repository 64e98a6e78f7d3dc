"""Results that need the same large product come from one kernel."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support import fusion
from support.cases import sample
from support.twins import assert_close

import lumora as lm
from lumora import train
from lumora.compiler.policy.fusion import DefaultFusionPolicy
from lumora.graph import trace


@pytest.fixture(autouse=True)
def small_products_are_computed_again(monkeypatch):
    start = DefaultFusionPolicy.__init__

    def with_a_tiny_cache(self, nodes, tuning, save_memory):
        tiny = {"min_expanded_elements": 1024, "max_expanded_elements": 8192}
        start(self, nodes, replace(tuning, **tiny), save_memory)

    monkeypatch.setattr(DefaultFusionPolicy, "__init__", with_a_tiny_cache)


def results_by_kernel(function, *arrays):
    return sorted(len(call.written) for call in fusion.calls(trace(function, *arrays)))


def attention(xp, q, k, v):
    q, k, v = (xp.moveaxis(x.reshape(-1, 2, 4), 1, 0) for x in (q, k, v))
    return xp.moveaxis(xp.softmax(q @ k.mT, -1) @ v, 0, 1).reshape(-1, 8)


def test_attention_and_its_gradients_share_their_scores(device):
    arrays = list(sample((3, 48, 8)))
    gradients = train.grad(lambda *xs: lm.sum(lm.sin(attention(lm, *xs))), (0, 1, 2))
    # The result and two statistics, and then the three gradients.
    assert results_by_kernel(gradients, *arrays)[-2:] == [3, 3]
    twins = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = torch.autograd.grad(attention(torch, *twins).sin().sum(), twins)
    for found, wanted in zip(lm.compile(gradients, device=device)(*arrays), expected, strict=True):
        assert_close(found, wanted, 1e-4)


def sums(xp, product, other):
    return xp.sum(xp.tanh(product), axis=1), xp.sum(xp.sin(other), axis=1)


def one_after_the_other(xp, product):
    first = xp.sum(xp.tanh(product), axis=1)
    return first, xp.sum(xp.sin(product * xp.flip(first)[:, None]), axis=1)


CASES = {
    "side by side": (lambda xp, p: sums(xp, p, p), 2),
    "along different axes": (lambda xp, p: sums(xp, p, p.T), 2),
    "the later reads a part": (lambda xp, p: sums(xp, p, p[:40]), 1),
    "the earlier reads a part": (lambda xp, p: sums(xp, p[:40], p), 1),
    "in opposite orders": (lambda xp, p: sums(xp, p, p[::-1]), 1),
    "with a kernel between them": (one_after_the_other, 1),
}


@pytest.mark.parametrize("name", CASES)
def test_only_what_can_share_a_kernel_does(name):
    (case, together), (a, b) = CASES[name], sample((2, 48, 4)) / 8
    function = lambda a, b: case(lm, a @ b.T)  # noqa: E731
    assert results_by_kernel(function, a, b)[-1] == together
    for found, wanted in zip(lm.compile(function)(a, b), case(np, a @ b.T), strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-5)


def test_a_search_checks_every_result_at_any_size():
    rows = {0: lm.Dim("rows", max=64, buckets=())}
    both = lm.compile(lambda a, b: sums(lm, *[a @ b.T] * 2), search=0.5, dynamic=[rows, rows])
    for count in (64, 1, 37):
        a, b = sample((2, count, 4))
        for found, wanted in zip(both(a, b), sums(np, *[a @ b.T] * 2), strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)
    assert [kernel.measured for kernel in both.report(a, b).kernels] == [True]
