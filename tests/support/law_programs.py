"""Programs that the laws rewrite, in many spellings, and ways to apply the laws to them.

Each takes `xp`, which is Lumora or NumPy, so NumPy in float64 gives the expected values.
"""

import shutil
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import lumora as lm
from lumora.compiler.constants import fold_constants
from lumora.compiler.laws.apply import AS_WRITTEN, apply_laws
from lumora.compiler.policy.interface import Policy
from lumora.graph import trace
from lumora.graph.interpreter import interpret
from lumora.graph.rewriting import inline_calls
from lumora.storage import cache_folder


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def inputs(shapes):
    return [normal(*shape, seed=i) for i, shape in enumerate(shapes)]


def distance(found, expected):
    found = np.asarray(found, np.float64)
    assert found.shape == expected.shape
    scale = np.abs(expected).max() or 1.0
    return np.linalg.norm((found - expected) / scale) / (np.linalg.norm(expected / scale) or 1.0)


def in_float64(function, arrays):
    with np.errstate(all="ignore"):
        return function(np, *(x.astype(np.float64) for x in arrays))


def _nth(offer, number):
    return [*offer.rewrites][number % len(offer.rewrites)]


def rewritten(function, arrays, number=0):
    """Every law takes its rewrite of this number, whatever that costs."""
    graph = fold_constants(inline_calls(trace(partial(function, lm), *arrays)))
    return apply_laws(graph, lambda _, offer, axes: _nth(offer, number), allows_checks=True)


def interpreted(graph, arrays):
    """The outputs. A check that fails raises."""
    given = dict(zip(graph.inputs, arrays, strict=True))
    return interpret([*graph.outputs, *graph.checks], given, {})[: len(graph.outputs)]


@contextmanager
def preferring_laws(number=0):
    """Small programs then get the algorithms that large ones do, on every device."""
    forget_plans = partial(shutil.rmtree, cache_folder() / "plans", ignore_errors=True)
    forget_plans()
    try:
        with patch.object(Policy, "algorithms", lambda _, x, axes: [_nth(x, number), AS_WRITTEN]):
            yield
    finally:
        forget_plans()


def conv(xp, x, w, padding=0, stride=1):
    if xp is lm:
        return lm.conv(x, w, padding=padding, stride=stride)
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * rank)
    patches = sliding_window_view(x, w.shape[2:], range(2, x.ndim))
    patches = patches[(slice(None),) * 2 + (slice(None, None, stride),) * rank]
    total = np.tensordot(patches, w, ([1, *range(-rank, 0)], [1, *range(-rank, 0)]))
    return np.moveaxis(total, -1, 1)


def mean_pool(xp, x, size, stride):
    if xp is lm:
        return lm.avg_pool(x, size, stride=stride)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride].mean((-1, -2))


def stuffed(xp, x, step):
    shape = (*x.shape[:-2], *((n - 1) * step + 1 for n in x.shape[-2:]))
    if xp is lm:
        return lm.zeros(shape, x.dtype).at[..., ::step, ::step].set(x)
    zeros = np.zeros(shape, x.dtype)
    zeros[..., ::step, ::step] = x
    return zeros


def repeated(xp, x, times):
    return xp.repeat(xp.repeat(x, times, axis=-1), times, axis=-2)


