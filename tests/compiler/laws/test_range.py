"""Where the program as written is finite and accurate, so is a call that uses a law."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from support import schedules
from support.law_programs import (
    CASES,
    W3,
    conv,
    distance,
    in_float64,
    inputs,
    normal,
    offsets,
    preferring_laws,
)
from support.random_algebra import AlgebraProgram

import lumora as lm
from lumora.compiler.laws.apply import LAWS
from lumora.runtime.program import CompiledProgram


@pytest.fixture
def fallbacks(monkeypatch):
    calls, unchecked = [], CompiledProgram.unchecked
    monkeypatch.setattr(CompiledProgram, "unchecked", lambda *x: calls.append(x) or unchecked(*x))
    with preferring_laws():
        yield calls


@pytest.mark.parametrize("name", ["attention with no softmax", "tril"])
def test_products_that_overflow_or_vanish_in_the_other_order(name, fallbacks):
    _, function, shapes = CASES[name]
    compiled = lm.compile(partial(function, lm))
    scales = [(1, 1, 1), (0, 0, 0), (1e-30, 1e22, 1e22), (1e30, 1e-25, 1e-25)]
    for own, failures in zip(scales, [0, 0, 1, 2], strict=True):
        arrays = [x * np.float32(scale) for x, scale in zip(inputs(shapes), own, strict=True)]
        assert distance(compiled(*arrays), in_float64(function, arrays)) < 5e-6
        assert len(fallbacks) == failures


@pytest.mark.parametrize("rows", [50, 500])
def test_differences_of_close_values_stay_exact(rows, fallbacks):
    differences, w = np.eye(9, 40, dtype="f4") - np.eye(9, 40, -1, "f4"), normal(40, 3)
    differences[:, 8] = 0
    x = 1e6 + normal(rows, 9)
    found = lm.compile(lambda x: x @ differences @ w)(x)
    assert distance(found, x.astype(float) @ differences @ w) < 1e-6
    assert fallbacks


@pytest.mark.parametrize("value", [np.inf, np.nan, 1e37, 1e9])
def test_one_pixel_reaches_only_its_own_windows(value, fallbacks):
    x = normal(1, 4, 80, 80)
    x[0, 1, 5, 6] = value
    with np.errstate(invalid="ignore"):
        expected = conv(np, x.astype(float), W3, 1)
    found = lm.compile(lambda x: conv(lm, x, W3, 1))(x)
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-5)
    assert fallbacks


def test_a_decay_over_ten_thousand_positions(fallbacks):
    def decayed(q, k, v):
        d = offsets(lm, q)
        return (q @ k.mT * lm.where(d >= 0, 0.9 ** d.astype(lm.float32), 0)) @ v

    q, k, v = inputs([(10_000, 4)] * 3)
    state, expected = np.zeros((4, 4)), np.zeros((10_000, 4))
    for i in range(10_000):
        state = float(np.float32(0.9)) * state + np.outer(k[i], v[i])
        expected[i] = q[i] @ state
    compiled = lm.compile(decayed)
    assert distance(compiled(q, k, v), expected) < 1e-6
    assert "running-sum" in compiled.report(q, k, v).rules
    assert not fallbacks


def test_a_factor_that_is_a_power_only_for_some_inputs(fallbacks):
    def function(xp, q, k, v, floor):
        decay = xp.maximum(0.9 ** xp.abs(offsets(xp, q, q.dtype)), floor - 1)
        return xp.tril(q @ k.mT * decay) @ v

    compiled = lm.compile(partial(function, lm))
    for failures, floor in enumerate([1.0, 1.25]):
        arrays = [*inputs([(300, 4)] * 3), np.float32([floor])]
        assert distance(compiled(*arrays), in_float64(function, arrays)) < 5e-6
        assert len(fallbacks) == failures


def test_a_bad_index_still_raises(fallbacks):
    a, v = inputs([(20, 20), (20,)])
    with pytest.raises(IndexError):
        lm.compile(lambda a, v, i: (a @ a @ v)[i])(a, v, np.array([3, 20]))


def test_random_programs_use_every_law():
    counts = Counter(x for seed in range(150) for x in AlgebraProgram(seed).check_rewrites())
    assert min(counts[law.name] for law in LAWS) >= 10
    assert counts["failed checks"] >= 5


def test_a_regrouping_keeps_a_result_near_the_smallest_normal_number():
    assert AlgebraProgram(701191).check_rewrites()


@pytest.mark.parametrize("seed", range(6))
def test_random_programs_with_random_schedules(seed, monkeypatch):
    schedules.force(monkeypatch, schedules.at_random(seed))
    AlgebraProgram(seed).check("cpu")
