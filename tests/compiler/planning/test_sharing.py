"""Kernels that are ready together split a device by the weights that they read."""

import numpy as np
import pytest
from support import fusion

import lumora as lm
from lumora.compiler.backend import open_backend
from lumora.compiler.choices import NO_SHARING, FusionChoices
from lumora.compiler.pipeline import Pipeline
from lumora.compiler.planning.sharing import share_device
from lumora.compiler.planning.steps import kernel_calls
from lumora.compiler.tuning import Tuning
from lumora.graph import trace
from lumora.graph.rewriting import inline_calls

NARROW, WIDE = (np.ones((512, columns), np.float32) for columns in (512, 1536))


def shares(function):
    steps = fusion.fused(trace(function, np.ones(512, np.float32))).steps
    return sorted(call.region.share for call, _ in kernel_calls(share_device(steps, Tuning())))


def test_independent_products_get_shares_like_their_weights():
    assert shares(lambda x: (x @ lm.asarray(NARROW), x @ lm.asarray(WIDE))) == [0.25, 0.75]


def test_a_product_that_waits_for_another_gets_the_whole_device():
    assert shares(lambda x: lm.tanh(x @ lm.asarray(NARROW)) @ lm.asarray(WIDE)) == [1, 1]


@pytest.mark.parametrize(("flipped", "expected"), [((), [0.25, 0.75]), ([NO_SHARING], [1, 1])])
def test_a_search_may_give_each_kernel_the_whole_gpu(flipped, expected):
    graph = trace(lambda x: (x @ lm.asarray(NARROW), x @ lm.asarray(WIDE)), NARROW[0])
    pipeline = Pipeline(inline_calls(graph), {}, open_backend("cuda-emulator", None))
    fused = pipeline.fuse(FusionChoices(frozenset(flipped)))
    assert sorted(call.region.share for call, _ in kernel_calls(fused.steps)) == expected
    assert fused.switches == [NO_SHARING]
