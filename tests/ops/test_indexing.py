"""Indexing and functional updates against NumPy."""

import itertools

import numpy as np
import pytest
from support.cases import Case, assert_matches, check_compiled, check_eagerly, like_numpy, sample

import lumora as lm

X = np.arange(4 * 5 * 4 * 3, dtype=np.float32).reshape(4, 5, 4, 3)
ROW, GRID = np.array([2, -1, 2]), np.array([[0], [-3]], np.int8)
S = np.s_
SUBSCRIPTS = [
    S[-1],
    S[1:, None, ::-2, 0],
    S[ROW],
    S[:, ROW],
    S[GRID, ROW],
    S[1:3, GRID, ROW, ::2],
    S[ROW, :, GRID],
    S[0, :, ROW],
    S[..., [0, 0]],
    S[3:1],
]
ITEMS = [0, -2, None, ..., S[:], S[1:], S[::-2], S[2:2], ROW, GRID, np.array(1)]


def cases_for(subscript):
    values = sample(X[subscript].shape, lm.int8).astype(np.float32)
    replaced, added = X.copy(), X.copy()
    replaced[subscript] = values
    np.add.at(added, subscript, values)
    return [
        Case(f"get {subscript}", lambda x: x[subscript], (X,), X[subscript]),
        Case(f"set {subscript}", lambda x, v: x.at[subscript].set(v), (X, values), replaced),
        Case(f"add {subscript}", lambda x, v: x.at[subscript].add(v), (X, values), added),
    ]


def test_random_subscripts_eagerly():
    rng = np.random.default_rng(0)
    for _ in range(400):
        subscript = tuple(ITEMS[i] for i in rng.integers(len(ITEMS), size=rng.integers(5)))
        if sum(item is ... for item in subscript) < 2:
            for case in cases_for(subscript):
                check_eagerly(case)


def test_every_slice_eagerly():
    bounds = [None, *range(-5, 6)]
    for size, start, stop, step in itertools.product((0, 3), bounds, bounds, (1, 2, -1, -3)):
        assert lm.arange(size)[start:stop:step].tolist() == list(range(size))[start:stop:step]


@pytest.mark.parametrize("kind", range(3), ids=["get", "set", "add"])
def test_subscripts_compiled(kind, device):
    check_compiled([cases_for(subscript)[kind] for subscript in SUBSCRIPTS], device)


ORDER = np.argsort(sample((4, 5, 2, 1)), axis=2)
HALVES = np.zeros(3, lm.bfloat16)
OTHERS = [
    like_numpy("take", lambda xp, x, i: xp.take(x, i, axis=-2), X, GRID),
    like_numpy("take flat", lambda xp, x, i: xp.take(x, i), X, ROW),
    like_numpy("along", lambda xp, x, i: xp.take_along_axis(x, i, axis=2), X, ORDER),
    like_numpy("along grows", lambda xp, x, i: xp.take_along_axis(x[:1], i, axis=2), X, ORDER),
    like_numpy("no indices", lambda xp, x: x[[]], X),
    Case(
        "set casts",
        lambda x: x.at[1].set(X[0, 0, 0, 2]),
        (HALVES,),
        np.array([0, 2, 0], lm.bfloat16),
    ),
    Case(
        "halves add in float32",
        lambda x: x.at[lm.zeros(512, lm.int32)].add(1),
        (HALVES,),
        np.array([512, 0, 0], lm.bfloat16),
    ),
]


def test_other_selections(device):
    for case in OTHERS:
        check_eagerly(case)
    check_compiled(OTHERS, device)


def test_an_update_leaves_the_original_alone():
    x = lm.asarray(X)
    assert x.at[0].set(-1).sum().item() != X.sum()
    assert_matches(x, X)
