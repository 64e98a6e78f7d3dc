"""Chains whose indices would double at each step give regions that grow in proportion."""

import numpy as np
import pytest
from support.steering import regions

import lumora as lm

SHAPES = [(14, 15), (10, 21), (6, 35)]
X = np.arange(210, dtype=np.float32)
ORDER = np.random.default_rng(0).integers(14, size=(2, 14, 14))


def reshapes(xp, x, rounds):
    for i in range(rounds):
        x = x.reshape(SHAPES[i % 3]).T
    return x


def reshaped_positions(xp, x, rounds):
    return reshapes(xp, xp.arange(210), rounds).reshape(210) + x


def gathers(xp, x, rounds):
    x = x[:196].reshape(14, 14)
    for _ in range(rounds):
        x = x[xp.asarray(ORDER[0]), xp.asarray(ORDER[1])]
    return x


def index_arithmetic(xp, x, rounds):
    i = xp.arange(210)
    for _ in range(rounds):
        i = i % 15 * 14 + i // 15
    return x[i]


CHAINS = [reshapes, reshaped_positions, gathers, index_arithmetic]


@pytest.mark.parametrize("chain", CHAINS)
def test_regions_grow_in_proportion(chain):
    def characters(rounds):
        return sum(len(str(x)) for x in regions(lambda xp, x: chain(xp, x, rounds), X))

    assert characters(120) < 6 * characters(30) < 120_000


@pytest.mark.usefixtures("with_and_without_search")
@pytest.mark.parametrize("chain", CHAINS)
def test_thirty_rounds(chain, device):
    compiled = lm.compile(lambda x: chain(lm, x, 30), device=device)
    np.testing.assert_array_equal(compiled(X), chain(np, X, 30))
