"""`export(batch=)` accepts a function only if each row gets in any batch what it gets alone."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.random_batches import RandomBatchFunction

import lumora as lm
from lumora.errors import ShapeError
from lumora.train import grad

ROWS = lm.Dim("rows", 5, buckets=(1, 2))  # Two static buckets, and a symbolic one.
X = np.random.default_rng(0).standard_normal((5, 4), np.float32)
WEIGHT = np.random.default_rng(1).standard_normal((4, 4), np.float32)
TRUTHS = np.array([True, True])
KEY = np.array([1, 2], np.uint32)


@pytest.fixture
def exported(tmp_path):
    def run(function, x=X, dim=ROWS):
        compiled = lm.compile(lambda x: function(x), dynamic=[{0: dim}], device="reference")
        lm.export(compiled, tmp_path / "f.lumora", x, batch="rows")
        return lm.load(tmp_path / "f.lumora", device="reference")

    return run


def assert_rows_are_independent(function, x, message=""):
    alone = np.concatenate([function(row[None]) for row in x])
    for count in range(2, len(x) + 1):
        order = np.random.default_rng(count).permutation(len(x))[:count]
        np.testing.assert_allclose(function(x[order]), alone[order], 1e-5, 1e-5, err_msg=message)


def own(x):
    return lm.arange(x.shape[0])


def asserting(claim, x):
    """What PyTorch's assertions become."""
    return lm.where(lm.asarray(TRUTHS)[2 * lm.astype(~claim, lm.int32)], x, 0)


def recurrent(x):
    def cell(state, column):
        hidden = lm.tanh(state["hidden"] @ WEIGHT + column[:, None] * state["time"])
        return {"hidden": hidden, "time": state["time"] + 1}, hidden[own(x), lm.argmax(x, axis=1)]

    return lm.scan(cell, {"hidden": lm.zeros(x.shape), "time": lm.ones(())}, x.T)[1].T


def stacked_indices(x):
    pairs = lm.stack([own(x), lm.argmax(x, axis=1)], axis=-1)
    return x[pairs[..., 0], pairs[..., 1]]


def late_mixing(x):
    """The rows mix in a carry that only reaches the result through two others."""
    return lm.scan(lambda c, _: ((c[1], c[2], c[2][::-1]), None), (x, x, x), length=3)[0][0]


def nested_mixing(x):
    """They mix in an outer carry that only the inner loop reads."""

    def outer(carry, _):
        inner = lm.scan(lambda total, _: (total + carry[1], None), carry[0], length=2)[0]
        return (inner, carry[1][::-1]), None

    return lm.scan(outer, (x, x), length=2)[0][0]


INDEPENDENT = {
    "layer": lambda x: lm.softmax(lm.gelu(x @ (WEIGHT * 2)), axis=-1),
    "rows first in a merged axis": lambda x: lm.sort(x.reshape(-1, 2), axis=1).reshape(-1, 4),
    "rows last in a merged axis": lambda x: (
        lm.sort(x.reshape(-1, 2, 2).mT.T.reshape(2, -1), axis=0).reshape(4, -1).T
    ),
    "top k": lambda x: lm.top_k(x, 2)[0],
    "running total": lambda x: lm.cumulative_sum(lm.roll(x, 1, axis=1), axis=1),
    "gather": lambda x: x[own(x), lm.argmax(x, axis=1)],
    "flat gather": lambda x: x.reshape(-1)[own(x) * 4 + lm.argmax(x, axis=1)],
    "wrapped index": lambda x: x[lm.where(own(x) < 0, own(x) + x.shape[0], own(x))],
    "stacked indices": stacked_indices,
    "scatter": lambda x: x.at[own(x), lm.argmax(x, axis=1)].add(1).at[:, 0].set(2),
    "embedding": lambda x: lm.asarray(WEIGHT)[lm.argmin(x, axis=1)],
    "convolution": lambda x: lm.max_pool(lm.conv(x[:, None], WEIGHT[:, None, :2]), 2),
    "two batches end to end": lambda x: (lm.concat([x, -x]) @ WEIGHT)[x.shape[0] :],
    "recurrence": recurrent,
    "scan over rows": lambda x: lm.scan(lambda _, row: (None, row * row.sum()), None, x)[1],
    "gradient": lambda x: lm.vmap(grad(lambda row: lm.tanh(row @ WEIGHT).sum()))(x),
    "one draw for all": lambda x: x + lm.random.normal(KEY, 4),
    "a key for each": lambda x: lm.vmap(lambda seed: lm.random.uniform(lm.random.key(seed), 2))(
        lm.argmax(x, axis=1)
    ),
    "assertion on each row": lambda x: asserting(lm.all(lm.all((x < 9) & (x > -9))), x),
}