def looked_up(xp, x, times):
    rows, columns = (xp.arange(n * times) // times for n in x.shape[-2:])
    return x[:, :, rows[:, None], columns]


def offsets(xp, x, dtype=None):
    positions = xp.arange(x.shape[-2], dtype=dtype)
    return positions[:, None] - positions


def running_log_gate(xp, g):
    return xp.cumulative_sum(-xp.abs(g) / 8, axis=-2)


def retention(xp, q, k, v, base=None):
    base = np.float32([0.9, 0.99])[:, None, None] if base is None else base
    d = offsets(xp, q)
    return (q @ k.mT * xp.where(d >= 0, xp.asarray(base) ** xp.astype(d, q.dtype), 0)) @ v


def state_space(xp, c, b, x, g):
    a = running_log_gate(xp, g)
    return (c @ b.mT * xp.exp(xp.where(offsets(xp, c) >= 0, a - a.mT, -xp.inf))) @ x


def gated_by_channel(xp, q, k, v, g):
    a = running_log_gate(xp, g)
    decay = xp.exp(a[:, :, None] - a[:, None])
    return xp.tril(xp.sum(q[:, :, None] * k[:, None] * decay, axis=-1)) @ v


def normalised_linear_attention(xp, q, k, v):
    scores = xp.tril(xp.exp(q) @ xp.exp(k).mT)
    return (scores / xp.sum(scores, axis=-1, keepdims=True)) @ v


def with_slopes(xp, q, k, v, slopes):
    d = offsets(xp, q, q.dtype)
    return (q @ k.mT / 3 * xp.exp(-xp.abs(slopes) / 9 * xp.maximum(d, 0)) * (d >= 0)) @ v


T = 150
QKV, IMAGE = [(2, T, 6), (2, T, 6), (2, T, 5)], (2, 4, 11, 13)
W1, W2, B1, W3 = normal(12, 40), normal(40, 9), normal(40), normal(5, 4, 3, 3)
GAUSSIAN = np.exp(-np.square(np.mgrid[-3:4, -3:4]).sum(0) / 5).astype(np.float32)[None, None]
LOWER = np.tril(np.ones((T, T), np.float32))
DECAYS = LOWER * np.float32(0.95) ** np.subtract.outer(*[np.arange(T, dtype=np.float32)] * 2)

# For each law: its programs by name, with the shapes of their inputs.
PROGRAMS = {
    "regroup": {
        "matrices and a vector": (lambda xp, a, b, v: a @ b @ v, [(20, 30), (30, 25), (25,)]),
        "a long chain": (
            lambda xp, a, b, c, d, v: 0.5 * (a @ b) @ c @ d @ v,
            [(20, 30), (30, 25), (25, 22), (22, 31), (31, 2)],
        ),
        "attention with no softmax": (lambda xp, q, k, v: (q @ k.mT / 4) @ v, QKV),
        "a mean after a layer": (lambda xp, x: xp.mean(x @ W1 + B1, axis=1), [(3, 50, 12)]),
        "two layers": (lambda xp, x: (x @ W1 + B1) @ W2 + 1, [(50, 12)]),
        "a mean after a convolution": (lambda xp, x: xp.mean(conv(xp, x, W3, 1), (2, 3)), [IMAGE]),
        "pooling after a convolution": (
            lambda xp, x: mean_pool(xp, conv(xp, x, W3), 3, 3),
            [IMAGE],
        ),
        "a box filter": (lambda xp, x: mean_pool(xp, x, 7, 1), [(1, 2, 30, 31)]),
        "a stored Gaussian": (lambda xp, x: conv(xp, x, GAUSSIAN, 3), [(2, 1, 30, 31)]),
        "an outer product as a filter": (
            lambda xp, x, u, v: conv(xp, x, (u[:, None] * v)[None, None], 2),
            [(2, 1, 30, 31), (7,), (6,)],
        ),
        "three factors": (
            lambda xp, a, w, b: xp.sum(a[:, :, None, None] * w * b[:, None, :, None], axis=(1, 2)),
            [(9, 10), (10, 11, 12), (9, 11)],
        ),
        "a squared product": (lambda xp, a, b: xp.sum((a @ b) * (a @ b)), [(40, 3), (3, 50)]),
    },
    "running-sum": {
        "tril": (lambda xp, q, k, v: xp.tril(q @ k.mT) @ v, QKV),
        "strictly earlier": (lambda xp, q, k, v: xp.tril(q @ k.mT, -1) @ v, QKV),
        "later positions": (lambda xp, q, k, v: xp.triu(q @ k.mT) @ v, QKV),
        "a stored mask": (lambda xp, q, k, v: (q @ k.mT * LOWER) @ v, QKV),
        "stored decays": (lambda xp, q, k, v: (q @ k.mT * DECAYS) @ v, QKV),
        "a triangle of ones": (lambda xp, v: xp.tril(xp.ones((T, T), v.dtype)) @ v, QKV[:1]),
        "normalised": (normalised_linear_attention, QKV),
        "with padding": (
            lambda xp, q, k, v, m: xp.where(m > -1, xp.tril(q @ k.mT), 0) @ v,
            [*QKV, (2, 1, T)],
        ),
        "retention": (retention, QKV),
        "a learned base": (
            lambda xp, q, k, v, b: retention(xp, q, k, v, 1 / (1 + xp.exp(-b - 3))),
            [*QKV, (2, 1, 1)],
        ),
        "a decay in float64": (
            lambda xp, q, k, v: xp.tril(q @ k.mT * 0.9 ** abs(offsets(xp, q, xp.float64))) @ v,
            [(300, 3)] * 3,
        ),
        "slopes": (with_slopes, [*QKV, (2, 1, 1)]),
        "a state space": (state_space, [*QKV, (2, T, 1)]),
        "a gate for each channel": (gated_by_channel, [*QKV, (2, T, 6)]),
        "weighted by distance": (
            lambda xp, q, k, v: (
                xp.triu(q @ k.mT * (2 - (d := offsets(xp, q, q.dtype))) * xp.exp(d / 50)) @ v
            ),
            [(1100, 3)] * 3,
        ),
        "a sum over both positions": (
            lambda xp, q, k: xp.sum(xp.tril(q @ k.mT * offsets(xp, q, q.dtype))),
            [(1100, 3), (1100, 3)],
        ),
        "many chunks": (state_space, [(1100, 3), (1100, 3), (1100, 2), (1100, 1)]),
    },
    "skip-zeros-and-repeats": {
        "a diagonal": (lambda xp, d, b: (xp.eye(70, dtype=d.dtype) * d) @ b, [(70,), (70, 9)]),
        "a trace": (lambda xp, a: xp.sum(xp.eye(70, dtype=a.dtype) * (a @ a)), [(70, 70)]),
        "a band": (lambda xp, a, b: xp.triu(xp.tril(a, 2), -5) @ b, [(70, 81), (81, 9)]),
        "a local window": (
            lambda xp, q, k, v: xp.where(abs(offsets(xp, q)) < 9, xp.tanh(q @ k.mT), 0) @ v,
            QKV,
        ),
        "stuffed zeros": (lambda xp, x: conv(xp, stuffed(xp, x, 2), W3, 1), [IMAGE]),
        "a wide stride": (
            lambda xp, x, w: conv(xp, stuffed(xp, x, 3), w, 4),
            [IMAGE, (3, 4, 6, 5)],
        ),
        "a stuffed filter": (
            lambda xp, x, w: conv(xp, x, stuffed(xp, w, 3), 2),
            [IMAGE, (3, 4, 3, 2)],
        ),
        "a stored stuffed filter": (lambda xp, x: conv(xp, x, stuffed(np, W3, 2)), [IMAGE]),
        "upsampled windows": (lambda xp, x: conv(xp, xp.tanh(repeated(xp, x, 2)), W3, 1), [IMAGE]),
        "looked up": (lambda xp, x: conv(xp, looked_up(xp, x, 3), W3, 1), [IMAGE]),
        "pointwise work": (lambda xp, x: xp.sin(repeated(xp, x, 3) * 2) + 1, [IMAGE]),
        "a layer after upsampling": (
            lambda xp, x, w: xp.tanh(conv(xp, looked_up(xp, x, 2), w)),
            [IMAGE, (3, 4, 1, 1)],
        ),
    },
    "bilinear-scheme": {
        "3x3": (lambda xp, x: xp.maximum(conv(xp, x, W3, 1), 0), [IMAGE]),
        "whole tiles": (lambda xp, x: conv(xp, x, W3, 1) + 1, [(1, 4, 12, 8)]),
        "filters as inputs": (conv, [IMAGE, (5, 4, 3, 3)]),
        "one dimension": (partial(conv, padding=2), [(2, 4, 41), (6, 4, 5)]),
        "three dimensions": (conv, [(1, 3, 5, 9, 8), (4, 3, 2, 3, 2)]),
    },
}
CASES = {name: (law, *program) for law, own in PROGRAMS.items() for name, program in own.items()}
