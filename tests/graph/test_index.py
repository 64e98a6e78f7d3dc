"""The algebra of sizes and indices against brute force."""

import copy
import gc
import itertools
import operator
import pickle
from random import Random

import numpy as np
import pytest

from lumora.errors import ShapeError
from lumora.graph import index as ix
from lumora.graph.index import (
    Var,
    ceil_div,
    concrete,
    divide,
    evaluate,
    high,
    least,
    low,
    substitute,
)
from lumora.graph.interning import Interned

A, B, N = Var("a", 0, 7), Var("b", -2, 3), Var("n", 1, 5)
POINTS = np.array(list(itertools.product(*(range(v.low, v.high + 1) for v in (A, B, N)))))
VALUES = dict(zip((A, B, N), POINTS.T, strict=True))
a, b, n = A.index, B.index, N.index


def expression(rng, depth):
    """A random expression, and its value at every point."""
    if depth == 0:
        var, scale, offset = rng.choice((A, B, N)), rng.choice((1, 1, -1, 2, 8)), rng.randint(-3, 3)
        return var.index * scale + offset, VALUES[var] * scale + offset
    x, values = expression(rng, depth - 1)
    op = rng.choice(("add", "add", "sub", "mul", "floordiv", "mod", "least"))
    if op in ("floordiv", "mod"):
        by, by_values = rng.choice([(k, k) for k in (1, 2, 3, 4, 16)] + [(n, VALUES[N])])
        return divide(x, by)[op == "mod"], getattr(operator, op)(values, by_values)
    y, others = expression(rng, rng.randrange(depth))
    if op == "least":
        return least(x, y), np.minimum(values, others)
    return getattr(operator, op)(x, y), getattr(operator, op)(values, others)


def test_values_ranges_and_substitution():
    rng = Random(0)
    for _ in range(1500):
        x, values = expression(rng, rng.randint(1, 4))
        assert np.all(evaluate(x, VALUES.__getitem__, np.minimum) == values), x
        assert low(x) <= values.min() and values.max() <= high(x), x
        point = rng.randrange(len(POINTS))
        given = {var: int(column[point]) for var, column in VALUES.items()}
        assert substitute(x, given) == concrete((x,), given)[0] == values[point], x
        partly = substitute(x, {A: n + 1})
        assert np.all(
            (evaluate(partly, VALUES.__getitem__, np.minimum) == values)[
                POINTS[:, 0] == POINTS[:, 2] + 1
            ]
        ), x


@pytest.mark.parametrize(
    ("written", "simplified"),
    [
        (a + n - a, n),
        (a - a, 0),
        (a * n, n * a),
        ((8 * n + a) // 8, n),
        ((8 * n + a) % 8, a),
        ((8 * n + a) // 16, n // 2),
        (6 * a * n // (2 * n), 3 * a),
        (ceil_div(4 * n, 4), n),
        (least(n, 5), n),
        (Var("one", 1, 1).index, 1),
    ],
)
def test_simplification(written, simplified):
    assert written == simplified


def test_python_cannot_branch_on_a_size():
    with pytest.raises(ShapeError, match="the size n is known only at run time"):
        bool(n)


def test_an_index_survives_pickling():
    """The autotuner sends regions, with their indices, to another process."""
    n = Var("n", 1, 100)
    index = least(n.index * n.index // 3 + 1, 50)
    copy = pickle.loads(pickle.dumps(index))
    assert copy == index
    assert substitute(copy, {n: 7}) == 7 * 7 // 3 + 1


def test_an_index_is_equal_to_its_copies():
    def make():
        a, n = Var("a", 0, 70).index, Var("n", 1, 50).index
        return ix.least(3 * a // 7 + a * n, n + 9) - 1

    x = make()
    assert make() == pickle.loads(pickle.dumps(x)) == copy.deepcopy(x) == x
    assert x + 1 != x and Var("a", 0, 70) != Var("a", 0, 71)


def test_an_index_stays_equal_when_its_making_is_forgotten():
    x = 2 * Var("a", 0, 70).index // 3 + 1
    for cached in (Interned.__call__, ix._affine, ix._add, ix._multiply, ix.divide):
        cached.cache_clear()
    gc.collect()
    assert 1 + Var("a", 0, 70).index * 2 // 3 == x
