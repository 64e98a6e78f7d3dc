"""A test of a symbolic size gives Python's answer for the real size, or raises."""

import threading

import numpy as np
import pytest

import lumora as lm
from lumora.errors import ShapeError
from lumora.graph.index import Affine, Var

ROWS = lm.Dim("rows", 64)


def branch(test, dim=ROWS):
    def function(x):
        return x + (1 if test(x.shape) else 2)

    return lm.compile(function, dynamic={"x": {0: dim}}, device="reference")


def matches_five(shape):
    match shape:
        case (5, _):
            return True
    return False


OPEN = [
    lambda s: s[0] == 5,
    lambda s: s[0] != 5,
    lambda s: 5 == s[0],  # noqa: SIM300
    lambda s: s[0] == 5.0,
    lambda s: s[0] == np.int64(5),
    lambda s: np.int64(5) == s[0],
    lambda s: s[0] < 5,
    lambda s: s[0] >= 4.5,
    lambda s: s[0] in (5, 70),
    lambda s: s[0] in range(4, 6),
    lambda s: s == (5, 3),
    lambda s: list(s) != [5, 3],
    lambda s: np.array_equal(s, (5, 3)),
    lambda s: s[0] - 5,
    lambda s: max(s[0], 5) == 5,
    matches_five,
]


@pytest.mark.parametrize("test", OPEN)
def test_an_open_test_raises_and_buckets_can_decide_it(test):
    message = r"size rows.* from -?\d+ to \d+ .* lm\.where.* buckets .*test_size_comparisons.py:\d+"
    with pytest.raises(ShapeError, match=message):
        branch(test)(np.zeros((5, 3)))
    decided = branch(test, lm.Dim("rows", 64, buckets=(3, 4, 5)))
    for rows in (2, 5, 9):
        assert decided(np.zeros((rows, 3))).tolist()[0][0] == (1 if test((rows, 3)) else 2)


@pytest.mark.parametrize(
    "test",
    [
        lambda s: s[0] == 1,
        lambda s: s[0] > 16,
        lambda s: s[0] == 5.5,
        lambda s: s[0] < np.inf,
        lambda s: s[0],
        lambda s: s[0] == None,  # noqa: E711
        lambda s: s[0] + 1 - 1 == s[0],
        lambda s: s[0] < 2 * s[0],
        lambda s: s == (s[0], 3),
    ],
)
def test_the_bounds_decide(test):
    compiled = branch(test)
    for rows in (1, 2, 16, 17):
        assert compiled(np.zeros((rows, 3))).tolist()[0][0] == (1 if test((rows, 3)) else 2)


@pytest.mark.parametrize("test", [lambda s: s[0] in {1, 5}, lambda s: {(5, 3): 1}.get(s)])
def test_a_lookup_by_hash_raises(test):
    with pytest.raises(ShapeError, match=r"size rows .* a set or a dictionary"):
        branch(test)(np.zeros((5, 3)))


def test_two_dims_may_or_may_not_be_equal():
    dynamic = {"x": {0: ROWS, 1: lm.Dim("columns", 64)}}
    compiled = lm.compile(lambda x: x * (x.shape[0] == x.shape[1]), dynamic=dynamic)
    with pytest.raises(ShapeError, match="rows == columns"):
        compiled(np.zeros((5, 5)))


def test_outside_a_trace_indices_compare_by_identity():
    """That holds in another thread while one traces, and costs no Python call afterwards."""
    size, found = Var("n", 2, 16).index, []

    def compare_elsewhere(shape):
        thread = threading.Thread(target=lambda: found.append((size == 5, size in {size})))
        thread.start()
        thread.join()
        return shape[0] == 5

    with pytest.raises(ShapeError):
        branch(compare_elsewhere)(np.zeros((5, 3)))
    assert found == [(False, True)]
    assert Affine.__eq__ is object.__eq__ and Affine.__hash__ is object.__hash__


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_node_may_be_freed_under_a_users_line():
    def function(x):
        unused = lm.broadcast_to(x, (7, *x.shape))
        del unused
        return x

    lm.compile(function, dynamic={"x": {0: ROWS}}, device="reference")(np.zeros((5, 3)))
