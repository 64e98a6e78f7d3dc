"""What depends on weights alone becomes a weight, unless a call would then have more to read."""

import numpy as np
import pytest

import lumora as lm
from lumora.compiler.constants import DerivedWeight

LARGE = 300  # A square of this side is not a small table.
FACTOR = np.linspace(-1, 1, 2 * LARGE, dtype=np.float32).reshape(LARGE, 2)

RECIPES = {
    "low-rank update": lambda xp, w: w + xp.asarray(FACTOR[: w.shape[0]]) @ FACTOR[: w.shape[0]].T,
    "weight norm": lambda xp, w: w / xp.sqrt((w * w).sum(axis=0)),
    "flip": lambda xp, w: xp.flip(w, axis=0),
    "pad": lambda xp, w: xp.pad(w, ((0, 0), (1, 2))),
    "concatenation": lambda xp, w: xp.concat([w[:, 3:], w[:, :3]], axis=1),
    "shuffle": lambda xp, w: w.reshape(2, -1, w.shape[1]).transpose(1, 0, 2).reshape(w.shape),
    "gather": lambda xp, w: w[np.arange(w.shape[0]) * 7 % w.shape[0]],
}


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize("name", RECIPES)
def test_a_computed_weight_becomes_a_plain_one(fold, normal, name, size):
    x, weight = normal(2, size), normal(size, size)
    folded = fold(lambda x: x @ RECIPES[name](lm, lm.asarray(weight)), x)
    expected = RECIPES[name](np, weight)
    (stored,) = folded.weights
    np.testing.assert_allclose(stored.attr.array, expected, rtol=1e-5, atol=1e-6)
    assert folded.count("reshape", "broadcast", "mul", "reduce") == len(folded.graph.nodes()) - 2
    np.testing.assert_allclose(folded.result, x @ expected, rtol=1e-4, atol=1e-3)


def test_a_large_weight_is_derived_only_when_it_is_read(fold, normal, monkeypatch):
    weight = normal(LARGE, LARGE)
    monkeypatch.setattr(DerivedWeight, "array", None)
    (stored,) = fold(lambda x: x @ (lm.asarray(weight) * 2), normal(2, LARGE)).weights
    monkeypatch.undo()
    np.testing.assert_array_equal(stored.attr.array, weight * 2)


def unpacked(packed):
    return lm.concat([packed & 15, packed >> 4]).astype(lm.float32) - 8


@pytest.mark.parametrize("size", [8, LARGE])
@pytest.mark.parametrize(
    "make",
    [
        lambda w: lm.asarray(w).T,
        lambda w: lm.asarray(np.tile(w, 2))[:, 1::2],
        lambda w: lm.asarray(w.astype(lm.bfloat16)).astype(lm.float32) * 0.5,
        lambda w: lm.asarray(w.astype(np.int8)).astype(lm.float32) / w[0],
        lambda w: unpacked(lm.asarray(w[::2].astype(np.uint8))) * w[0],
        lambda w: lm.asarray(w[0])[np.zeros(w.shape, np.uint8)],
        lambda w: lm.asarray(w[0])[:, None] * w[1],
        lambda w: lm.pad(w[:1], ((0, len(w) - 1), (0, 0))),
        lambda w: lm.tril(lm.asarray(w)),
    ],
    ids=[
        "transposed",
        "sliced",
        "half",
        "int8",
        "int4",
        "table",
        "outer",
        "mostly zeros",
        "masked",
    ],
)
def test_what_kernels_read_as_cheaply_stays_fused(fold, normal, make, size):
    weight = np.abs(normal(size, size))
    assert fold(lambda x: x @ make(weight), normal(2, size)).is_unchanged


def test_a_weight_with_another_reader_is_not_copied(fold, normal):
    weight = normal(8, 8)
    assert fold(lambda x: (x @ weight) @ (lm.asarray(weight) * 2), normal(2, 8)).is_unchanged


def test_a_narrow_weight_is_rearranged_in_its_own_width(fold, normal):
    weight = normal(4, 6, 3, 3).astype(np.float16)
    folded = fold(lambda x: lm.conv_transpose(x, weight, stride=2), normal(1, 4, 5, 5))
    assert sum(node.attr.array.nbytes for node in folded.weights) == weight.nbytes
    assert len(folded.weights) == 4  # One for each phase.


def test_the_divisors_of_an_average_become_a_table(fold):
    x = np.ones((1, 2, 4, 4), np.float32)
    folded = fold(lambda x: lm.avg_pool(x, 3, stride=1, padding=1, count_include_pad=False), x)
    (table,) = folded.weights
    assert table.attr.array.tolist() == np.outer([2, 3, 3, 2], [2, 3, 3, 2]).tolist()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x + lm.where(i[:, None] >= i, 0.0, -np.inf).astype(lm.float32),
        lambda x, i: x + lm.where(i < 5, 0.0, -np.inf).astype(lm.float32),
        lambda x, i: lm.where(i[:, None] // 2 == i // 2, x, 0),
        lambda x, i: x[7 - i],
        lambda x, i: x * (i * 2).astype(lm.float32),
        lambda x, i: x[0, 0] * lm.sin(lm.arange(1 << 20, dtype=lm.float32)),
        lambda x, i: x * lm.sin(lm.arange(1 << 20, dtype=lm.float32)).reshape(8, -1).sum(axis=1),
    ],
)
def test_masks_indices_and_large_tables_stay_positions(fold, normal, function):
    assert fold(lambda x: function(x, lm.arange(8)), normal(8, 8)).is_unchanged


def test_a_long_sum_is_as_accurate_as_a_kernel(fold):
    weight = np.full((1 << 20, 2), 0.1, np.float32)
    folded = fold(lambda x: x + lm.asarray(weight).sum(axis=0), np.zeros(2, np.float32))
    np.testing.assert_allclose(folded.result, [0.1 * (1 << 20)] * 2, rtol=1e-6)
    assert not folded.count("reduce")


def test_a_long_chain_of_constants_is_evaluated_once(fold, monkeypatch):
    def function(x):
        table = lm.asarray(np.float32([1, 2]))
        for _ in range(200):
            table = lm.sin(table)
            x = x * x + table
        return x

    calls = []
    monkeypatch.setitem(lm.graph.interpreter.ARITHMETIC, "sin", lambda x: calls.append(1) or x)
    assert not fold(function, np.zeros(2, np.float32)).count("sin")
    assert len(calls) == 200
