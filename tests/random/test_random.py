"""The generator against its published vectors, and each distribution against its law."""

import math
from itertools import permutations

import numpy as np
import pytest
from support.cases import FLOATS, assert_matches

import lumora as lm
from lumora import random
from lumora.random import distributions, threefry

KEY, DRAWS = random.key(7), 50_000


def assert_frequencies(outcomes, probabilities):
    """Pearson's test, at about five standard deviations."""
    counts = np.bincount(np.ravel(outcomes), minlength=len(probabilities))
    expected = np.asarray(probabilities) * counts.sum()
    possible = expected > 0
    assert not counts[~possible].any()
    freedom = possible.sum() - 1
    statistic = np.sum((counts - expected)[possible] ** 2 / expected[possible])
    assert statistic < freedom + 5 * math.sqrt(2 * freedom) + 10


def assert_uniform(fractions, bins=64):
    assert_frequencies((np.asarray(fractions, float) * bins).astype(int), [1 / bins] * bins)


@pytest.mark.parametrize(
    ("key", "counter", "block"),
    [
        (0, 0, 0x6B200159_99BA4EFE),
        (2**64 - 1, 2**64 - 1, 0x1CB996FC_BB002BE7),
        (0x13198A2E_03707344, 0x243F6A88_85A308D3, 0xC4923A9C_483DF7A0),
    ],
)
def test_the_known_answers_of_threefry(key, counter, block):
    assert random.fold_in(random.key(key), counter).tolist() == list(divmod(block, 2**32))


def test_keys():
    assert random.key(np.int8(-2)).tolist() == random.key(-2).tolist() == [2**32 - 1, 2**32 - 2]
    keys = np.asarray(random.split(KEY, (3, 4)))
    assert_matches(keys[2, 1], random.fold_in(KEY, 9))
    assert len({*map(tuple, keys.reshape(-1, 2)), tuple(KEY.tolist())}) == 13
    mapped = lm.vmap(lambda key: random.normal(key, 5))(keys[0])
    assert_matches(mapped, np.stack([random.normal(key, 5) for key in keys[0]]))


@pytest.mark.parametrize("dtype", [lm.uint8, lm.uint16, lm.uint32, lm.uint64])
def test_every_byte_of_the_bits_is_uniform(dtype):
    words = np.array(random.bits(KEY, DRAWS, dtype))
    assert words.dtype == dtype
    for column in words.view(np.uint8).reshape(DRAWS, -1).T:
        assert_frequencies(column, [1 / 256] * 256)


def test_neighbours_and_sibling_keys_are_independent():
    first, second = (np.asarray(random.bits(key, DRAWS)) % 8 for key in random.split(KEY))
    assert_frequencies(first * 8 + second, [1 / 64] * 64)
    assert_frequencies(first[::2] * 8 + first[1::2], [1 / 64] * 64)


@pytest.mark.parametrize("dtype", FLOATS)
def test_uniform(dtype):
    values = np.asarray(random.uniform(KEY, DRAWS, dtype, -2, 2))
    assert values.dtype == dtype
    assert_uniform((values.astype(float) + 2) / 4)
    one = np.ones((), dtype)
    above = np.nextafter(one, one + one)
    assert set(random.uniform(KEY, 100, dtype, one, above).tolist()) == {1}


def test_uniform_over_the_widest_range_and_over_several():
    assert_uniform(
        np.asarray(random.uniform(KEY, DRAWS, minval=-3e38, maxval=3e38), float) / 6e38 + 0.5
    )
    assert_uniform(np.asarray(random.uniform(KEY, (DRAWS, 2), maxval=[1, 8])) / [1, 8])


@pytest.mark.parametrize("dtype", [lm.float32, lm.float64])
def test_normal(dtype):
    values = np.asarray(random.normal(KEY, 4 * DRAWS, dtype))
    edges = np.linspace(-3.75, 3.75, 31)
    below = [0, *(math.erfc(-edge / math.sqrt(2)) / 2 for edge in edges), 1]
    assert values.dtype == dtype
    assert_frequencies(np.searchsorted(edges, values), np.diff(below))


