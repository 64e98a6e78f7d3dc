"""`vmap`, against a Python loop."""

from typing import NamedTuple

import numpy as np
import pytest
from support.cases import assert_matches, sample
from support.random_graphs import RandomProgram

import lumora as lm
from lumora.graph import interpret, interpreter, rebuild, trace
from lumora.graph.node import ELEMENTWISE, VIEWS
from lumora.graph.tensor import Tensor


def random_function(seed):
    """A random graph as a function of its inputs and of its weights, and values for those."""
    program = RandomProgram(seed)
    graph = trace(program, program.inputs)
    weights = graph.leaves("weight")
    leaves, arrays = [*graph.inputs, *weights], [*program.inputs, *(x.attr.array for x in weights)]

    def function(*tensors):
        given = {leaf: lm.asarray(x).node for leaf, x in zip(leaves, tensors, strict=True)}
        return [Tensor(node) for node in rebuild(graph.outputs, given)]

    def one_example(*values):
        return interpret(graph.outputs, dict(zip(leaves, values, strict=True)), {})

    return function, one_example, arrays, graph


def check_random_graph(seed, device="reference"):
    function, one_example, arrays, graph = random_function(seed)
    rng = np.random.default_rng(seed)
    axes = [int(rng.integers(-1, x.ndim + 1)) if rng.random() < 0.6 else None for x in arrays]
    # Shuffled values stay valid as indices.
    examples = [
        [x if axis is None else rng.permutation(x.ravel()).reshape(x.shape) for _ in range(3)]
        for x, axis in zip(arrays, axes, strict=True)
    ]
    given = [
        x[0] if axis is None else np.stack(x, axis) for x, axis in zip(examples, axes, strict=True)
    ]
    mapped = lm.vmap(function, axes, -1, axis_size=3)
    actual = lm.compile(mapped, device=device, search=0)(*given)
    expected = zip(*(one_example(*values) for values in zip(*examples, strict=True)), strict=True)
    for result, rows in zip(actual, expected, strict=True):
        assert_matches(result, np.stack(rows, -1), 256, 1, f"seed {seed}")
    return graph


def test_random_graphs(monkeypatch):
    """A batch changes the order of a float32 sum, so here sums are exact until they are rounded."""
    reduce = interpreter.reduce

    def exact(kind, x, axes):
        return reduce(kind, x.astype(float) if x.dtype == "f4" else x, axes).astype(x.dtype)

    monkeypatch.setattr(interpreter, "reduce", exact)
    monkeypatch.setattr(interpreter, "contract", lambda xs, axes: exact("sum", xs[0] * xs[1], axes))
    seen = {node.op for seed in range(60) for node in check_random_graph(seed).nodes()}
    assert seen >= {*ELEMENTWISE, *VIEWS, "reduce", "gather", "scatter", "scan"}


class Pair(NamedTuple):
    left: object
    right: object


def test_trees_of_axes_and_keyword_arguments():
    a, b, c, shift = sample((2, 3)), sample((3, 2), seed=1), sample(2, seed=2), sample(3, seed=3)

    def function(pair, named, label, *, shift):
        assert label == "text"
        return {"sum": pair.left + pair.right + named["c"] + shift, "same": named["c"] * 2}, 1.0

    in_axes, out_axes = (Pair(-1, 0), {"c": None}, None), ({"same": None, "sum": 1}, 0)
    result, ones = lm.vmap(function, in_axes, out_axes)(Pair(a, b), {"c": c}, "text", shift=shift)
    assert_matches(result["sum"], a + b.T + c[:, None] + shift)
    assert_matches(result["same"], c * 2)
    assert_matches(ones, np.ones(3, np.float32))


def test_an_empty_batch():
    assert lm.vmap(lambda x, i: x[i].sum())(sample((0, 3)), np.zeros((0, 2), int)).shape == (0,)


