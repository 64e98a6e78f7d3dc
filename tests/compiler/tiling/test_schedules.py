"""Whatever the schedule, the result is the same."""

import numpy as np
import pytest
from support import kernels, schedules
from support.random_graphs import RandomProgram

import lumora as lm


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("case", [*kernels.FLOATS, kernels.nibbles_by_bytes])
def test_any_schedule_gives_numpys_result(monkeypatch, case, seed, device):
    schedules.force(monkeypatch, schedules.at_random(seed))
    kernels.check(case, device=device, threads=3)


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_graphs_under_random_schedules(monkeypatch, seed, device):
    schedules.force(monkeypatch, schedules.at_random(seed))
    RandomProgram(seed).check(device)


@pytest.mark.parametrize("seed", range(3))
def test_one_schedule_serves_every_dynamic_size(monkeypatch, seed, device):
    schedules.force(monkeypatch, schedules.at_random(seed))
    rows, keys = lm.Dim("rows", max=70, buckets=()), lm.Dim("keys", max=300, buckets=())
    dynamic = [{0: rows}, {0: keys}, {0: keys}]
    attend = lm.compile(lambda q, k, v: lm.softmax(q @ k.mT) @ v, device=device, dynamic=dynamic)
    for t, n in [(1, 1), (7, 8), (8, 129), (25, 31), (49, 256), (70, 300)]:
        q, k, v = kernels.normal(t, 16), kernels.normal(n, 16), kernels.normal(n, 9)
        expected = kernels.softmax(q.astype(float) @ k.T) @ v
        np.testing.assert_allclose(attend(q, k, v), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["sum", "max"])
def test_a_long_reduction_may_be_split_on_a_short_first_axis(monkeypatch, name):
    schedules.force(monkeypatch, lambda space: space({"split": 1}))
    x = kernels.normal(3, 300, 301)
    compiled = lm.compile(lambda x: getattr(lm, name)(x * x))
    np.testing.assert_allclose(compiled(x), getattr(np, name)(x.astype(float) ** 2), rtol=1e-5)
    assert compiled.report(x).kernels[0].schedule["split"] == 1


def test_a_part_as_long_as_an_inner_sum_is_not_mistaken_for_it(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({"split": 128}))
    x, w = kernels.normal(5, 128), kernels.normal(512, 128)
    compiled = lm.compile(lambda x, w: lm.max(x @ w.mT, axis=-1))
    np.testing.assert_allclose(compiled(x, w), (x.astype(float) @ w.T).max(axis=-1), rtol=1e-5)
    assert compiled.report(x, w).kernels[0].schedule["split"] == 128
