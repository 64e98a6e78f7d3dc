"""The array API's names, its questions about types, and the array object."""

import inspect
import operator

import numpy as np
import pytest
import torch
from support.cases import FLOATS, INTEGERS, check_eagerly, like_numpy, name_of, sample

import lumora as lm

# The functions and constants of the standard's main namespace in its 2024.12 edition.
NAMES = """
abs acos acosh add all any arange argmax argmin argsort asarray asin asinh astype atan atan2 atanh
bitwise_and bitwise_invert bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
broadcast_arrays broadcast_to can_cast ceil clip concat conj copysign cos cosh count_nonzero
cumulative_prod cumulative_sum diff divide e empty empty_like equal exp expand_dims expm1 eye finfo
flip floor floor_divide from_dlpack full full_like greater greater_equal hypot iinfo imag inf
isdtype isfinite isinf isnan less less_equal linspace log log10 log1p log2 logaddexp logical_and
logical_not logical_or logical_xor matmul matrix_transpose max maximum mean meshgrid min minimum
moveaxis multiply nan negative newaxis nextafter nonzero not_equal ones ones_like permute_dims pi
positive pow prod real reciprocal remainder repeat reshape result_type roll round searchsorted sign
signbit sin sinh sort sqrt square squeeze stack std subtract sum take take_along_axis tan tanh
tensordot tile tril triu trunc unique_all unique_counts unique_inverse unique_values unstack var
vecdot where zeros zeros_like
"""
X, ROW = sample((2, 3, 4)), sample(4, seed=1)
PARTS = [sample((2, n % 3, 3), lm.float16, n) for n in range(40)]
CASES = [
    like_numpy("eye", lambda xp: xp.eye(3, 5, k=1, dtype=xp.int8, device="cpu")),
    like_numpy("eye below", lambda xp: xp.eye(3, k=-2, dtype=xp.bool)),
    *(
        like_numpy(
            f"linspace {n} {end}",
            lambda xp, n=n, end=end: xp.linspace(-0.3, 7, n, endpoint=end, dtype=xp.float64),
        )
        for n in (0, 1, 7)
        for end in (True, False)
    ),
    like_numpy("whole linspace", lambda xp: xp.linspace(-3, 4, num=5, dtype=xp.int32)),
    like_numpy("empty", lambda xp, x: xp.ones_like(xp.empty_like(x)) + xp.empty(0, "f").size, X),
    like_numpy("meshgrid", lambda xp, x: xp.stack(xp.meshgrid(x, x[:2], x[1:])), ROW),
    like_numpy("matrix grid", lambda xp, x: xp.stack(xp.meshgrid(x, x[:2], indexing="ij")), ROW),
    like_numpy("broadcast", lambda xp, x, y: xp.stack(xp.broadcast_arrays(x[..., :1], y)), X, ROW),
    like_numpy("unstack", lambda xp, x: xp.stack(xp.unstack(x, axis=-2)), X),
    like_numpy("roll", lambda xp, x: xp.roll(x, (1, -6, 1), axis=(0, 2, 0)), X),
    like_numpy("roll both", lambda xp, x: xp.roll(x, 2, axis=(1, 2)), X),
    like_numpy("repeat each", lambda xp, x: xp.repeat(x, [2, 0, 3], axis=1), X),
    like_numpy("repeat all", lambda xp, x: xp.repeat(x, xp.asarray([2])), X),
    like_numpy("newaxis", lambda xp, x: x[:, xp.newaxis], X),
    like_numpy("many parts", lambda xp, *xs: xp.concat(xs, axis=1), *PARTS),
    *(
        like_numpy(f"{n} equal parts", lambda xp, *xs: xp.concat(xs, axis=1), *sample((n, 2, 3, 2)))
        for n in (17, 24, 43)
    ),
]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_against_numpy(case):
    check_eagerly(case)


def test_every_name_is_public():
    assert set(NAMES.split()) <= set(lm.__all__)


def test_everything_that_makes_an_array_takes_a_device():
    filled = [name + like for name in ("empty", "full", "ones", "zeros") for like in ("", "_like")]
    for name in [*filled, "arange", "asarray", "astype", "eye", "from_dlpack", "linspace"]:
        assert inspect.signature(getattr(lm, name)).parameters["device"].default is None


def test_questions_about_types():
    standard = lm.__array_namespace_info__().dtypes()
    kinds = ["bool", "signed integer", "unsigned integer", "integral", "real floating", "numeric"]
    assert len(standard) == 11
    for a in standard.values():
        for kind in [*kinds, ("bool", lm.int8), "complex floating"]:
            assert lm.isdtype(a, kind) == np.isdtype(a, kind)
        for b in standard.values():
            assert lm.can_cast(lm.zeros(1, a), b) == np.can_cast(a, b)
            assert lm.result_type(lm.zeros(1, a), b, True) == np.result_type(a, b)
    assert lm.result_type(lm.bfloat16, 1.0, 1) == lm.bfloat16


@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_limits(dtype):
    name = "finfo" if dtype in FLOATS else "iinfo"
    found, expected = getattr(lm, name)(dtype), getattr(torch, name)(getattr(torch, dtype.name))
    assert found.dtype == dtype
    assert all(getattr(found, field) == getattr(expected, field) for field in found._fields[:-1])


def test_the_array_object():
    x = lm.asarray(np.int8(2))
    assert x.__array_namespace__(api_version=lm.__array_api_version__) is lm
    assert (operator.index(x), complex(x), "abc"[x]) == (2, 2 + 0j, "c")
    assert x.device == lm.__array_namespace_info__().default_device()
    assert x.to_device(x.device).item() == 2
    assert np.arange(5)[lm.asarray([1, 3])].tolist() == [1, 3]


def test_memory_is_shared_only_when_that_is_allowed():
    array = X.copy()
    x = lm.asarray(array, copy=False)
    shared = [x, lm.from_dlpack(torch.from_numpy(array)), lm.astype(x, x.dtype, copy=False)]
    apart = [lm.asarray(array), lm.from_dlpack(array, copy=True), lm.astype(x, x.dtype)]
    apart += [lm.asarray(x, copy=True), lm.reshape(x, -1, copy=True)]
    assert all(np.shares_memory(np.asarray(y), array) for y in shared)
    assert not any(np.shares_memory(np.asarray(y), array) for y in apart)
