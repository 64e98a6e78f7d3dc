"""`scan` against Python loops, and `State`."""

import numpy as np
import pytest
from support.cases import assert_matches, sample

import lumora as lm
from lumora.graph import trace

XS = sample((5, 3), lm.int8).astype(np.int64)


@pytest.fixture(params=["eager", "reference", "cpu"])
def run(request):
    def call(function, *arrays):
        if request.param == "eager":
            return function(*map(lm.asarray, arrays))
        return lm.compile(function, device=request.param, search=0)(*arrays)

    return call


def accumulate(total, x):
    return total + x, total + x


@pytest.mark.parametrize("reverse", [False, True])
def test_running_sum(run, reverse):
    last, sums = run(lambda xs: lm.scan(accumulate, xs[0] * 0, xs, reverse=reverse), XS)
    order = slice(None, None, -1 if reverse else 1)
    assert_matches(last, XS.sum(0))
    assert_matches(sums, XS[order].cumsum(0)[order])


def test_carries_that_swap_and_no_sequence(run):
    (a, b), nothing = run(
        lambda: lm.scan(lambda c, _: ((c[1], c[0] + c[1]), None), (0, 1), length=10)
    )
    assert (a.item(), b.item(), nothing) == (55, 89, None)


def test_trees(run):
    def step(carry, row):
        best = lm.maximum(carry["best"], row[0] * row[1])
        return {"best": best, "count": carry["count"] + 1}, [carry["count"], best]

    start = {"best": XS[0] ** 2, "count": 0}
    last, (counts, bests) = run(lambda xs: lm.scan(step, start, (xs, xs)), XS)
    assert (last["count"].item(), counts.tolist()) == (5, [0, 1, 2, 3, 4])
    assert_matches(bests, np.maximum.accumulate(XS**2))


def test_nested_scans_capture_from_every_level(run):
    def function(xs):
        def outer(total, row):
            return lm.scan(lambda c, x: accumulate(c, x * row[0] + xs.max()), total, row)

        return lm.scan(outer, 0, xs)[1]

    assert_matches(run(function, XS), (XS * XS[:, :1] + XS.max()).cumsum().reshape(XS.shape))


def test_no_turns(run):
    last, sums = run(lambda xs: lm.scan(accumulate, xs[0], xs[:0]), XS)
    assert_matches(last, XS[0])
    assert_matches(sums, XS[:0])


def test_a_dynamic_length():
    @lm.compile(search=0, dynamic={"xs": {0: lm.Dim("n", 5, buckets=())}})
    def sums(xs):
        return lm.scan(accumulate, lm.zeros(3, lm.int64), xs, reverse=True)[1]

    for length in (1, 4):
        assert_matches(sums(XS[:length]), XS[:length][::-1].cumsum(0)[::-1])


def test_what_never_changes_is_computed_outside():
    graph = trace(lambda x: lm.scan(lambda c, _: (c + lm.sin(x), None), x, length=2), sample(3))
    (loop,) = graph.leaves("scan")
    assert (len(graph.leaves("sin")), len(loop.attr.body.leaves("sin"))) == (1, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((accumulate, 0, (XS, XS[1:])), "needs one length"),
        ((accumulate, 0), "needs one length"),
        ((accumulate, 0, XS), r"the step turns int64\(\) into int64\(3,\)"),
        ((lambda c, x: ((c, c), x), 0, XS), "the step changes the carry's structure"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(ValueError, match=f"scan: {message}.*test_scan.py"):
        lm.scan(*arguments)


def test_state_lasts_from_call_to_call(run):
    rows, count = lm.State.zeros((3, 3), lm.int64), lm.State(np.int32(0))

    def append(row):
        rows.value = rows.value.at[count.value].set(row)
        count.value += 1
        return rows.value.sum(0)

    first, second = run(append, XS[0]), run(append, XS[1])
    assert_matches(first, XS[0])
    assert_matches(second, XS[:2].sum(0))
    assert count.value.item() == 2


def test_state_takes_a_python_number_in_its_own_type():
    wide, whole = lm.State(np.float64(0)), lm.State(np.int8(0))
    wide.value, whole.value = 0.1, 3
    assert (wide.value.item(), whole.value.item()) == (0.1, 3)
    with pytest.raises(ValueError, match=r"State: holds int8\(\), and cannot take float32"):
        whole.value = 0.5


def test_state_cannot_change_inside_a_step():
    state = lm.State(np.int64(0))

    def step(carry, x):
        state.value = x
        return carry, None

    with pytest.raises(ValueError, match="assign a State after the scan"):
        lm.scan(step, 0, XS[0])