@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_are_a_batch(exported, name):
    loaded = exported(INDEPENDENT[name])
    assert (loaded.batch, loaded.batch_refusal) == ("rows", None)
    assert_rows_are_independent(loaded, X)


POSITION, COUNT, BUCKETS = "the row's position", "the number of rows", "traced differently"
DEPENDENT = {
    "mean": (lambda x: x - x.mean(axis=0), "a reduce runs across them"),
    "attention between rows": (lambda x: x @ x.T @ x, "a reduce runs across them"),
    "flip": (lambda x: x[::-1], "a slice runs across them"),
    "first row": (lambda x: x - x[0], "a slice runs across them"),
    "shift": (lambda x: lm.pad(x, [(1, 0), (0, 0)])[:-1], "a slice runs across them"),
    "roll": (lambda x: lm.roll(x, 1, axis=0), f"{POSITION}|{COUNT}|across them"),
    "sort": (lambda x: lm.sort(x, axis=0), f"{POSITION}|{COUNT}|across them"),
    "window": (
        lambda x: lm.sliding_window(lm.pad(x, [(1, 0), (0, 0)]), 2, 0).sum(axis=-1),
        "a window runs across them",
    ),
    "gather": (lambda x: x[lm.argmax(x, axis=1) % 1], "a gather runs across them"),
    "gather of a neighbour": (lambda x: x[own(x) - 1], "a gather runs across them"),
    "unbounded flat gather": (
        lambda x: x.reshape(-1)[own(x) * 4 + x[:, 0].astype(lm.int8)],
        "a gather runs across them",
    ),
    "index that wraps round": (lambda x: x[(own(x) * 64).astype(lm.int8) + own(x) * -63], POSITION),
    "scatter": (lambda x: x.at[own(x) - 1].set(x), "a scatter runs across them"),
    "scatter to one row": (lambda x: x.at[0].add(1), "a scatter runs across them"),
    "transpose and reshape": (lambda x: x.T.reshape(x.shape), "a reshape runs across them"),
    "size as a value": (lambda x: x / x.shape[0], COUNT),
    "size as an offset": (lambda x: x + lm.arange(9.0)[x.shape[0]], COUNT),
    "arange": (lambda x: x + own(x)[:, None], POSITION),
    "arange as the result": (own, POSITION),
    "table of positions": (lambda x: x + lm.asarray(X)[own(x)], POSITION),
    "random draw": (lambda x: x + lm.random.normal(KEY, x.shape), POSITION),
    "carry": (lambda x: lm.scan(lambda c, row: (row, c), lm.zeros(4), x)[1], "a scan runs across"),
    "an iteration for each row": (
        lambda x: lm.scan(lambda c, _: (c * 2, None), x, length=x.shape[0])[0],
        "a scan runs across them",
    ),
    "late mixing": (late_mixing, "a slice runs across them"),
    "nested mixing": (nested_mixing, "a slice runs across them"),
    "assertion on any row": (lambda x: asserting(lm.any(x > 0), x), "a reduce runs across them"),
    "branch for one row": (lambda x: x * 2 if x.shape[0] == 1 else x, BUCKETS),
    "branch for two rows": (lambda x: lm.sin(x) if x.shape[0] == 2 else x, BUCKETS),
    "size that a bucket decides": (lambda x: x + x.shape[0] // 3, BUCKETS),
    "draw while tracing": (lambda x: x @ np.random.default_rng().random((4, 2000)), BUCKETS),
}


@pytest.mark.parametrize("name", DEPENDENT)
def test_dependent_rows_are_refused_with_the_users_line(exported, tmp_path, name):
    function, reason = DEPENDENT[name]
    with pytest.raises(ShapeError, match=reason) as refusal:
        exported(function)
    assert re.search(r"along 'rows': .* \(test_batching\.py:\d+\)$", str(refusal.value))
    assert not [*tmp_path.glob("*.lumora")]


def test_the_line_is_the_one_that_mixes(exported):
    def function(x):
        y = lm.tanh(x)
        y = y - y.max(axis=0)
        return y @ WEIGHT

    with pytest.raises(ShapeError, match=f":{function.__code__.co_firstlineno + 2}\\)"):
        exported(function)


@pytest.mark.parametrize("function", [lambda x: x.reshape(-1), lambda x: x @ x.mT])
def test_an_output_has_the_rows_as_one_axis(exported, function):
    with pytest.raises(ShapeError, match="exactly one axis"):
        exported(function)


def test_a_static_bucket_does_not_take_a_column_for_a_row(exported):
    with pytest.raises(ShapeError, match="a permute runs across them"):
        exported(lambda x: x.T if x.shape[0] == 2 else x, X[:, :2])


def test_a_state_may_be_read_but_not_changed(exported):
    state = lm.State(X[0])

    def count(x):
        state.value = state.value + 1
        return x

    assert_rows_are_independent(exported(lambda x: x * state.value), X)
    with pytest.raises(ShapeError, match="changes a state"):
        exported(count)


def test_each_bucket_of_another_size_is_proved(tmp_path):
    dynamic = [{0: ROWS, 1: lm.Dim("length", 4)}]

    def export(function):
        lm.export(lm.compile(function, dynamic=dynamic), tmp_path / "f.lumora", X, batch="rows")

    export(lambda x: x * 2 if x.shape[1] == 1 else x / x.shape[1])
    with pytest.raises(ShapeError, match="a slice runs across them"):
        export(lambda x: x[::-1] if x.shape[1] == 1 else x)


def test_a_stored_file_with_dependent_rows_loads_without_a_batch():
    """An earlier version accepted `batch="rows"` for `roll(x, 1, axis=0) * 2 + x`."""
    path = Path(__file__).parents[2] / "fixtures/false-batch-v1.lumora"
    loaded = lm.load(path, device="reference")
    np.testing.assert_allclose(loaded(X), np.roll(X, 1, axis=0) * 2 + X)
    assert loaded.batch is None and "cannot be batched along 'rows'" in loaded.batch_refusal


def check_random_functions(exported, seeds):
    """How many were accepted, and how many refused."""
    counts = Counter()
    for seed in seeds:
        function = RandomBatchFunction(seed)
        try:
            loaded = exported(function, function.example, function.dim)
        except ShapeError:
            counts["refused"] += 1
            continue
        try:
            assert_rows_are_independent(loaded, function.example, f"seed {seed}")
            counts["accepted"] += 1
        except ShapeError:  # Some number of rows breaks its conditions, alone or in a batch.
            counts["partial"] += 1
    return counts


@pytest.mark.parametrize("count", [100, pytest.param(3000, marks=pytest.mark.slow)])
def test_whatever_is_accepted_gives_each_row_what_it_gets_alone(exported, count):
    counts = check_random_functions(exported, range(count))
    assert min(counts["accepted"], counts["refused"]) > count // 5, counts