def late_carries(xp, scan, x):
    """The second carry is batched only from the second iteration on, and the third never."""

    def step(carry, row):
        first, second, count = carry
        return (first + row, second * 0.5 + first, count + 1), (second, count)

    (_, last, totals), (rows, counts) = scan(step, (xp.float32(0),) * 3, x, reverse=True)
    return last, rows, totals, counts


def python_scan(step, carry, xs, reverse=False):
    rows = []
    for x in xs[:: -1 if reverse else 1]:
        carry, row = step(carry, x)
        rows.append(row)
    return carry, [np.array(column)[:: -1 if reverse else 1] for column in zip(*rows, strict=True)]


def test_loops_nesting_and_closures_with_a_symbolic_batch():
    table = sample((5, 4), seed=1)

    @lm.compile(device="reference", dynamic={"x": {0: lm.Dim("batch", 8, buckets=())}})
    def program(x, table):
        looped = lm.vmap(lambda row: late_carries(np, lm.scan, row), out_axes=(0, 0, None, None))(x)
        nested = lm.vmap(lambda row: lm.vmap(lambda other: row @ other)(table))(x)

        def step(carry, row):
            return lm.vmap(lambda own: own.at[lm.argmax(own)].add(row[0]))(carry), None

        return *looped, nested, lm.scan(step, x, table)[0]

    for batch in (1, 4):
        x = sample((batch, 4))
        lasts, rows, totals, counts = zip(
            *(late_carries(np, python_scan, row) for row in x), strict=True
        )
        bumped = x.copy()
        for row in table:
            bumped[np.arange(batch), bumped.argmax(1)] += row[0]
        expected = [lasts, rows, totals[0], counts[0], x @ table.T, bumped]
        for actual, wanted in zip(program(x, table), expected, strict=True):
            assert_matches(actual, wanted, 8, 1)


def test_a_mapped_product_is_the_matrix_product():
    weight, x = sample((32, 24)), sample((4, 24))
    mapped = lm.compile(lm.vmap(lambda row: lm.asarray(weight) @ row), threads=1)
    assert_matches(mapped(x), x @ weight.T, 128, 1)
    (kernel,) = mapped.report(x).kernels
    (plain,) = lm.compile(lambda x: x @ weight.T, threads=1).report(x).kernels
    assert (kernel.flops, kernel.bytes) == (plain.flops, plain.bytes)


def test_a_state_is_read_as_it_stands():
    state = lm.State(np.float32(1))

    @lm.compile(device="reference")
    def program(x):
        state.value = state.value + 1
        return lm.vmap(lambda item: item * state.value)(x)

    assert program(np.ones(2, np.float32)).tolist() == [2, 2]
    assert lm.vmap(lambda item: item * state.value)(np.array([1.0, 2.0])).tolist() == [2, 4]


def test_an_index_stays_within_its_example():
    with pytest.raises(IndexError):
        lm.vmap(lambda row, i: row[i])(sample((2, 3)), np.array([3, 0]))


X, STATE = sample((2, 3)), lm.State(np.zeros(3, np.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lm.vmap(lm.add)(X, X.T), r"differ in size: \[2, 3\]"),
        (lambda: lm.vmap(lm.abs, None)(X), "nothing is mapped"),
        (lambda: lm.vmap(lm.abs, 2)(X), "no axis 2"),
        (lambda: lm.vmap(lm.abs, "rows")(X), "needs an integer"),
        (lambda: lm.vmap(lm.add)(X, 1.0), "no axis 0 in 0 dimensions"),
        (lambda: lm.vmap(lm.add, (0,))(X, X), r"in_axes \(0,\) do not match"),
        (lambda: lm.vmap(lm.abs, 0, (0, 0))(X), "do not match an array"),
        (lambda: lm.vmap(lm.abs, 0, None)(X), "differs between examples"),
        (lambda: lm.vmap(lambda x: setattr(STATE, "value", x))(X), "assign a State after"),
        (lambda: lm.vmap(lambda x: 1 if x[0] > 0 else 0)(X), "no value yet"),
        (lambda: lm.vmap(X), "needs a function"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(lm.LumoraError, match=message):
        call()
