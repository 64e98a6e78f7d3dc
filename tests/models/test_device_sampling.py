"""Sampling as tensor code, against the distributions of Transformers' logits processors."""

import numpy as np
import pytest
from support.distributions import assert_drawn_from, expected_distribution

import lumora as lm
from lumora.models.device_sampling import GREEDY, NOT_FINITE, pack_settings, sample

DRAWS, SIZE = 5000, 700
ROWS = {0: lm.Dim("rows", DRAWS, buckets=())}
DYNAMIC = dict.fromkeys(("logits", "settings", "positions", "masks"), ROWS)
on_cpu = lm.compile(sample, dynamic=DYNAMIC)


def draw(logits, count=DRAWS, mask=None, **settings):
    """The tokens at successive positions of one sequence."""
    logits, words = np.tile(np.float32(logits), (count, 1)), pack_settings((1, -2), **settings)
    masks = None if mask is None else np.tile(np.packbits(mask, bitorder="little"), (count, 1))
    positions = np.arange(count, dtype=np.int32)
    return np.asarray(on_cpu(logits, np.tile(words, (count, 1)), positions, masks))


def normal(mean=0.0, deviation=2.5, size=SIZE):
    return np.random.default_rng(size).normal(mean, deviation, size).astype(np.float32)


SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.3},
    {"temperature": 2.0, "top_k": 1},
    {"temperature": 2.0, "top_k": 5},
    {"temperature": 9.0, "top_k": 650},
    {"temperature": 1.0, "top_k": 10**12},
    {"temperature": 1.0, "top_p": 0.8},
    {"temperature": 9.0, "top_p": 0.99},
    {"temperature": 1.0, "top_p": 0.0},
    {"temperature": 3.0, "top_k": 400, "top_p": 0.5},
    {"temperature": 5.0, "top_k": 6, "top_p": 0.7},
    {"temperature": 2.0, "min_p": 1.0},
    {"temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.2},
]


@pytest.mark.parametrize(("mean", "deviation"), [(100, 2.5), (-3, 0.02), (0, 30)])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_distribution(mean, deviation, settings):
    logits = normal(mean, deviation)
    logits[3] = -np.inf
    assert_drawn_from(draw(logits, **settings), expected_distribution(logits, **settings))


@pytest.mark.parametrize("settings", SETTINGS[2:], ids=str)
def test_filters_only_rule_tokens_out(settings):
    """The noise is the same, so the draws are exactly those from the tokens that stay."""
    logits = normal()
    kept = np.where(expected_distribution(logits, **settings) > 0, logits, -np.inf)
    expected = draw(kept, temperature=settings["temperature"])
    np.testing.assert_array_equal(draw(logits, **settings), expected)


@pytest.mark.parametrize("tied", [0.0, -7.25])
def test_top_k_keeps_all_ties_and_top_p_the_fewest(tied):
    logits = np.full(SIZE, tied - 1)
    logits[9], logits[20:30] = tied + 1, [tied, -(-tied + 0.0)] * 5  # Zeros of both signs.
    expected = expected_distribution(logits, temperature=1.0, top_k=3)
    assert np.count_nonzero(expected) == 11
    assert_drawn_from(draw(logits, temperature=1.0, top_k=3), expected)
    # Half of e + 10 takes the likeliest token and four more.
    assert set(draw(logits, temperature=1.0, top_k=3, top_p=0.5)) == {9, 20, 21, 22, 23}


def test_the_coldest_temperature_still_splits_a_tie():
    logits = np.zeros(SIZE)
    logits[[4, 8]] = 3e4
    assert_drawn_from(draw(logits, temperature=1e-6), logits / logits.sum())
    assert set(draw(logits, 9, temperature=0)) == {4}


@pytest.mark.parametrize("settings", [{}, {"top_k": 300, "top_p": 0.9}], ids=str)
def test_a_mask_comes_before_the_filters(settings):
    logits, mask = normal(), np.arange(SIZE) % 3 == 1
    logits[0] = np.nan
    expected = expected_distribution(np.where(mask, logits, -np.inf), temperature=2.0, **settings)
    assert_drawn_from(draw(logits, mask=mask, temperature=2.0, **settings), expected)


def mixed_rows(count):
    random = np.random.default_rng(0)
    settings = [pack_settings((i, 7), **SETTINGS[i % len(SETTINGS)]) for i in range(count - 1)]
    logits = random.normal(0, 2, (count, SIZE)).astype(np.float32)
    return logits, np.array([*settings, GREEDY]), random.integers(9, size=count, dtype=np.int32)


def test_a_row_does_not_depend_on_the_others():
    arguments = mixed_rows(40)
    alone = [on_cpu(*(x[i : i + 1] for x in arguments), None).item() for i in range(40)]
    assert on_cpu(*arguments, None).tolist() == alone


@pytest.mark.everywhere
def test_every_device_draws_the_same(device):
    logits, settings, positions = mixed_rows(len(SETTINGS) + 4)
    # XLA's maximum of a long row ignores NaN. Models sample on the host there.
    not_finite = [np.inf if device == "xla" else np.nan, np.inf, -np.inf]
    logits[-4, 5], logits[-3, 5], logits[-2] = not_finite
    settings[-4:-1] = pack_settings((0, 0), 1.0, top_k=5, top_p=0.5)
    masks = np.full((len(logits), -(-SIZE // 8)), 0xFE, np.uint8)
    functions = (lm.compile(sample, device=x) for x in (device, "reference"))
    tokens, interpreted = (f(logits, settings, positions, masks).tolist() for f in functions)
    assert tokens == interpreted
    np.testing.assert_array_equal([NOT_FINITE[x] for x in tokens[-4:-1]], not_finite)
    assert tokens[-1] == np.where(np.arange(SIZE) % 8, logits[-1], -np.inf).argmax()
