"""Elementary functions against NumPy and PyTorch in float64, in units of the last place."""

import numpy as np
import pytest
import torch
from support.cases import FLOATS, HALVES, Case, check_compiled, check_eagerly, name_of

import lumora as lm

inf, nan = np.inf, np.nan
SIZES = np.concatenate([np.geomspace(1e-9, 1, 80), np.linspace(0.01, 4, 400)])
NEAR = np.concatenate([SIZES, -SIZES, [0, inf, -inf, nan]])
WIDE = np.concatenate([NEAR, [50, -50, 89, 200, 8000, -8000, 1e30]])


def from_torch(function, **settings):
    return lambda x: function(torch.from_numpy(x), **settings).numpy()


# Rounding `x * log2(e)` costs about `abs(x)` ulps, so what holds `exp` is tried near zero.
FUNCTIONS = {
    "sqrt": (np.sqrt, WIDE, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), WIDE, 2),
    "reciprocal": (np.reciprocal, WIDE, 1),
    "exp2": (np.exp2, WIDE, 3),
    "exp": (np.exp, NEAR, 6),
    "expm1": (np.expm1, NEAR, 6),
    "log2": (np.log2, WIDE, 3),
    "log": (np.log, WIDE, 4),
    "log1p": (np.log1p, WIDE, 5),
    "tanh": (np.tanh, WIDE, 4),
    "sigmoid": (from_torch(torch.sigmoid), NEAR, 6),
    "silu": (from_torch(torch.nn.functional.silu), NEAR, 6),
    "relu": (from_torch(torch.relu), WIDE, 0),
    "softplus": (from_torch(torch.nn.functional.softplus), NEAR, 8),
    "sin": (np.sin, WIDE[:-1], 3),
    "cos": (np.cos, WIDE[:-1], 8),
}


def cases_for(dtype):
    cases = []
    with np.errstate(all="ignore"):
        for name, (reference, points, ulps) in FUNCTIONS.items():
            x = points.astype(dtype)
            expected = reference(x.astype(np.float64)).astype(dtype)
            ulps, scale = min(ulps, 1) if dtype in HALVES else ulps, name in ("sin", "cos")
            cases.append(Case(f"{name}-{dtype}", getattr(lm, name), (x,), expected, ulps, scale))
    return cases


@pytest.mark.parametrize("case", [c for dtype in FLOATS for c in cases_for(dtype)], ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


@pytest.mark.parametrize("dtype", [lm.float32, lm.float64], ids=str)
def test_compiled(dtype, device):
    check_compiled(cases_for(dtype), device)


def exactly(name, function, points, values):
    return Case(name, function, (np.array(points, np.float32),), np.array(values, np.float32))


def powers():
    points = np.array([-inf, -3, -2, -1, -0.5, -0.0, 0, 0.5, 1, 2, 3, inf, nan], np.float32)
    x, y = (grid.copy() for grid in np.meshgrid(points, points))
    with np.errstate(all="ignore"):
        yield Case("pow", lm.pow, (x, y), np.power(x, y), ulps=8)
        for n in (0, 1, 3, -2, 0.5, -0.5, 1.5):
            # Spelled out, for NumPy takes a scalar 0.5 as `sqrt`, which differs at -inf.
            expected = np.power(points, np.full_like(points, n))
            yield Case(f"pow {n}", lambda x, n=n: x**n, (points,), expected, ulps=4)


EXTREMES = [
    exactly("silu", lm.silu, [200, -200], [200, 0]),
    exactly("exp", lm.exp, [89, -200, 0], [inf, 0, 1]),
    exactly("expm1", lm.expm1, [1e30, -1e30, 1e-30], [inf, -1, 1e-30]),
    exactly("log1p", lm.log1p, [-1, -2], [-inf, nan]),
    Case("integers", lm.sqrt, (np.array([4, 9]),), np.array([2, 3], np.float32)),
    *powers(),
]


@pytest.mark.parametrize("case", EXTREMES, ids=name_of)
def test_extreme_eagerly(case):
    check_eagerly(case)


def test_extremes_compiled(device):
    check_compiled(EXTREMES, device)


@pytest.mark.parametrize("dtype", [np.int8, np.int64])
def test_negative_integer_exponents_in_a_tensor_give_what_pytorch_gives(dtype):
    bases, exponents = np.arange(-3, 4, dtype=dtype)[:, None], np.arange(-3, 4, dtype=dtype)
    expected = torch.pow(torch.tensor(bases), torch.tensor(exponents)).tolist()
    assert lm.pow(bases, exponents).tolist() == expected
    assert lm.compile(lm.pow, search=0)(bases, exponents).tolist() == expected
