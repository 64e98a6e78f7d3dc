"""Values end up where they belong, however outputs, states and updates share their memory."""

import numpy as np
import pytest
from support import fusion
from support.cases import assert_matches

import lumora as lm
from lumora.graph import trace

X = np.arange(6, dtype=np.int64)
compiled = lm.compile(search=0)


def put(x, i, value):
    if isinstance(x, lm.Tensor):
        return x.at[i].set(value)
    x = x.copy()
    x[i] = value
    return x


def assert_all_match(actual, expected):
    for one, wanted in zip(actual, expected, strict=True):
        assert_matches(one, wanted)


# From two states and an input to the states' next values, and then the outputs.
UPDATES = {
    "swap": lambda a, b, x: (b, a),
    "swap, giving both": lambda a, b, x: (b, a, a, b),
    "chain": lambda a, b, x: (x, a, b),
    "chain, computed": lambda a, b, x: (a + x, a + b, a + b),
    "one value for all": lambda a, b, x: (a + b, a + b, a + b, a + b),
    "reversed in place": lambda a, b, x: (a[::-1], b),
    "scatter": lambda a, b, x: (put(a, 1, x[2]), b),
    "scatter, giving the old": lambda a, b, x: (put(a, 1, x[2]), b, a),
    "scatter, giving the new": lambda a, b, x: (put(a, 1, x[2]), b, put(a, 1, x[2])),
    "scatter, then the old is read": lambda a, b, x: (put(a, 1, x[2]), put(a, 1, x[2]) + a),
    "scatter, the old moves on": lambda a, b, x: (put(a, 1, x[2]), a),
    "scatter from itself": lambda a, b, x: (put(a, np.array([1, 2, 3]), a[:3]), b),
    "scatter at itself": lambda a, b, x: (put(a, (a[:1] + 1) % 6, x[3]), b),
    "scatters that cross": lambda a, b, x: (put(b, 0, a[1]), put(a, 1, b[0])),
    "two scatters of one base": lambda a, b, x: (put(a, 0, x[1]), put(a, 2, x[3])),
    "scatter of an unchanged state": lambda a, b, x: (a, put(a, 1, x[2])),
    "scatter that is only given": lambda a, b, x: (x, b, put(a, 1, x[2])),
    "scatter of the input": lambda a, b, x: (put(x, 1, a[2]), b, x),
}


@pytest.mark.parametrize("name", UPDATES)
def test_states(name, device):
    values = [X * 10, X * 100 + 1]
    a, b = map(lm.State, values)

    @lm.compile(device=device)
    def step(x):
        a.value, b.value, *outputs = UPDATES[name](a.value, b.value, x)
        return outputs

    actual, expected = [], []
    for call in range(3):
        x = X + call
        actual += step(x)
        values[0], values[1], *outputs = UPDATES[name](*values, X + call)
        expected += outputs
        assert_all_match([a.value, b.value, x], [*values, X + call])
    assert_all_match(actual, expected)


def test_outputs_own_their_memory():
    x, weight = X.copy(), X * 7

    def function(xp, x):
        held = xp.asarray(weight)
        return [x, x, x.reshape(2, 3), x + 1, x + 1, (x + 1).reshape(3, 2), held, put(held, 0, 9)]

    outputs = [np.asarray(y) for y in compiled(lambda x: function(lm, x))(x)]
    assert_all_match([*outputs, weight], [*function(np, X), X * 7])
    for i, y in enumerate(outputs):
        assert not any(np.shares_memory(y, other) for other in [x, weight, *outputs[:i]])


def test_a_packed_weight_comes_out_in_order():
    weight = np.arange(64 * 96, dtype=np.float32).reshape(64, 96) % 7
    x = np.ones((8, 64), np.float32)

    def function(xp, x):
        held = xp.asarray(weight)
        return x @ held, held, put(held, 3, 1.0)

    assert_all_match(compiled(lambda x: function(lm, x))(x), function(np, x))


def count_steps(function):
    return len(fusion.calls(trace(function, X)))


def test_a_state_is_scattered_into_without_a_copy():
    state = lm.State(X)

    def function(x):
        state.value = put(put(state.value, 0, x[1]), 2, x[3])

    assert count_steps(function) == 2


def test_an_input_is_copied_once_for_a_chain_of_scatters():
    assert count_steps(lambda x: put(put(x, 0, 5), 2, 7)) == 3


def test_layers_reuse_the_arena():
    def layers(x, count):
        for _ in range(count):
            x = x @ x
        return x

    x = np.roll(np.eye(64, dtype=np.float32), 1, axis=0)
    few, many = (compiled(lambda x, count=count: layers(x, count)) for count in (20, 60))
    assert_matches(many(x), layers(x, 60))
    assert many.report(x).scratch_bytes == few.report(x).scratch_bytes


def test_a_chain_of_five_thousand_operations():
    def function(x):
        for _ in range(2500):
            x = x * x + 1
        return x

    assert_matches(compiled(function)(X), function(X))


def test_an_elementwise_update_needs_no_second_copy(device):
    start = np.arange(1 << 16, dtype=np.float32).reshape(256, 256)
    kept, turned = lm.State(start), lm.State(start)

    @lm.compile(device=device)
    def decay(x):
        kept.value = kept.value * 0.5 + x

    @lm.compile(device=device)
    def turn():
        turned.value = turned.value.T + 1

    decay(start), turn()
    assert decay.report(start).scratch_bytes < start.nbytes
    assert np.array_equal(kept.value, start * 1.5) and np.array_equal(turned.value, start.T + 1)


@pytest.mark.parametrize("crosses", [False, True])
def test_states_that_one_kernel_updates_are_right_and_in_place_if_each_reads_only_itself(crosses):
    rng = np.random.default_rng(0)
    start, (a, b) = rng.random((2, 96, 96), np.float32), rng.random((2, 96, 2), np.float32)
    first, second = lm.State(start[0].copy()), lm.State(start[1].copy())

    @lm.compile
    def step(a, b):
        product, old = a @ b.mT, first.value
        first.value, second.value = old + product, second.value * product + (old if crosses else 0)

    step(a, b)
    np.testing.assert_allclose(first.value, start[0] + a @ b.T, rtol=1e-5)
    np.testing.assert_allclose(second.value, start[1] * (a @ b.T) + start[0] * crosses, rtol=1e-5)
    assert (sum(kernel.runs for kernel in step.report(a, b).kernels) == 1) != crosses
