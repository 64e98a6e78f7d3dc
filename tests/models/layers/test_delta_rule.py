"""The gated delta rule against its recurrence in float64."""

import numpy as np
import pytest

import lumora as lm
from lumora.models.layers.delta_rule import gated_delta_rule


def recurrence(state, *inputs):
    outputs = []
    for q, k, v, g, beta in zip(*(x.astype(np.float64) for x in inputs), strict=True):
        state = np.exp(g) * state
        state = state + np.outer(k, beta * (v - k @ state))
        outputs.append(q @ state)
    return np.array(outputs), state


@pytest.mark.parametrize("time", [1, 2, 16, 37])
@pytest.mark.parametrize("case", ["random", "one key", "sudden forgetting"])
def test_chunks_give_what_the_recurrence_does(case, time):
    random = np.random.default_rng(0)
    state, q, k, v = (random.normal(size=x) for x in [(5, 3), (time, 5), (time, 5), (time, 3)])
    g, beta = -random.random(time) / 10, random.random(time)
    if case == "one key":  # The worst case for solving a chunk's triangular system.
        k[:], g[:], beta[:] = k[0], 0, 1
    elif case == "sudden forgetting":
        g[1::20] = -1e5
    k /= np.linalg.norm(k, axis=1, keepdims=True)
    arguments = [x.astype(np.float32) for x in (state, q, k, v, g, beta)]
    found = lm.compile(gated_delta_rule, device="reference")(*arguments)
    for ours, expected in zip(found, recurrence(*arguments), strict=True):
        np.testing.assert_allclose(np.asarray(ours), expected, atol=1e-5, rtol=0)
