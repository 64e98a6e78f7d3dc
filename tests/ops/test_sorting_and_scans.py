"""Sorts, running totals and merged updates at lengths that take every path, and their cost."""

import numpy as np
import pytest
import torch
from support.cases import (
    Case,
    assert_matches,
    awkward,
    check_compiled,
    check_eagerly,
    like_numpy,
    name_of,
    sample,
)

import lumora as lm
from lumora.graph import trace


def tied(shape, dtype):
    return np.random.default_rng(0).choice(awkward(dtype), shape)


def top(shape, dtype, k, axis, largest):
    x = tied(shape, dtype) if dtype != lm.int32 else sample(shape, dtype)
    order = torch.argsort(torch.from_numpy(x), stable=True, dim=axis, descending=largest)
    label = f"top {k} of {dtype}{shape}, {largest}"
    expected = order.narrow(axis, 0, k).numpy()
    return Case(label, lambda x: lm.top_k(x, k, axis=axis, largest=largest)[1], (x,), expected)


def update(method, ufunc, subscript, dtype=lm.float32):
    x = np.sign(sample((4, 5, 3), lm.int8)).astype(dtype)
    values, expected = (sample(x[subscript].shape, lm.int8, 1) // 43).astype(dtype), x.copy()
    ufunc.at(expected, subscript, values)
    label = f"at.{method} {dtype} {subscript}"
    return Case(label, lambda x, v: getattr(x.at[subscript], method)(v), (x, values), expected)


S, ROW, GRID = np.s_, np.array([2, -1, 2, 0, -2, 2, 2]), np.array([[0], [-3], [0]], np.int8)
SUBSCRIPTS = [S[ROW], S[:, ROW], S[GRID, :, ROW], S[1, None, ROW], S[::2, 1], S[ROW[:0]], S[...]]
UFUNCS = {"max": np.maximum, "min": np.minimum, "multiply": np.multiply}
LONG = sample((4099, 2), lm.int8).astype(np.float32)
SPOILT = np.where(np.arange(300) == 200, np.inf, np.where(np.arange(300) == 270, np.nan, 1.0))
TABLE, WANTED = np.sort(tied((3, 11), lm.int64)), tied((3, 20), lm.int64)[:, ::-1].copy()
CASES = [
    *(
        top(shape, dtype, k, axis, largest)
        for shape, axis in (((2, 301), -1), ((301, 2), 0))
        for dtype, largest in ((lm.float32, True), (lm.int64, False), (lm.int32, True))
        for k in (0, 1, 3, 9, 100, 301)
    ),
    *(update(*pair, subscript) for pair in UFUNCS.items() for subscript in SUBSCRIPTS),
    *(update(*pair, S[ROW], dtype) for pair in UFUNCS.items() for dtype in (lm.bool, lm.float16)),
    like_numpy("long sum", lambda xp, x: xp.cumulative_sum(x, axis=0), LONG),
    like_numpy("nothing leaks back", lambda xp, x: xp.cumulative_sum(x), SPOILT),
    like_numpy(
        "zero before overflow", lambda xp, x: xp.cumulative_prod(x), np.arange(999, dtype="f")
    ),
    like_numpy(
        "narrow sum", lambda xp, x: xp.cumulative_sum(x, dtype=xp.int8), sample(40, lm.int8)
    ),
    like_numpy(
        "diff's ends", lambda xp, x: xp.diff(x, axis=0, prepend=x[0, 0], append=x[:2]), LONG
    ),
    like_numpy(
        "sorter",
        lambda xp, x, v: xp.searchsorted(x, v, sorter=xp.argsort(x)),
        *(sample(50, lm.int8), LONG[:9] + 0.5),
    ),
    Case(
        "search by rows",
        *(lm.searchsorted, (TABLE, WANTED)),
        np.stack([np.searchsorted(*pair) for pair in zip(TABLE, WANTED, strict=True)]),
    ),
]


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_eagerly(case):
    check_eagerly(case)


def test_compiled(device):
    cases = [top((2, 301), lm.float32, 3, -1, True), update("max", np.maximum, S[:, ROW])]
    check_compiled([*cases, like_numpy("sum", lambda xp, x: xp.cumulative_sum(x), SPOILT)], device)


def test_every_short_length_sorts():
    for size in range(35):
        x = sample(size, lm.int8, size)
        assert_matches(lm.sort(x, descending=True), np.sort(x)[::-1])


def test_zeros_of_both_signs_keep_their_order():
    x = np.float32([0.0, -0.0, -1, 0.0, -0.0])
    assert_matches(lm.signbit(lm.sort(x)), np.signbit(np.sort(x, stable=True)))


def test_a_long_running_sum_stays_accurate():
    x = np.full(200_000, 0.1, np.float32)
    assert_matches(lm.cumulative_sum(x), np.cumsum(x, dtype=np.float64).astype(np.float32), ulps=8)


def work(graph):
    """Elements computed. An update in place costs only what it writes."""
    total = 0
    for node in graph.nodes():
        if node.op == "scan":
            total += node.attr.length * work(node.attr.body)
        else:
            total += np.prod((node.inputs[1] if node.op == "scatter" else node).shape)
    return total


@pytest.mark.parametrize(
    ("function", "growth"),
    [
        (lm.cumulative_sum, 17),
        (lm.cumulative_prod, 17),
        (lambda x: lm.top_k(x, 5), 17),
        (lm.sort, 32),
        (lambda x: lm.searchsorted(x, x), 22),
        (lambda x: x.at[x.astype(lm.int32)].max(x), 32),
        (lambda x: lm.stack(lm.unstack(x.reshape(-1, 128))), 17),
    ],
)
def test_sixteen_times_the_length_is_far_from_256_times_the_work(function, growth):
    short, long = (work(trace(function, lm.zeros(size))) for size in (1 << 12, 1 << 16))
    assert long < growth * short


def formulas(xp, x):
    return [
        *(xp.cumulative_sum(x), xp.cumulative_prod(x / 64), xp.argsort(x, stable=True), xp.diff(x)),
        *(xp.searchsorted(xp.sort(x), x), xp.roll(x, 3), xp.pad(x, 3, mode="reflect")),
        *(xp.tile(x, 2), xp.eye(x.shape[0], dtype=x.dtype), xp.concat([x] * 17)),
        xp.linspace(0, 1, x.shape[0], dtype=x.dtype),
        xp.einsum("i,j,j->i", x, x, x),
    ]


def test_one_trace_serves_every_length():
    dynamic = {"x": {0: lm.Dim("n", 300, buckets=())}}
    compiled = lm.compile(lambda x: formulas(lm, x), device="reference", dynamic=dynamic)
    for size in (1, 2, 16, 17, 300):
        x = sample(size, lm.int8, size).astype(np.float64)
        for number, pair in enumerate(zip(compiled(x), formulas(np, x), strict=True)):
            assert_matches(*pair, ulps=1, name=f"formula {number} at {size}")
