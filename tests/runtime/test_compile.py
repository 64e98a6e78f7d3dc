"""The contract of `compile`: what it takes, what it gives, and when it compiles again."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import lumora as lm

X = np.arange(24, dtype=np.float32).reshape(4, 6)


def counting(function, **options):
    """The compiled function, and a list that grows whenever it is traced."""
    traces = []

    def traced(*args):
        traces.append(args)
        return function(*args)

    return lm.compile(traced, **options), traces


LAYOUTS = {
    "column-major": np.asfortranarray(X),
    "reversed": X[::-1, ::-1],
    "stepped": np.repeat(X, 2, axis=1)[:, ::2],
    "broadcast": np.broadcast_to(X[0], X.shape),
    "unaligned": np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape),
    "big-endian": X.astype(">f4"),
    "torch": torch.tensor(X),
    "torch, transposed": torch.tensor(X.T.copy()).T,
    "lumora": lm.asarray(X),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_takes_any_array(layout):
    x = LAYOUTS[layout]
    assert_array_equal(lm.compile(lambda x: x + 1)(x), np.asarray(x) + 1)


def test_results_are_read_through_dlpack():
    assert torch.equal(torch.from_dlpack(lm.compile(lambda x: x + 1)(X)), torch.tensor(X) + 1)


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Box:
    content: object


def test_containers_nest_on_the_way_in_and_out():
    @lm.compile
    def swap(tree, *, extra):
        pair = tree["pairs"][0]
        return {"box": Box(Pair(pair.right.content + 1, [pair.left + extra[0]]))}

    result = swap({"pairs": [Pair(X, Box(-X))], "nothing": None}, extra=(X,))["box"].content
    assert_array_equal(result.left, 1 - X)
    assert_array_equal(result.right[0], 2 * X)


def test_floats_do_not_recompile_but_integers_and_shapes_do():
    scale, traces = counting(lambda x, by: x * by)
    for by in (0.5, 2.0, float("inf")):
        result = np.asarray(scale(X + 1, by))
        assert_array_equal(result, (X + 1) * by, strict=True)
    assert len(traces) == 1
    assert_array_equal(scale(X, 3), X * 3)
    assert_array_equal(scale(X[0], 0.5), X[0] / 2)
    assert len(traces) == 3


@pytest.mark.parametrize(("buckets", "programs"), [((1, 16), 3), ((), 1)])
def test_each_bucket_compiles_once(buckets, programs):
    dim = lm.Dim("n", max=200, buckets=buckets)
    total, traces = counting(lambda x: x + lm.sum(x), dynamic={"args": [{0: dim}]})
    for n in range(1, 201):
        x = np.arange(n, dtype=np.float32)
        assert_array_equal(total(x), x + x.sum())
    assert len(traces) == programs
    with pytest.raises(ValueError, match="the size n is 201, but its Dim allows 1 to 200"):
        total(np.zeros(201, np.float32))


def test_one_dim_has_one_size_in_a_call():
    dim = lm.Dim("n", max=8)
    add = lm.compile(lambda a, b: a + b, dynamic=[{0: dim}, {0: dim}])
    with pytest.raises(ValueError, match="both 4 and 3"):
        add(X, X[:3])


@pytest.mark.parametrize("name", ["a0", "r0", "tile", "int", "", 'n */ "; \n#error \\', "длина"])
def test_a_dim_may_have_any_name(name):
    dynamic = {"x": {0: lm.Dim(name, max=9, buckets=())}}
    compiled = lm.compile(lambda x: x - lm.sum(x, axis=0), dynamic=dynamic)
    for x in (X, X[:3]):
        assert_array_equal(compiled(x), x - x.sum(axis=0))


def test_state_lasts_and_earlier_results_stay():
    total = lm.State(np.zeros(6, np.float32))

    @lm.compile
    def add(x):
        total.value = total.value + x
        return total.value

    results = [add(row) for row in X]
    assert_array_equal(results, X.cumsum(axis=0))
    assert_array_equal(total.value, X.sum(axis=0))
    total.value = np.zeros(6, np.float32)
    assert_array_equal(add(X[1]), X[1])


@pytest.mark.parametrize("bad", [4, -5, 2**40])
def test_a_bad_index_raises_and_writes_nowhere(bad):
    memory, state = np.zeros((12, 6), np.float32), lm.State(X)
    state.array = memory[4:8]

    @lm.compile
    def put(i, row):
        state.value = state.value.at[i].set(row)

    with pytest.raises(IndexError, match=r"test_compile\.py"):
        put(np.array(bad), X[1])
    assert not memory.any()
    put(np.array(-1), X[1])
    assert_array_equal(memory[7], X[1])
    with pytest.raises(IndexError):
        lm.compile(lambda x, i: x[i])(X, np.array([0, bad]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search": -1}, "search must be"),
        ({"search": float("nan")}, "search must be"),
        ({"threads": 0}, "threads must be"),
        ({"device": "abacus"}, "no device 'abacus'"),
        ({"dynamic": {"y": {0: lm.Dim("n", 4)}}}, "dynamic: give marks"),
        ({"dynamic": {"x": {0: "batch"}}}, "dynamic: mark the axes of x"),
        ({"dynamic": {"x": "batch"}}, "dynamic: mark the axes of x"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(lm.LumoraError, match=message):
        lm.compile(lambda x: x + 1, **options)(X)


def test_an_exception_of_the_traced_function_comes_out_as_it_is():
    @dataclasses.dataclass(frozen=True)
    class FrozenError(Exception):
        reason: str

    def refusing(x):
        raise FrozenError("mine")

    with pytest.raises(FrozenError) as caught:
        lm.compile(refusing)(X)
    assert caught.value.reason == "mine"
