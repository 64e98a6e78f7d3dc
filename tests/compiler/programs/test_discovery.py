"""Plain maths in, one-pass kernels out: their memory, their masks, and their hard inputs."""

from functools import cache, partial

import numpy as np
import pytest
from support.cases import sample
from support.spellings import distance, log_softmax, logsumexp, softmax, total
from support.steering import ONE_PASS, assert_close, in_float64, steered

import lumora as lm


def normals(*shapes):
    return [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]


def attention(xp, q, k, v):
    return softmax(xp, q @ k.mT / 4) @ v


def masked(xp, q, k, v, keep, fill=-np.inf):
    return softmax(xp, xp.where(keep, q @ k.mT / 4, fill)) @ v


def biased(xp, q, k, v, bias):
    return softmax(xp, q @ k.mT / 4 + bias) @ v


def check(function, formula, *arrays):
    assert_close(function(*arrays), in_float64(formula, *arrays))


# Products that are never stored.


def by_log_softmax(xp, logits, labels):
    return -xp.take_along_axis(log_softmax(xp, logits), labels, axis=-1)


def by_logsumexp(xp, logits, labels):
    return logsumexp(xp, logits) - xp.take_along_axis(logits, labels, axis=-1)


LOSSES = {
    "logsumexp": lambda xp, logits, labels: logsumexp(xp, logits),
    "log_softmax, each row": by_log_softmax,
    "log_softmax, mean": lambda *given: by_log_softmax(*given).mean(),
    "less the picked, each row": by_logsumexp,
    "less the picked, mean": lambda *given: by_logsumexp(*given).mean(),
}


@pytest.mark.parametrize("name", LOSSES)
def test_logits_are_not_stored(name):
    def formula(xp, x, w, labels):
        return LOSSES[name](xp, x @ w.mT, labels)

    rows, vocabulary = 256, 20_011
    labels = np.random.default_rng(0).integers(vocabulary, size=(rows, 1))
    arrays = *normals((rows, 16), (vocabulary, 16)), labels
    function = steered(formula, *arrays, schedule={})
    check(function, formula, *arrays)
    report = function.report(*arrays)
    assert report.scratch_bytes < rows * vocabulary * 4 / 8
    assert "repair" in report.rules


def test_the_backward_pass_stores_no_scores():
    def backward(xp, q, k, v, grad):
        p, grad_p = softmax(xp, q @ k.mT / 4), grad @ v.mT
        grad_s = p * (grad_p - total(grad_p * p)) / 4
        return grad_s @ k, grad_s.mT @ q, p.mT @ grad

    length = 2048
    arrays = normals(*[(length, 16)] * 4)
    function = steered(backward, *arrays, schedule={})
    for actual, expected in zip(function(*arrays), in_float64(backward, *arrays), strict=True):
        assert_close(actual, expected)
    assert function.report(*arrays).scratch_bytes < length * length * 4 / 8


def test_scratch_is_linear_in_the_length():
    function = lm.compile(lambda *arrays: attention(lm, *arrays), search=0)
    short, long = (function.report(*normals(*[(n, 64)] * 3)).scratch_bytes for n in (2048, 16384))
    assert long <= 8 * short
    assert long < 100e6


def test_without_repair_the_one_pass_form_is_gone():
    arrays = normals((256, 16), (1024, 16), (1024, 16))
    sweeps = []
    for without in ([], ["repair"]):
        function = steered(attention, *arrays, schedule={}, without=without)
        check(function, attention, *arrays)
        (kernel,) = function.report(*arrays).kernels
        assert ("repair" in kernel.rules) == (not without)
        sweeps.append(kernel.tiles.count("blocks "))
    assert sweeps == [1, 2]


# Hard inputs. At this size the scores are computed in the kernel, a block at a time.

LENGTH = 512
Q, K, V = normals(*[(LENGTH, 16)] * 3)
KEEP = sample((LENGTH, LENGTH), lm.bool)
SMALL_TILES = ONE_PASS | {"tile a0": 32}


@cache
def tiled(formula):
    return steered(formula, Q, K, V, KEEP, schedule=SMALL_TILES)


def test_first_blocks_masked():
    keep = KEEP.copy()
    keep[::2, :300] = False
    check(tiled(masked), masked, Q, K, V, keep)


@pytest.mark.parametrize("sign", [1, -1])
def test_scores_near_ten_thousand(sign):
    # Small integers make the scores exact, so that any error is the kernel's.
    q, k = np.round(Q), np.round(K)
    q[:, 0], k[:, 0] = 200 * sign, 200
    check(tiled(masked), masked, q, k, V, KEEP)


def test_a_row_masked_whole_is_what_the_source_gives():
    keep = KEEP.copy()
    keep[5], keep[64:128] = False, False
    assert np.isnan(np.asarray(tiled(masked)(Q, K, V, keep))[64]).all()
    check(tiled(masked), masked, Q, K, V, keep)


