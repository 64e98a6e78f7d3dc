"""Whole plans: waits between many tiles, states, bad indices and results that are passed on."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import plans

import lumora as lm

X = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.mark.parametrize("program", plans.PROGRAMS)
def test_every_kind_of_wait(monkeypatch, device, program):
    plans.small_tiles(monkeypatch)
    marks = {"x": {0: lm.Dim("rows", plans.ROWS, buckets=())}}
    function = lm.compile(lambda x: program(lm, x), device=device, dynamic=marks)
    for seed, rows in enumerate([plans.ROWS, 1, 37, 5]):
        monkeypatch.setenv("LUMORA_EMULATOR_SEED", str(seed))
        plans.check(function, program, rows, seed)


@pytest.mark.everywhere
def test_a_long_plan_with_a_loop(device):
    """On a GPU it spans several windows of steps."""

    def shuffle(xp, x):
        for _ in range(40):
            x = xp.flip(x, axis=0) @ np.roll(np.eye(6, dtype=np.float32), 1, axis=1)
        return x

    def repeated(x):
        return lm.scan(lambda x, _: (shuffle(lm, x), None), shuffle(lm, x), length=3)[0]

    expected = X
    for _ in range(4):
        expected = shuffle(np, expected)
    assert_array_equal(lm.compile(repeated, device=device)(X), expected)


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_raises_and_the_next_call_works(device, bad):
    state = lm.State(X)

    @lm.compile(device=device)
    def put(i, row):
        state.value = state.value.at[i].set(row)

    with pytest.raises(IndexError):
        put(np.array(bad), X[1])
    assert_array_equal(state.value, X)
    put(np.array(-1), X[1])
    assert_array_equal(state.value, X[[0, 1, 2, 1]])


@pytest.mark.everywhere
def test_a_state_follows_its_users(device):
    state = lm.State(X)

    def double():
        state.value = state.value * 2

    here, on_host, plain = (lm.compile(double, device=d) for d in (device, "cpu", "reference"))
    for function in (here, here, on_host, here, plain, here):
        function()
    assert_array_equal(state.value, X * 64)
    state.value = X + 1
    here()
    assert_array_equal(state.value, 2 * X + 2)


def test_results_are_arguments_anywhere(device):
    square = lm.compile(lambda x: x * x, device=device)
    first = square(X)
    second = square(first)
    assert_array_equal(lm.compile(lambda x, y: x - y)(second, first), X**4 - X**2)
    assert_array_equal(square(first.mT), X.T**4)
    assert_array_equal(first + 1, X**2 + 1)


def test_a_timeline_has_every_kernel(device):
    compiled, x = (
        lm.compile(lambda x: plans.attention(lm, x), device=device),
        np.ones((150, 24), "f"),
    )
    spans = compiled.timeline(x)
    assert {span.kernel for span in spans} == set(
        range(sum(k.phases for k in compiled.report(x).kernels))
    )
    assert all(span.start <= span.end for span in spans)
