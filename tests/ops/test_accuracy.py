"""The bound that docs/accuracy.md promises, on a seeded sample of the benchmark's sweep."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from support.cases import FLOATS, assert_matches

import lumora as lm

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/accuracy.py"))
REFERENCES = SWEEP["UNARY"] | SWEEP["BINARY"]
BOUNDS = {lm.float32: 1e-5, lm.float64: 1.5e-13}
SPECIAL = np.array([0, 0.5, 1, 2, 3, np.inf, np.nan])


def assert_within_bound(names, dtype, device):
    measured = SWEEP["measure"](names, dtype, 1 << 13, device)
    assert [row for row in measured if row[1] > BOUNDS[dtype]] == []


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_every_function_on_the_interpreter(dtype):
    assert_within_bound(list(REFERENCES), dtype, "reference")


def test_the_most_delicate_compiled():
    assert_within_bound(["pow", "tan", "erfc"], lm.float32, "cpu")


@pytest.mark.parametrize("name", REFERENCES)
def test_special_values_and_signed_zeros(name):
    points = np.concatenate([SPECIAL, -SPECIAL])
    given = [points] if name in SWEEP["UNARY"] else [x.copy() for x in np.meshgrid(points, points)]
    for dtype in FLOATS:
        with np.errstate(all="ignore"):
            expected = REFERENCES[name](*given).astype(np.float64).astype(dtype)
        found = np.asarray(getattr(lm, name)(*(x.astype(dtype) for x in given)))
        assert_matches(found, expected, ulps=1 if dtype.itemsize == 2 else 64, name=str(dtype))
        zeros = expected == 0
        assert_matches(np.signbit(found[zeros]), np.signbit(expected[zeros]), name=str(dtype))


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_erf_saturates_exactly(dtype):
    x = np.concatenate([np.linspace(3, 7, 4000), [1e30]]).astype(dtype)
    assert (lm.erf(x).max().item(), lm.erf(x)[-1].item(), lm.erf(-x)[-1].item()) == (1, 1, -1)


def test_a_tangent_next_to_a_pole_too_large_to_double():
    x = np.arange(0x7F000000, 0x7F800000, 37, dtype=np.uint32).view(np.float32)
    exact = np.tan(x.astype(np.float64))
    steepest = np.argsort(-np.abs(exact))[:50]
    assert_matches(lm.tan(x[steepest]), exact[steepest].astype(np.float32), ulps=8)
