"""A mean and a variance in one pass, as accurate as in two."""

import numpy as np
import pytest
from support import schedules

import lumora as lm

ROWS = np.random.default_rng(0).standard_normal((7, 20_000)).astype(np.float32)
ROWS[1] += 1e5  # The mean of the squares less the squared mean would keep no digit of this.
ROWS[2] = 3.3
ROWS[3, 2500] = 1e6  # The pivot reads this element.
ROWS[4] = np.arange(20_000)
ROWS[5, 7] = np.inf
ROWS[6] *= 1e-12


@pytest.mark.parametrize("schedule", [{"tile a0": 1}, {"split": 4096}], ids=str)
def test_one_pass(schedule, monkeypatch):
    schedules.force(monkeypatch, lambda space: space({"form": "one pass", **schedule}))
    compiled = lm.compile(lambda x: lm.var(x, axis=1))
    with np.errstate(invalid="ignore"):
        expected = ROWS.astype(np.float64).var(axis=1)
    found = np.asarray(compiled(ROWS))
    assert found[2] < 1e-10
    np.testing.assert_allclose(np.delete(found, 2), np.delete(expected, 2), rtol=2e-4)
    (kernel,) = compiled.report(ROWS).kernels
    assert kernel.rules == ["pivot-for-mean"]
    assert kernel.schedule.items() >= schedule.items()


def test_deviations_from_another_centre_are_left_alone(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({"form": "one pass"}))
    compiled = lm.compile(lambda x: lm.sum(lm.square(x - lm.sum(x) / 99)))
    assert not compiled.report(ROWS[0, :100]).rules


def test_a_mean_that_is_a_result_too(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({"form": "one pass"}))
    compiled, x = lm.compile(lambda x: (lm.mean(x, axis=0), lm.var(x, axis=0))), ROWS[:2].T
    expected = x.astype(np.float64).mean(0), x.astype(np.float64).var(0)
    np.testing.assert_allclose(compiled(x), expected, rtol=1e-5, atol=1e-7)
    (kernel,) = (kernel for kernel in compiled.report(x).kernels if kernel.bytes >= x.nbytes)
    assert kernel.rules == ["pivot-for-mean"]
