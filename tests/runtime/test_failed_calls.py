"""What it costs that a failed call changes nothing, and that it holds wherever states are kept."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.failed_calls import X

import lumora as lm
from lumora import train

ROWS, WIDTH = 1 << 14, 4


def layers(count, is_late):
    """Each layer writes to its cache and reads it. A late index comes from what they have read."""
    caches = [lm.State.zeros((ROWS, WIDTH), lm.float32) for _ in range(count)]

    def step(x, slots):
        for cache in caches:
            cache.value = cache.value.at[slots[-1:]].set(x)
            x = lm.sum(cache.value[slots], axis=0)
        return lm.asarray(X)[x[0].astype(lm.int32)] if is_late else x

    return lm.compile(step).report(np.zeros(WIDTH, np.float32), np.arange(9))


@pytest.mark.parametrize("is_late", [False, True])
def test_no_cache_is_copied(is_late):
    assert layers(3, is_late).scratch_bytes < ROWS * WIDTH


def test_layers_share_one_check():
    scatters, last_sum, check = 3, 1, 1
    assert sum(x.runs for x in layers(3, False).kernels) == scatters + last_sum + check


def test_a_warm_start_finds_the_guarded_plan_and_runs_no_pass(monkeypatch):
    def start():
        first, second = lm.State(X[0]), lm.State(X[1])

        def step(i):
            first.value = first.value + lm.asarray(X)[lm.asarray([5, 6])[i]]
            second.value = second.value * 2
            return second.value + X[2]

        return lm.compile(step), first, second

    start()[0].prepare(np.array(0))
    monkeypatch.delattr("lumora.compiler.compilation.guard_state_updates")
    step, first, second = start()
    with pytest.raises(IndexError):
        step(np.array(1))
    assert_array_equal(step(np.array(0)), 2 * X[1] + X[2])
    assert_array_equal([first.value, second.value], [X[0] + X[5], 2 * X[1]])


def test_a_loaded_function_keeps_its_states(tmp_path):
    total = lm.State(X[0])

    def add(i):
        total.value = total.value + lm.asarray(X)[i] + 1
        return total.value

    lm.export(lm.compile(add), tmp_path / "add.lumora", np.array(0))
    loaded = lm.load(tmp_path / "add.lumora")
    with pytest.raises(IndexError):
        loaded(np.array(6))
    assert_array_equal(loaded(np.array(2)), X[0] + X[2] + 1)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_failed_step_leaves_a_trainers_checkpoint_as_it_was(accumulate, tmp_path):
    def loss(params, ids, *, statistics):
        rows = params[ids]
        return lm.mean(rows**2), statistics + lm.mean(rows)

    settings = {"statistics": np.float32(0), "accumulate": accumulate}
    trainer = train.Trainer(loss, X, train.SGD(0.1, momentum=0.9), **settings)
    trainer.step(np.array([0, 1, 2, 3]))
    trainer.save(tmp_path / "before")
    with pytest.raises(IndexError):
        trainer.step(np.array([0, 1, 2, 6]))
    trainer.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()
    assert trainer.steps == 1
    assert (np.asarray(trainer.params)[:4] != X[:4]).any()
