"""Where the policy's prices, and then the cost model, put the fusion boundaries."""

import numpy as np
import pytest
from support import fusion
from support.kernels import normal

import lumora as lm
from lumora.compiler.search import fusion_search
from lumora.compiler.search.graph_choices import choose_boundaries, open_decisions, stakes
from lumora.graph import trace

X, W = normal(64, 512), normal(512, 512)


def regions(function, *arrays, **tuning):
    return [str(call.region) for call in fusion.calls(trace(function, *arrays), **tuning)]


def test_an_activation_with_two_readers_of_its_input_is_an_epilogue():
    first, second = regions(lambda x: lm.clip(lm.relu(x @ W), 0, 6) @ W, X)
    assert "select" in first and "select" not in second


def test_an_expensive_input_of_a_softmax_is_stored_and_nothing_after_it():
    first, second = regions(lambda x: lm.softmax(lm.sin(lm.sin(x)), axis=0), X)
    assert "sin" in first and "max" not in first and "sin" not in second


def twice_read(x):
    y = lm.exp(x) + 1
    return y * 2, y.T * 3


@pytest.mark.parametrize(("operations_per_element", "kernels"), [(1, 3), (50, 2)])
def test_slow_memory_favours_recomputing(operations_per_element, kernels):
    assert len(regions(twice_read, X, operations_per_element=operations_per_element)) == kernels


@pytest.mark.parametrize("price_of_exponentials", [1, 100])
def test_the_cost_model_flips_a_boundary_only_for_a_gain(price_of_exponentials):
    pipeline = fusion.pipeline(trace(twice_read, X), operations_per_element=20)

    def price(region, is_careful):
        return price_of_exponentials if "exp2" in str(region) else 1

    assert bool(choose_boundaries(pipeline, price)) == (price_of_exponentials > 1)


def test_only_a_timing_may_store_what_is_recomputed_to_save_memory():
    def maxima(a, b):
        return lm.max(a @ b, axis=0), lm.max(a @ b, axis=1)

    fused = fusion.fused(trace(maxima, normal(1024, 16), normal(16, 1024)))
    assert stakes(fused) and not stakes(fused, for_speed_alone=True)


def test_a_search_may_nest_a_layer_in_a_wide_one(monkeypatch):
    narrow = W[:16]

    def layers(x):
        return lm.relu(x @ narrow.T + 1) @ narrow

    names = [name for name in stakes(fusion.fused(trace(layers, X))) if name.startswith("nest")]
    assert names == ["nest 1024 sums of 512"]
    monkeypatch.setattr(fusion_search, "choose_boundaries", lambda *_: frozenset(names))
    compiled, expected = lm.compile(layers), np.maximum(X @ narrow.T + 1, 0) @ narrow
    np.testing.assert_allclose(compiled(X), expected, atol=1e-5 * np.abs(expected).max())
    assert compiled.report(X).kernels[-1].region.count("sum[") == 2


def test_the_taps_of_a_depthwise_convolution_are_not_taken_for_channels():
    def block(x):
        y = lm.conv(lm.conv(x, normal(8, 8, 1, 1)), normal(8, 1, 3, 3), groups=8)
        return lm.conv(y, normal(8, 8, 1, 1))

    decisions = open_decisions(fusion.fused(trace(block, np.zeros((1, 8, 12, 12), np.float32))))
    layouts = [options for name, options in decisions.items() if name.startswith("layout")]
    assert layouts and all(len(options) == 2 for options in layouts)
