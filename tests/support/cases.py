"""Tables of cases, each run eagerly and, a table at a time, through the compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import lumora as lm

HALVES = [lm.float16, lm.bfloat16]
FLOATS = [lm.float32, lm.float64, *HALVES]
INTEGERS = [lm.int8, lm.int16, lm.int32, lm.int64, lm.uint8, lm.uint16, lm.uint32, lm.uint64]
DTYPES = [lm.bool, *INTEGERS, *FLOATS]


class Case(NamedTuple):
    """A float may be off by `ulps` epsilons of its size, or of `scale` if that is more."""

    name: str
    function: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]
    expected: np.ndarray
    ulps: float = 0
    scale: float = 0


def like_numpy(name, formula, *arrays, ulps=0, scale=0):
    """A case whose `formula(xp, *arrays)` means the same with NumPy and with Lumora as `xp`."""
    with np.errstate(all="ignore"):
        expected = np.asarray(formula(np, *arrays))
    return Case(name, lambda *tensors: formula(lm, *tensors), arrays, expected, ulps, scale)


def sample(shape, dtype=lm.float32, seed=0):
    """Normal floats, or integers from the whole range of their type."""
    rng = np.random.default_rng(seed)
    if dtype == lm.bool:
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.standard_normal(shape).astype(dtype)


def awkward(dtype):
    """The values at which operations on this type tend to go wrong."""
    if dtype == lm.bool:
        return np.array([False, True])
    if dtype in FLOATS:
        return np.array(
            [-np.inf, -7, -2.5, -0.3, -0.0, 0, 1e-3, 0.1, 1, 2, 77.5, np.inf, np.nan], dtype
        )
    info = np.iinfo(dtype)
    ends = np.array([info.min, info.max, info.max // 2 + 1], dtype)
    return np.concatenate([ends, np.array([-7, -1, 0, 1, 2, 5, info.bits - 1, 64]).astype(dtype)])


def assert_matches(actual, expected, ulps=0, scale=0, name=""):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    if expected.dtype not in FLOATS:
        np.testing.assert_array_equal(actual, expected, err_msg=name)
        return
    info = ml_dtypes.finfo(expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite], err_msg=name)
    actual, expected = actual[finite], expected[finite]
    size = np.maximum(np.abs(expected), max(scale, float(info.tiny)))
    errors = np.abs(actual - expected) / size / float(info.eps)
    bad = ~(errors <= ulps)
    assert not bad.any(), f"{name}: {actual[bad]} != {expected[bad]}, by {errors[bad]} ulps"


def check_eagerly(case):
    result = case.function(*map(lm.asarray, case.arrays))
    assert_matches(result, case.expected, case.ulps, case.scale, case.name)


def check_compiled(cases, device):
    """All cases as one program, in which cases with the same array read the same input."""
    arrays = {id(x): x for case in cases for x in case.arrays}

    def program(tensors):
        given = dict(zip(arrays, tensors, strict=True))
        return [case.function(*(given[id(x)] for x in case.arrays)) for case in cases]

    results = lm.compile(program, device=device, search=0)(list(arrays.values()))
    for case, result in zip(cases, results, strict=True):
        assert_matches(result, case.expected, case.ulps, case.scale, case.name)


def name_of(case):
    return case.name
