"""The limits of a processor, and which of them each kind of work is held against."""

import json

import pytest

from lumora.backends import CpuBackend
from lumora.backends.cpu import limits
from lumora.compiler.backend import Limits
from lumora.models import Cost

MEASURED = Limits(1e10, 1e11, 2, {"int8": 4e11}, [(1 << 20, 9e10), (1 << 24, 3e10)])


def test_each_limit_is_the_best_try_of_its_own_instruction(monkeypatch):
    backend, clock = CpuBackend(threads=1), iter(range(1 << 20))

    def seconds(launch):
        launch()
        return 1.0 if next(clock) % 11 == 0 else 50.0  # Most tries are disturbed.

    monkeypatch.setattr(limits, "_MULTIPLY_ADDS", 24 * 100)
    monkeypatch.setattr(backend, "seconds", seconds)
    found, lanes = backend.limits(), backend.target.vector_bytes // 4
    assert found.flops_per_second == 2 * 2400 * lanes
    groups = {"int8": 4, "int16": 2, "bfloat16": 2}
    assert len(found.dot_rates) >= 2 * bool(backend.target.dots)
    assert found.dot_rates == {x: groups[x] * found.flops_per_second for x in found.dot_rates}
    assert found.bytes_per_second == pytest.approx(64 << 20, rel=1e-3)


@pytest.mark.parametrize(
    ("working_set", "rate"),
    [(100, 9e10), (1 << 23, 9e10), (1 << 24, 3e10), (3 << 23, 3e10), (1 << 25, 1e10)],
)
def test_what_a_cache_may_hold_has_that_caches_bandwidth(working_set, rate):
    assert MEASURED.bandwidth(working_set) == rate
    assert Limits(*json.loads(json.dumps(MEASURED))).bandwidth(working_set) == rate


def test_each_type_counts_against_its_own_peak():
    cost = Cost(10**9, 7 * 10**11, {"int8": 4 * 10**11, "float32": 10**11, "bfloat16": 2 * 10**11})
    assert cost.least_seconds(MEASURED) == {"memory": 0.1, "arithmetic": 1 + 1 + 2}
    # A device that measured no dot products may have any peak for them.
    assert cost.least_seconds(Limits(1e10, 1e11, 2))["arithmetic"] == 1
