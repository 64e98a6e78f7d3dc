"""Reductions, the softmax family and matrix products."""

import numpy as np
import pytest
import torch
from support.cases import (
    DTYPES,
    FLOATS,
    Case,
    check_compiled,
    check_eagerly,
    like_numpy,
    name_of,
    sample,
)

import lumora as lm

inf, nan = np.inf, np.nan
X = sample((3, 5, 7))


def reduction(name, x, ulps=0, **settings):
    def formula(xp, x):
        return getattr(xp, name)(x, **settings)

    return like_numpy(f"{name}-{x.dtype}{x.shape}-{settings}", formula, x, ulps=ulps, scale=1)


def from_torch(name, x, **settings):
    wide = torch.from_numpy(x.astype(np.float64))
    expected = getattr(torch, name)(wide, settings["axis"]).numpy().astype(x.dtype)
    label = f"{name}-{x.dtype}{x.shape}-{settings}"
    return Case(label, lambda x: getattr(lm, name)(x, **settings), (x,), expected, 4, 1)


def product(a_shape, b_shape, a_type=lm.float32, b_type=lm.float32, result=lm.float32):
    a, b = sample(a_shape, a_type), sample(b_shape, b_type, seed=1)
    wide = np.float64 if result in FLOATS else result
    expected = np.asarray(a.astype(wide) @ b.astype(wide)).astype(result)
    # Halves are rounded once, at the end. In float32 each addition is.
    ulps, scale = (1, 1) if result.itemsize == 2 else (4, a_shape[-1] ** 0.5)
    return Case(f"{a_type}{a_shape} @ {b_type}{b_shape}", lm.matmul, (a, b), expected, ulps, scale)


ORDERED = ["max", "min", "argmax", "argmin", "any", "all"]
AWKWARD = np.array([[1, nan, nan], [nan, 4.6, 5], [2, 2, 2], [-inf, -inf, -inf], [0, inf, 0]], "f")
SCORES = np.array([[-inf, -inf, 1], [1e4, 1e4 - 1, -1e4], [-inf, -inf, -inf], [0, inf, 1]], "f")
SOFT = ["softmax", "log_softmax", "logsumexp"]
EVERY_AXIS = [
    reduction(name, X, ulps=16, axis=axis, keepdims=keepdims)
    for name in [*ORDERED, "sum", "prod", "mean", "var"]
    for axis in (None, 0, -1, (0, 2), ())
    for keepdims in (False, True)
    if not (name.startswith("arg") and isinstance(axis, tuple))
]
EVERY_TYPE = [
    reduction(name, sample((4, 6), dtype), axis=1)
    for dtype in DTYPES
    for name in ORDERED + ["sum", "prod"] * (dtype not in FLOATS)
]
TABLES = {
    "order": [
        *(reduction(name, AWKWARD, axis=1) for name in ORDERED),
        reduction("min", np.array([[-128, 0], [127, 5]], np.int8), axis=1),
        reduction("argmin", np.array([[3, 0, 0], [255, 255, 1]], np.uint8), axis=1),
        reduction("argmax", X),
        reduction("max", np.array(3.0, "f")),
    ],
    "totals": [
        reduction("sum", X, 16, axis=(0, 2)),
        reduction("prod", X, 8, axis=1, keepdims=True),
        reduction("mean", X, 4, axis=-1),
        reduction("var", X, 8, axis=1, correction=1),
        reduction("sum", sample(300, lm.int8), dtype=lm.int8),
        *(reduction(name, np.zeros((2, 0), "f"), axis=1) for name in ("sum", "prod", "any", "all")),
        like_numpy("methods", lambda xp, x: x.max(0).min(axis=1).mean(), X, ulps=2),
        Case("half mean", lm.mean, (np.full(70000, 3, np.float16),), np.float16(3)),
        Case("integer mean", lm.mean, (np.arange(4),), np.float32(1.5)),
        Case("no freedom", lambda x: lm.var(x, correction=2), (X[0, 0, :2],), np.float32(nan)),
    ],
    "softmax": [
        *(from_torch(name, x, axis=1) for name in SOFT for x in (X, SCORES)),
        from_torch("softmax", X.astype(lm.bfloat16), axis=-1),
        from_torch("logsumexp", np.zeros((2, 0), "f"), axis=1),
    ],
    "products": [
        product((7, 7), (7, 7)),
        product((5,), (5,)),
        product((5,), (2, 5, 3)),
        product((2, 3, 5), (5,)),
        product((2, 1, 3, 5), (4, 5, 1)),
        product((0, 3), (3, 2)),
        product((3, 67), (67, 5), b_type=lm.bfloat16),
        product((3, 301), (301, 5), lm.float16, lm.float16, lm.float16),
        product((3, 9), (9, 5), lm.int8, lm.int8, lm.int8),
        like_numpy("vecdot", lambda xp, a, b: xp.vecdot(a, b), X, X[0, 0], ulps=8, scale=1),
        like_numpy("vecdot axis", lambda xp, a: xp.vecdot(a, a[0], axis=-2), X, ulps=8, scale=1),
    ],
}
ALL = [*EVERY_AXIS, *EVERY_TYPE, *(case for table in TABLES.values() for case in table)]


@pytest.mark.parametrize("case", ALL, ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


@pytest.mark.parametrize("table", TABLES)
def test_compiled(table, device):
    check_compiled(TABLES[table], device)


def test_reductions_of_truth_values_are_methods_too():
    x = lm.asarray([[True, False], [True, True]])
    assert (x.any(axis=0).tolist(), x.all(axis=0).tolist()) == ([True, True], [True, False])


@pytest.mark.parametrize("reduction", [np.sum, np.prod, np.mean, np.max, np.min, np.any, np.all])
def test_numpy_reduces_a_tensor_too(reduction):
    x = np.array([[1.0, 0.0], [2.0, 4.0]])
    assert reduction(lm.asarray(x), axis=0).tolist() == reduction(x, axis=0).tolist()
