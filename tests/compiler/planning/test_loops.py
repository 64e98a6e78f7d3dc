"""Compiled scans against Python loops over NumPy arrays."""

import numpy as np
import pytest
from support.cases import assert_matches

import lumora as lm

XS = np.arange(15, dtype=np.int64).reshape(5, 3) % 7 - 2
WEIGHT = np.arange(9, dtype=np.int64).reshape(3, 3) - 3


def scan(xp, step, carry, xs, reverse=False):
    if xp is lm:
        return lm.scan(step, carry, xs, reverse=reverse)
    like = np.asarray(step(carry, np.zeros(xs.shape[1:], xs.dtype))[1])
    ys = np.empty((len(xs), *like.shape), like.dtype)
    for i in reversed(range(len(xs))) if reverse else range(len(xs)):
        carry, ys[i] = step(carry, xs[i])
    return carry, ys


def put(x, i, value):
    return x.at[i].set(value) if isinstance(x, lm.Tensor) else np.where(np.arange(3) == i, value, x)


def rotating(xp, xs, start):
    carry, ys = scan(xp, lambda c, x: ((c[1], c[2], c[0] + x), c[0]), (start, start, -start), xs)
    return *carry, ys


def swapping(xp, xs, start):
    carry, ys = scan(xp, lambda c, x: (c[::-1], c[0] * x), (start, start * 2), xs, reverse=True)
    return *carry, ys


def with_weights(xp, xs, start):
    weight = xp.asarray(WEIGHT)
    return scan(xp, lambda c, x: (c @ weight + x, weight), weight[0], xs)


def carries_from_elsewhere(xp, xs, start):
    """Each carry becomes something that lives in other memory: a capture, a row, another carry."""
    captured = start * 5

    def step(c, x):
        return (captured, x, c[1], c[3]), c[0] + c[1] * c[2] + c[3]

    carry, ys = scan(xp, step, (start,) * 4, xs)
    return *carry, ys, captured


def scattering(xp, xs, start):
    captured = start + 1

    def step(c, x):
        return put(c, x[0] % 3, x[1]), c + put(captured, x[1] % 3, x[2])

    return scan(xp, step, start, xs)


def nested(xp, xs, start):
    weight, captured = xp.asarray(WEIGHT), start * start

    def outer(c, x):
        def inner(d, row):
            return d @ weight % 11 + row * x + c + captured, d

        last, history = scan(xp, inner, c, weight, reverse=True)
        return last + history.sum(axis=0), history

    return scan(xp, outer, start, xs)


def nested_over_the_same_rows(xp, xs, start):
    def outer(c, x):
        last, history = scan(xp, lambda d, row: (d + row * x, d), c, xs)
        return last - c, history.sum(axis=0)

    return scan(xp, outer, start, xs, reverse=True)


def in_turn(xp, xs, start):
    first, ys = scan(xp, lambda c, x: (c + x, c), start, xs)
    second, zs = scan(xp, lambda c, y: (c * 2 + first, y + c), first, ys, reverse=True)
    return put(first, 0, 1), second, zs


PROGRAMS = [
    rotating,
    swapping,
    with_weights,
    carries_from_elsewhere,
    scattering,
    nested,
    nested_over_the_same_rows,
    in_turn,
]


def check(function, program, xs):
    for actual, expected in zip(function(xs, XS[1]), program(np, xs, XS[1]), strict=True):
        assert_matches(actual, expected)


@pytest.mark.parametrize("program", PROGRAMS)
def test_every_dynamic_length(program, device):
    """The first row is dropped, so that the shortest call makes no turns at all."""
    dynamic = {"xs": {0: lm.Dim("n", len(XS), buckets=())}}

    def shortened(xp, xs, start):
        return program(xp, xs[1:], start)

    function = lm.compile(
        lambda xs, start: shortened(lm, xs, start), device=device, dynamic=dynamic
    )
    for length in (5, 1, 2, 4):
        check(function, shortened, XS[:length])


@pytest.mark.parametrize("length", [0, 1, 4])
@pytest.mark.parametrize("program", [swapping, scattering, nested])
def test_fixed_lengths(program, length):
    check(lm.compile(lambda xs, start: program(lm, xs, start), search=0), program, XS[:length])


def test_states_start_feed_and_take_a_scan():
    def advance(xp, start, rows):
        last, ys = scan(xp, lambda c, x: (c + x + start, c + rows[0]), start, rows, reverse=True)
        return last, ys, start

    values = XS[0], XS
    start, rows = map(lm.State, values)

    @lm.compile(search=0)
    def step():
        start.value, rows.value, old = advance(lm, start.value, rows.value)
        return old

    for _ in range(3):
        *values, old = advance(np, *values)
        assert_matches(step(), old)
        assert_matches(start.value, values[0])
        assert_matches(rows.value, values[1])