@pytest.mark.parametrize("fill", [-1e9, float(np.finfo(np.float32).min)])
def test_a_finite_mask_is_not_skipped(fill):
    formula, keep = partial(masked, fill=fill), KEEP.copy()
    keep[64:128] = False
    check(tiled(formula), formula, Q, K, V, keep)
    assert_close(tiled(formula)(Q, K, V, keep)[64], V.mean(axis=0, dtype=np.float64))


def test_huge_scores_that_are_scaled():
    def formula(xp, s, v):
        return softmax(xp, s * 0.3) @ v

    arrays = sample((8, 100)) * np.float32(1e20), V[:100]
    check(steered(formula, *arrays), formula, *arrays)


@pytest.mark.parametrize("size", [16, 64])
def test_head_size_equal_to_the_length(size):
    arrays = normals(*[(size, size, size)] * 3)
    check(steered(attention, *arrays), attention, *arrays)


# Skipping. A NaN among the values spoils every row whose tile reads its block.

POSITIONS = np.arange(LENGTH)
DOCUMENTS = POSITIONS // 200
CAUSAL = POSITIONS[:, None] >= POSITIONS


def gap(xp):
    return distance(xp, KEEP)


MASKS = {
    "causal": (lambda xp, _: gap(xp) >= 0, KEEP),
    "triangle": (lambda xp, _: xp.tril(xp.ones((LENGTH, LENGTH), dtype=xp.bool)), KEEP),
    "window": (lambda xp, _: (gap(xp) >= 0) & (gap(xp) < 50), KEEP),
    "window by abs": (lambda xp, _: xp.abs(gap(xp)) < 50, KEEP),
    "window by exclusion": (lambda xp, _: ~((gap(xp) < -9) | (xp.abs(gap(xp)) > 50)), KEEP),
    "window or first keys": (lambda xp, _: (abs(gap(xp)) <= 50) | (xp.arange(LENGTH) < 4), KEEP),
    "lengths": (lambda xp, lengths: xp.arange(LENGTH) < lengths, np.array([200])),
    "booleans": (lambda xp, keep: keep, CAUSAL),
    "documents": (lambda xp, ids: ids[:, None] == ids, DOCUMENTS),
}


def assert_skips(formula, extra):
    function = steered(formula, Q, K, V, extra, schedule=SMALL_TILES)
    expected = in_float64(formula, Q, K, V, extra)
    assert_close(function(Q, K, V, extra), expected)
    poisoned = V.copy()
    poisoned[320:] = np.nan
    assert_close(function(Q, K, poisoned, extra)[:128], expected[:128])


@pytest.mark.parametrize("name", MASKS)
def test_masked_blocks_are_skipped(name):
    mask, given = MASKS[name]
    assert_skips(lambda xp, q, k, v, extra: masked(xp, q, k, v, mask(xp, extra)), given)


@pytest.mark.parametrize("dtype", [lm.float32, lm.bfloat16])
def test_blocks_of_an_added_mask_are_skipped(dtype):
    assert_skips(biased, np.where(CAUSAL, 0, -np.inf).astype(dtype))


def test_blocks_of_a_mask_made_and_added_are_skipped():
    def formula(xp, q, k, v, _):
        return biased(xp, q, k, v, xp.where(gap(xp) >= 0, 0.0, -xp.inf))

    assert_skips(formula, KEEP)


def test_blocks_before_a_window_are_skipped():
    def formula(xp, q, k, v):
        return masked(xp, q, k, v, xp.abs(gap(xp)) < 50)

    poisoned = V.copy()
    poisoned[:128] = np.nan
    actual = steered(formula, Q, K, V, schedule=SMALL_TILES)(Q, K, poisoned)
    assert_close(actual[256:], in_float64(formula, Q, K, V)[256:])


# Long reductions, split across workers.

SPLIT = ONE_PASS | {"split": 128}


def zeroed(xp, q, k, v, keep):
    return xp.where(keep, softmax(xp, xp.where(keep, q @ k.mT / 4, -xp.inf)), 0) @ v


def safe_norm(xp, q, k, v, keep):
    x = xp.where(keep, k[:, 0] * 1e30, 0)
    largest = abs(x).max(axis=-1, keepdims=True)
    return largest * xp.sqrt(total((x / largest) * (x / largest)))


@pytest.mark.parametrize("formula", [masked, zeroed, safe_norm])
def test_split_sums_with_masked_parts_and_any_length(formula):
    keep = KEEP[:4].copy()
    keep[0, :256], keep[1, 128:], keep[2] = False, False, False
    keys = lm.Dim("keys", LENGTH, buckets=())
    dynamic = [{}, {0: keys}, {0: keys}, {1: keys}]
    function = steered(formula, Q[:4], K, V, keep, schedule=SPLIT, dynamic=dynamic)
    kernels = function.report(Q[:4], K, V, keep).kernels
    assert [k.schedule["split"] for k in kernels if "repair" in k.rules] == [128]
    for n in (1, 127, 128, 129, 300, LENGTH):
        check(function, formula, Q[:4], K[:n], V[:n], keep[:, :n])
