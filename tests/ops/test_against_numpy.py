"""Operation by data type by shape by kind of input, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support.cases import DTYPES, FLOATS, HALVES, INTEGERS, Case, awkward, check_eagerly, sample

import lumora as lm

SHAPES = [(), (0,), (1,), (5,), (2, 0), (3, 1, 19)]
NUMBERS = INTEGERS + FLOATS


def inputs(shape, dtype, seed):
    """Ordinary values, the type's extremes with many ties, and a view with negative strides."""
    yield "ordinary", sample(shape, dtype, seed)
    yield "awkward", np.asarray(np.random.default_rng(seed).choice(awkward(dtype), shape))
    yield "strided", sample((*shape[::-1], 2), dtype, seed)[..., 0].T[(np.s_[::-1],) * len(shape)]


def named(name, **settings):
    return lambda xp, *arrays: getattr(xp, name)(*arrays, **settings)


def running(name, ufunc):
    return lambda xp, x: getattr(lm, name)(x, axis=-1) if xp is lm else ufunc.accumulate(x, -1)


def padded(mode):
    return lambda xp, x: xp.pad(x, (2, 7), mode=mode) if x.size else x


# A formula, the types and least rank that it takes, its number of operands, and its error.
OPERATIONS = {
    **{n: (named(n), NUMBERS, 0, 1, 0) for n in ("ceil", "trunc", "round", "sign", "signbit")},
    **{n: (named(n), NUMBERS, 0, 1, 0) for n in ("real", "imag", "conj")},
    "fmod": (named("fmod"), NUMBERS, 0, 2, 0),
    "copysign": (named("copysign"), FLOATS, 0, 2, 0),
    "nextafter": (named("nextafter"), FLOATS, 0, 2, 0),
    **{n: (named(n), FLOATS, 0, 2, 16) for n in ("atan2", "hypot", "logaddexp")},
    "count_nonzero": (named("count_nonzero", axis=-1), DTYPES, 1, 1, 0),
    "std": (named("std", axis=-1), FLOATS, 1, 1, 4),
    "diff": (named("diff", n=2), DTYPES[:-2], 1, 1, 0),
    "cumulative_sum": (named("cumulative_sum", axis=-1, include_initial=True), DTYPES, 1, 1, 32),
    "cumulative_prod": (named("cumulative_prod", axis=0), DTYPES, 1, 1, 0),
    "cumulative_max": (running("cumulative_max", np.maximum), DTYPES, 1, 1, 0),
    "cumulative_min": (running("cumulative_min", np.minimum), DTYPES, 1, 1, 0),
    "sort": (named("sort", axis=0), DTYPES, 1, 1, 0),
    "argsort": (named("argsort", stable=True), DTYPES, 1, 1, 0),
    "searchsorted": (
        lambda xp, a, b: xp.searchsorted(xp.sort(xp.reshape(a, -1)), b, side="right"),
        *(DTYPES, 0, 2, 0),
    ),
    "roll": (lambda xp, x: xp.roll(x, -4), DTYPES, 0, 1, 0),
    "tile": (lambda xp, x: xp.tile(x, (2, 3)), DTYPES, 0, 1, 0),
    **{
        m: (padded(m), [lm.bool, lm.float16], 1, 1, 0)
        for m in ("edge", "wrap", "reflect", "symmetric")
    },
}


def expected_of(name, formula, arrays):
    """Halves are computed in float32 and rounded once."""
    dtype = arrays[0].dtype
    is_widened = dtype in HALVES and name != "nextafter"
    with np.errstate(all="ignore"):
        result = np.asarray(formula(np, *(x.astype("f") if is_widened else x for x in arrays)))
        return result.astype(dtype) if is_widened and result.dtype == np.float32 else result


def cases_for(name):
    """Every type meets the richest shape, and every shape meets the first type and the last."""
    formula, dtypes, rank, operands, ulps = OPERATIONS[name]
    ends = itertools.product((dtypes[0], dtypes[-1]), SHAPES[:-1])
    for dtype, shape in [*ends, *itertools.product(dtypes, SHAPES[-1:])]:
        if len(shape) >= rank and not (name == "std" and 0 in shape):
            for pairs in zip(
                *(inputs(shape, dtype, seed) for seed in range(operands)), strict=True
            ):
                arrays = tuple(np.asarray(x) for _, x in pairs)
                label, expected = (
                    f"{name} {dtype}{shape} {pairs[0][0]}",
                    expected_of(name, formula, arrays),
                )
                allowed = min(ulps, 1) if dtype in HALVES else ulps
                yield Case(
                    label, lambda *xs: formula(lm, *xs), arrays, expected, allowed, bool(ulps)
                )


@pytest.mark.parametrize("name", OPERATIONS)
def test_against_numpy(name):
    for case in cases_for(name):
        check_eagerly(case)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_neighbours_at_the_ends_of_the_range(dtype):
    info = ml_dtypes.finfo(dtype)
    x = np.array([0, info.smallest_subnormal, info.max, np.inf], dtype)
    assert lm.nextafter(x, np.inf).tolist()[::2] == [float(info.smallest_subnormal), np.inf]
    assert lm.nextafter(x, -1).tolist()[1::2] == [0, float(info.max)]


def test_a_nan_takes_a_sign_too():
    assert lm.signbit(lm.copysign(np.float32([np.nan, -np.nan]), [-1, 1])).tolist() == [True, False]
