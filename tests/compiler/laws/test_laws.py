"""Each law finds its programs, and each of its rewrites gives NumPy's result."""

from functools import partial

import numpy as np
import pytest
from support.law_programs import (
    CASES,
    DECAYS,
    QKV,
    W3,
    conv,
    distance,
    in_float64,
    inputs,
    interpreted,
    normal,
    offsets,
    rewritten,
)

import lumora as lm
from lumora.compiler.laws.schemes import SCHEMES, matrices


@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("name", CASES)
def test_a_rewrite_gives_the_same_values(name, number):
    law, function, shapes = CASES[name]
    arrays = inputs(shapes)
    graph, applied, *_ = rewritten(function, arrays, number)
    assert law in [x.law for x in applied]
    (found,) = interpreted(graph, arrays)
    assert distance(found, in_float64(function, arrays)) < 5e-6


def squared_distances(xp, x, y):
    return xp.sum(xp.square(x[:, None] - y), axis=(1, 2))


def softmax_attention(xp, q, k, v):
    window = (offsets(xp, q) >= 0) & (offsets(xp, q) < 9)
    return lm.softmax(xp.where(window, q @ k.mT, -xp.inf), axis=-1) @ v


def with_factor(factor):
    return lambda xp, q, k, v: xp.tril(q @ k.mT * factor(xp, offsets(xp, q, q.dtype))) @ v


MUST_NOT_FIRE = {
    "squared distances": (squared_distances, [(50, 3), (60, 3)]),
    "distances of projections": (
        lambda xp, x, y, w: squared_distances(xp, x @ w, y @ w),
        [(50, 3), (60, 3), (3, 4)],
    ),
    "centred before a layer": (lambda xp, x, w: xp.sum((x - 1e6) @ w * x, 1), [(50, 9), (9, 9)]),
    "an activation between layers": (lambda xp, x, a: xp.tanh(x @ a) @ a.mT, [(50, 9), (9, 40)]),
    "rounding between products": (
        lambda xp, a, v: (a @ a).astype(lm.float16).astype(lm.float32) @ v,
        [(30, 30), (30,)],
    ),
    "softmax": (softmax_attention, QKV),
    "a function of the scores": (lambda xp, q, k, v: xp.tril(xp.tanh(q @ k.mT)) @ v, QKV),
    "a decay that is no power": (with_factor(lambda xp, d: 1 / (1 + xp.abs(d))), QKV),
    "a Gaussian decay": (with_factor(lambda xp, d: xp.exp(-d * d / 500)), QKV),
    "a decay that ends": (with_factor(lambda xp, d: 0.99 ** xp.minimum(d, 140)), QKV),
    "a stride": (lambda xp, x: conv(xp, x, W3, stride=2), [(1, 4, 12, 12)]),
}


@pytest.mark.parametrize("name", MUST_NOT_FIRE)
def test_no_law_fires(name):
    function, shapes = MUST_NOT_FIRE[name]
    assert not rewritten(function, inputs(shapes)).applied


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_table_has_each_schemes_error(scheme):
    b, g, a = (x.astype(np.float32) for x in matrices(scheme))
    x, w = normal(4000, 16, scheme.products), normal(4000, 16, scheme.taps, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(x, scheme.taps, axis=-1)
    plain = partial(np.einsum, "ncit,nct->ni")
    exact = plain(windows.astype(np.float64), w.astype(np.float64))
    found = ((x @ b.T) * (w @ g.T)).sum(1) @ a.T
    assert (
        scheme.error / 2
        < distance(found, exact) / distance(plain(windows, w), exact)
        < scheme.error
    )


def repeat(step, times, x):
    for _ in range(times):
        x = step(x)
    return x


DEEP = {
    "squares": lambda xp, q, k, v: xp.sum(repeat(xp.square, 40, q @ k.mT / 99)),
    "doublings": with_factor(lambda xp, d: xp.exp(repeat(lambda x: x + x, 40, -xp.abs(d) / 3e13))),
    "masked steps": lambda xp, q, k, v: repeat(xp.sin, 2000, xp.tril(q @ k.mT)) @ v,
    "scaled steps": lambda xp, q, k, v: repeat(lambda x: x * q[..., :1] ** 0, 999, q @ k.mT) @ v,
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_expressions_are_read_only_so_far(name):
    arrays = inputs(QKV)
    (found,) = interpreted(rewritten(DEEP[name], arrays).graph, arrays)
    assert distance(found, in_float64(DEEP[name], arrays)) < 1e-4


def test_a_stored_decay_that_differs_only_in_its_corner():
    decays = DECAYS.copy()
    decays[-1, 0] = 1
    function = lambda xp, q, k, v: (q @ k.mT * decays) @ v  # noqa: E731
    assert not rewritten(function, inputs(QKV)).applied


def test_a_sum_is_not_regrouped_to_save_a_product_that_another_sum_keeps():
    def total(q, k):
        return ((q @ k.mT) ** 2).sum(axis=-1, keepdims=True)

    def weighted_mean(q, k, v):
        return (q @ k.mT) ** 2 / total(q, k) @ v

    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 512, 64), np.float32)
    assert lm.compile(total).report(q, k).laws
    compiled = lm.compile(weighted_mean)
    assert not compiled.report(q, k, v).laws
    np.testing.assert_allclose(compiled(q, k, v), weighted_mean(q, k, v), atol=1e-5)
