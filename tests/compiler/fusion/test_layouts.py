"""Whatever the layouts and the fused producers, a network's result is the same."""

import random

import numpy as np
import pytest
from support import schedules
from support.kernels import normal
from support.random_networks import RandomNetwork

import lumora as lm

SEEDS = [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 40))]


@pytest.mark.parametrize("seed", SEEDS)
def test_any_choices_give_pytorchs_result(monkeypatch, seed):
    rng = random.Random(seed)
    schedules.force_for_graph(monkeypatch, lambda _, options: rng.choice(options))
    schedules.force(monkeypatch, schedules.at_random(seed) if seed % 2 else lambda space: space({}))
    RandomNetwork(seed).check(threads=3)


def inverted_residual():
    expand, depthwise, project = normal(64, 8, 1, 1), normal(64, 1, 3, 3), normal(8, 64, 1, 1)

    def block(x):
        y = lm.relu(lm.conv(lm.relu(lm.conv(x, expand)), depthwise, padding=1, groups=64))
        return x + lm.conv(y, project)

    x = normal(1, 8, 13, 11)
    return block, x, np.asarray(lm.compile(block, device="reference")(x))


def compiled_kernels(monkeypatch, pick):
    schedules.force_for_graph(monkeypatch, pick)
    block, x, expected = inverted_residual()
    compiled = lm.compile(block)
    np.testing.assert_allclose(compiled(x), expected, atol=1e-3)
    return compiled.report(x).kernels


def test_three_convolutions_can_be_one_kernel(monkeypatch):
    (kernel,) = compiled_kernels(monkeypatch, lambda _, options: options[-1])
    assert "halo" in kernel.tiles


@pytest.mark.parametrize(
    ("layout", "loops"),
    [
        ("row-major", "for a1 < 64, a2 < 13, a3 < 11:"),
        ("axis 1 last", "for a2 < 13, a3 < 11, a1 < 64:"),
        ("axis 1 blocked", "for a1h < "),
    ],
)
def test_a_kernels_loops_follow_the_layout_of_its_result(monkeypatch, layout, loops):
    kernels = compiled_kernels(monkeypatch, lambda _, own: layout if layout in own else own[0])
    assert len(kernels) == 3
    assert kernels[0].region.startswith(loops)


def test_a_transformers_arrays_have_no_layouts_to_price(monkeypatch):
    schedules.force_for_graph(monkeypatch, lambda name, _: pytest.fail(name))
    up, down, x = normal(16, 300), normal(300, 16), normal(2, 7, 16)
    found = lm.compile(lambda x: lm.relu(lm.relu(x @ up) @ down) @ up)(x)
    expected = np.maximum(np.maximum(x.astype(float) @ up, 0) @ down, 0) @ up
    np.testing.assert_allclose(found, expected, atol=1e-3)
