"""The types of results, weak operands, and when arrays are copied."""

import itertools
from functools import partial

import numpy as np
import pytest
import torch
from support.cases import DTYPES, assert_matches, sample

import lumora as lm
from lumora.graph import trace


def test_arrays_promote_as_in_numpy():
    for a, b in itertools.product([t for t in DTYPES if t != lm.bfloat16], repeat=2):
        assert (lm.ones(2, a) + lm.ones((), b)).dtype == np.result_type(a, b), (a, b)


@pytest.mark.parametrize(
    ("dtype", "other", "expected"),
    [
        (lm.bfloat16, np.float16(1), lm.float32),
        (lm.bfloat16, np.int8(1), lm.bfloat16),
        (lm.bfloat16, np.float32(1), lm.float32),
        (lm.bfloat16, 0.5, lm.bfloat16),
        (lm.float32, np.float64(1), lm.float64),
        (lm.float32, 10**20, lm.float32),
        (lm.uint8, 3, lm.uint8),
        (lm.int8, True, lm.int8),
        (lm.int64, 0.5, lm.float32),
        (lm.bool, 2, lm.int64),
    ],
)
def test_scalars(dtype, other, expected):
    assert (lm.ones(2, dtype) * other).dtype == (other * lm.ones(2, dtype)).dtype == expected


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.5, np.float32(1.5)),
        (True, np.bool(True)),
        ([[1, 2]], np.array([[1, 2]], np.int64)),
        ([1, 0.1], np.array([1, 0.1], np.float32)),
        ([np.float64(0.1)], np.array([0.1])),
        (np.arange(3, dtype=">i4"), np.arange(3, dtype=np.int32)),
        (torch.arange(3), np.arange(3)),
    ],
)
def test_asarray(value, expected):
    assert_matches(lm.asarray(value), expected)


def test_a_wide_type_keeps_all_of_a_python_float():
    assert lm.asarray(0.1, dtype=lm.float64).item() == 0.1
    assert lm.asarray([0.1], dtype=lm.float64).item() == 0.1


def test_casts_between_all_types():
    values = np.array([0, 1, 2.75, 100])
    for a, b in itertools.product(DTYPES, repeat=2):
        x = values.astype(a)
        assert_matches(lm.astype(x, b), x.astype(np.float64).astype(b), name=f"{a} to {b}")


def test_a_float_argument_stays_weak_through_arithmetic():
    def function(half, wide, scale):
        return half * (1 / scale), wide * -scale, scale

    half, wide = sample(5, lm.float16), sample(5, lm.float64)
    results = lm.compile(function, search=0)(half, wide, 0.1)
    for result, expected in zip(results, (half * 10, wide * -0.1, np.float32(0.1)), strict=True):
        assert_matches(result, expected)


def test_outside_a_trace_a_writable_array_is_copied():
    array = np.zeros((2, 2), np.float32)
    tensors = [lm.asarray(array), lm.reshape(array, (4,)), lm.asarray(torch.from_numpy(array))]
    array += 1
    assert not any(np.asarray(x).any() for x in tensors)


def test_a_weight_is_the_very_array(tmp_path):
    np.ones(4, np.float32).tofile(tmp_path / "weights")
    mapped, plain = np.memmap(tmp_path / "weights", np.float32, "r"), sample(4)
    weights = trace(lambda x: x * mapped + plain, plain).leaves("weight")
    assert {id(node.attr.array) for node in weights} == {id(mapped), id(plain)}
    assert lm.asarray(mapped).node.attr.array is mapped


def test_lists_may_hold_tensors():
    def function(xp, x):
        rows = xp.asarray([[x[0], 1], (2, x[2])], dtype=xp.int32)
        return xp.asarray([x[1], 0.0, x[0]], dtype=x.dtype), rows, xp.asarray([x, -x]), x * [x[0]]

    x = np.array([1.5, -2, 3], np.float32)
    for run in (partial(function, lm), lm.compile(partial(function, lm), device="reference")):
        for found, expected in zip(run(lm.asarray(x)), function(np, x), strict=True):
            assert_matches(found, expected)


def test_numbers_in_a_list_take_the_type_of_its_tensors():
    def function(x):
        return lm.asarray([x[1], 0.0, x[0]])

    x = np.array([1, 2], np.float16)
    for run in (function, lm.compile(function, device="reference")):
        assert_matches(run(lm.asarray(x)), np.array([2, 0, 1], np.float16))
    with pytest.raises(lm.LumoraError, match="asarray: the items' shapes"):
        lm.compile(lambda x: lm.asarray([x, x[0]]), device="reference")(x)
