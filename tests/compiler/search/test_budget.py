"""The search keeps to its time, goes on from what is known, and learns. Timings are injected."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest

import lumora as lm
from lumora.backends.cpu.fitted_costs import FITTED
from lumora.compiler.backend import machine_key, open_backend
from lumora.compiler.search import region_tuner
from lumora.compiler.search.cost_model import CostModel
from lumora.records.store import TuningRecords

A = np.random.default_rng(0).standard_normal((96, 96), np.float32)


def product(search):
    return lm.compile(lambda a, b: a @ b, search=search, threads=2)


def kernel(search):
    (only,) = product(search).report(A, A).kernels
    return only


def test_no_search_measures_nothing(injected):
    assert not kernel(0).measured
    assert injected.timings == 0


def test_more_seconds_go_on_from_what_is_known(injected):
    first = kernel(3).tried
    assert kernel(3).tried == kernel(0).tried == first
    assert injected.timings == 3
    assert len(kernel(5).tried) >= len(first) + 2
    assert injected.timings == 5
    compiled = product(0)
    compiled.tune(2, A, A)
    assert compiled.report(A, A).search_seconds == injected.timings == 7


def test_an_interrupted_search_is_resumed(injected):
    def seconds(region, trial):
        if injected.timings == 3:
            raise KeyboardInterrupt
        return 1e-3

    injected.seconds = seconds
    assert not kernel(0).tried
    with pytest.raises(KeyboardInterrupt):
        kernel(5)
    assert len(kernel(0).tried) >= 3
    del injected.seconds
    kernel(5)
    assert injected.timings == 5


@pytest.mark.parametrize(("ratio", "wins"), [(0.5, True), (0.99, False), (2, False)])
def test_a_challenger_wins_only_beyond_the_noise(injected, ratio, wins):
    first, times = kernel(0), {}
    injected.seconds = lambda _, trial: times.setdefault(trial.code, ratio if times else 1)
    found = kernel(4)
    assert (found.source != first.source) == wins
    assert found.seconds == (ratio if wins else 1)
    np.testing.assert_allclose(product(0)(A, A), A @ A, atol=1e-4)


def test_time_goes_to_the_larger_region(injected):
    def both(a):
        return a @ a, a[:8, :8] + 1

    injected.seconds = lambda region, _: 1e-3 if "sum" in str(region) else 1e-6
    large, small = lm.compile(both, search=4, threads=2).report(A).kernels
    assert len(large.tried) >= 3
    assert len(small.tried) <= 1


def test_time_goes_where_the_gap_to_the_roofline_is_widest(injected):
    """At the injected limits, the product cannot take less than 2 * 96**3 / 1e11 s."""

    def both(a):
        return a @ a, lm.max(a[:, :64], axis=0)

    injected.seconds = lambda region, _: 1.8e-5 if "sum" in str(region) else 1e-5
    kernels = lm.compile(both, search=12, threads=2).report(A).kernels
    slower, quicker = sorted(kernels, key=lambda x: -x.seconds)
    assert len(quicker.tried) > 2 * len(slower.tried)


def test_a_lucky_first_look_does_not_win(injected):
    first, looks = kernel(0), Counter()

    def seconds(region, trial):
        looks[trial.code] += 1
        return 5e-4 if len(looks) > 1 and looks[trial.code] <= 7 else 1e-3

    injected.seconds = seconds
    assert kernel(5).source == first.source


def test_stored_timings_teach_the_model_that_compiles(injected):
    untrained = kernel(0).seconds
    with closing(TuningRecords(machine_key(open_backend("cpu", 2)))) as records:
        for i, name in enumerate([*FITTED] * 20):
            records.add(str(i), "{}", {name: 1000}, 10 * CostModel(FITTED).predict({name: 1000}))
    compiled = product(0)
    compiled.tune(0, A, A)
    assert compiled.report(A, A).seconds > 3 * untrained


def maxima(a, b):
    shared = a @ b
    return lm.max(shared, axis=0), lm.max(shared, axis=1)


@pytest.mark.parametrize(
    ("rows", "stored_at_first", "stored_at_last"),
    [(512, False, True), (512, False, False), (256, True, False), (256, True, True)],
)
def test_whole_programs_timings_decide_whether_a_shared_value_is_stored(
    injected, monkeypatch, rows, stored_at_first, stored_at_last
):
    monkeypatch.setattr(region_tuner, "descend", lambda space, *_: space({}))  # This saves time.
    a, b = np.resize(A, (rows, 16)), np.resize(A, (16, 512))

    def is_stored(search):
        return len(lm.compile(maxima, search=search, threads=2).report(a, b).kernels) == 3

    def program_seconds(trial):
        """The kernels' own times, which are all equal, would always favour having fewer."""
        return 1e-4 if (trial.plan.arena_bytes >= rows * 512 * 4) == stored_at_last else 2e-4

    injected.program_seconds = program_seconds
    assert is_stored(0) == stored_at_first
    assert is_stored(8) == is_stored(0) == stored_at_last
    for found, axis in zip(lm.compile(maxima, search=0, threads=2)(a, b), (0, 1), strict=True):
        np.testing.assert_allclose(found, (a @ b).max(axis), rtol=1e-5)
