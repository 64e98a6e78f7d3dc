"""Infinities, signed zeros, NaN and the ends of each type's range, on every back end."""

import ml_dtypes
import numpy as np
import pytest
from support.cases import Case, assert_matches, check_compiled, check_eagerly, like_numpy, name_of
from support.onnx_text import model

import lumora as lm
from lumora.onnx import load

inf, nan = np.inf, np.nan
LARGEST = np.finfo(np.float32).max


def floats(*values):
    return np.array(values, np.float32)


def special_pairs(dtype):
    info = ml_dtypes.finfo(dtype)
    sizes = [0, info.tiny, 0.1, 1, 2.5, 5, 2.0 ** (info.nmant + 2), info.max, inf]
    values = np.array([*sizes, *(-float(x) for x in sizes), nan], dtype)
    return [x.ravel() for x in np.meshgrid(values, values)]


def divisions(dtype):
    pairs = special_pairs(dtype)
    for name in ("floor_divide", "remainder", "fmod"):
        label = f"{name} of {np.dtype(dtype)}"
        yield like_numpy(label, lambda xp, a, b, name=name: getattr(xp, name)(a, b), *pairs)


CASES = [
    Case(
        "by infinity",
        lambda x: lm.concat([x // inf, x // -inf]),
        (floats(-5, 5, inf),),
        floats(-1, 0, nan, 0, -1, nan),
    ),
    Case("first power", lm.pow, (floats(LARGEST, -3), floats(1, 1)), floats(LARGEST, -3)),
    Case(
        "an infinity reaches only its own outputs",
        lambda x, weight: lm.conv_transpose(x[None, None], weight[None, None], stride=2)[0, 0],
        (floats(1, inf, 2), floats(1, 2, 3)),
        floats(1, 2, inf, inf, inf, 4, 6),
    ),
    Case(
        "a cubic of bytes is clipped",
        lambda x: lm.resize(x, [8], mode="cubic", antialias=True, fixed_point=True),
        (np.uint8([0, 0, 255, 255]),),
        np.uint8([0, 0, 0, 52, 203, 255, 255, 255]),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_divisions_give_numpys_values_and_zeros(dtype):
    for case in divisions(dtype):
        check_eagerly(case)
        found, is_zero = np.asarray(case.function(*case.arrays)), case.expected == 0
        assert_matches(np.signbit(found[is_zero]), np.signbit(case.expected[is_zero]))


def test_compiled(device):
    check_compiled([*CASES, *divisions(np.float32)], device)


@pytest.mark.usefixtures("with_and_without_search")
def test_floor_division_by_infinity(device):
    assert lm.compile(lambda x, y: x // y, device=device)(floats(-5), floats(inf)).tolist() == [-1]


def test_exact_quotients_and_roots_are_exact(device):
    """A product with a rounded reciprocal would make `floor(41 / 41)` zero."""
    whole = np.arange(1, 300, dtype=np.float32)
    products = whole[:, None] * whole
    compiled = lm.compile(lambda x, y: (x / y, lm.sqrt(y * y)), device=device)
    quotients, roots = compiled(products, whole)
    np.testing.assert_array_equal(quotients, products / whole)
    np.testing.assert_array_equal(roots, whole)


def test_logits_that_are_no_distribution_are_an_error(device):
    key = lm.random.key(0)
    for draw in (lm.compile(lm.random.categorical, device=device), lm.random.categorical):
        assert draw(key, floats([-inf, 0], [inf, 0])).tolist() == [1, 0]
        for row in ([0, nan], [-inf, -inf]):
            # XLA's error names no line.
            with pytest.raises(IndexError, match=None if device == "xla" else "needs a logit"):
                draw(key, floats([0, 0], row))


def test_onnx_interpolates_integers_without_wrapping_round(device):
    graph = """(uint8[1, 1, 1, 4] x) => (resized, cropped, sampled) {
        resized = Resize<mode = "cubic">(x, , , sizes)
        cropped = Resize<
            coordinate_transformation_mode = "tf_crop_and_resize", extrapolation_value = 300.0
        >(x, roi, , sizes)
        sampled = GridSample<mode = "cubic", padding_mode = "border">(x, grid)
    }"""
    known = {
        "sizes": np.int64([1, 1, 1, 8]),
        "roi": floats(0, 0, 0, -2, 1, 1, 1, 0.3),
        "grid": floats([[[-0.375, 0], [0.375, 0]]]),
    }
    results = load(model(graph, 20, **known), device=device)(np.uint8([[[[0, 0, 255, 255]]]]))
    assert [np.ravel(x).tolist() for x in results] == [
        [0, 0, 0, 58, 197, 255, 255, 255],
        [255] * 7 + [0],
        [0, 255],
    ]