def test_the_most_extreme_words_give_finite_values(monkeypatch):
    words = lm.asarray(np.array([0, 2**32 - 1], np.uint32))
    quarter_turn = lm.full(2, 2**31, lm.uint32)
    monkeypatch.setattr(distributions, "random_words", lambda *_: (words, quarter_turn))
    expected = [-math.sqrt(-2 * math.log(2**-33)), 0]
    assert random.normal(KEY, 2).tolist() == pytest.approx(expected, rel=1e-6, abs=1e-3)
    monkeypatch.setattr(threefry, "random_words", lambda *_: (words, words * 0))
    assert random.categorical(KEY, [-np.inf, 0]).item() == 1
    assert random.uniform(KEY, 2).tolist() == [0, 1 - 2**-23]
    assert random.bernoulli(KEY, [0.0, 1.0]).tolist() == [False, True]


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [
        (-3, 3, lm.int64),
        (-128, 128, lm.int8),
        (0, 3 * 2**30, lm.uint32),
        (-(2**63), 2**62, lm.int64),  # A remainder of 64 bits would favour the first third.
        (0, 2**64, lm.uint64),
    ],
)
def test_randint(low, high, dtype):
    values, bins = random.randint(KEY, DRAWS // 5, low, high, dtype), 6 if high % 3 == 0 else 16
    assert values.dtype == dtype
    assert_frequencies(
        [(x - low) * bins // (high - low) for x in values.tolist()], [1 / bins] * bins
    )


def test_randint_with_arrays_as_bounds():
    values = np.asarray(random.randint(KEY, (DRAWS // 5, 3), [-2, 5, 9], [1, 7, 4]))
    assert_frequencies(values[:, 0] + 2, [1 / 3] * 3)
    assert_frequencies(values[:, 1] - 5, [1 / 2] * 2)
    assert set(values[:, 2]) == {9}
    assert_frequencies(random.randint(KEY, DRAWS, [-9], [999], lm.uint8), [1 / 256] * 256)


def test_bernoulli():
    values = np.asarray(random.bernoulli(KEY, [0, 0.1, 0.5, 1], (DRAWS, 4)))
    for column, p in zip(values.T, [0, 0.1, 0.5, 1], strict=True):
        assert_frequencies(column, [1 - p, p])


def test_categorical():
    probabilities = np.array([[0, 0.2, 0.01, 0.79], [0.5, 0, 0.5, 0]])
    with np.errstate(divide="ignore"):
        logits = (np.log(probabilities) + np.array([[0], [1e9]])).astype(np.float32)
    values = np.asarray(random.categorical(KEY, logits.T, axis=0, shape=(DRAWS, 2)))
    for column, expected in zip(values.T, probabilities, strict=True):
        assert_frequencies(column, expected)
    assert random.categorical(KEY, logits.astype(lm.bfloat16)).shape == (2,)


def test_permutation():
    orders = list(permutations(range(4)))
    mapped = lm.vmap(lambda key: random.permutation(key, 4))(random.split(KEY, 5000))
    lines = random.permutation(KEY, np.tile(np.arange(4), (5000, 1)), 1, independent=True)
    for rows in (mapped, lines):
        assert_frequencies([orders.index(tuple(row)) for row in rows.tolist()], [1 / 24] * 24)
    x = np.arange(60).reshape(3, 20)
    assert_matches(random.permutation(KEY, x, -1), x[:, np.asarray(random.permutation(KEY, 20))])
    assert random.permutation(KEY, 0).shape == (0,)


def test_every_device_gives_the_same_bits(device):
    assert_matches(
        lm.compile(lambda key: random.bits(key, 16), device=device)(KEY), random.bits(KEY, 16)
    )


def test_keys_as_states_carries_and_traced_seeds():
    def program(state, seed, x):
        def step(key, _):
            key, used = random.split(key)
            return key, random.uniform(used, x.shape)

        state.value, rows = lm.scan(step, state.value, length=2)
        return rows, random.normal(random.key(seed), 5)

    states, dynamic = [lm.State(KEY), lm.State(KEY)], {"x": {0: lm.Dim("n", 40, buckets=())}}
    compiled = lm.compile(
        lambda seed, x: program(states[0], seed, x), device="reference", dynamic=dynamic
    )
    for size in (3, 37):
        arguments = np.array(-size), np.zeros(size)
        actual, expected = compiled(*arguments), program(states[1], *arguments)
        assert_matches(actual[0], expected[0])
        assert_matches(actual[1], expected[1], 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: random.key(1.5), "needs one integer"),
        (lambda: random.key(2**64), "does not fit"),
        (lambda: random.normal(0), "not a key"),
        (lambda: random.normal(random.split(KEY)), "lm.vmap"),
        (lambda: random.uniform(KEY, 3, lm.int32), "floating"),
        (lambda: random.uniform(KEY, (), maxval=[1, 2]), "do not broadcast"),
        (lambda: random.bits(KEY, -1), "negative"),
        (lambda: random.randint(KEY, 3, 2, 2), "no integer"),
        (lambda: random.randint(KEY, 3, 0, 300, lm.int8), "does not fit"),
        (lambda: random.randint(KEY, 3, 0, 2.5), "bound cannot be float32"),
        (lambda: random.categorical(KEY, np.zeros((2, 0))), "empty"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()
