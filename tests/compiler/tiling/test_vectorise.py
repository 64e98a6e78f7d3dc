"""Register tiles: horizontal reductions, and epilogues."""

import numpy as np
import pytest
from support import kernels, schedules
from support.steering import steered

import lumora as lm


def squares(space):
    """The shape with as many rows as lanes, if a reduction has vectors along its own axis."""
    along = {name: "r0'" for name in space({}).options if name.endswith("1 vector")}
    options = space(along).options
    return space(along | {name: options[name][0] for name in options if "registers" in name})


@pytest.mark.parametrize("reduction", ["sum", "max"])
@pytest.mark.parametrize(
    ("dtype", "length"),
    [(lm.float32, 64), (lm.float32, 75), (lm.float32, 5000), (lm.float64, 5001), (lm.int32, 5001)],
)
def test_a_square_of_rows_is_folded_at_once(monkeypatch, reduction, dtype, length):
    """Neither the rows nor their length need be whole vectors, and a row may take many blocks."""
    schedules.force(monkeypatch, lambda space: squares(lambda x: space(x | {"tile a0": 37})))
    x = np.random.default_rng(0).integers(-999, 999, (37, length)).astype(dtype)
    compiled = lm.compile(lambda x: getattr(lm, reduction)(x, axis=1).astype(dtype))
    np.testing.assert_array_equal(compiled(x), getattr(np, reduction)(x, axis=1))
    assert "SHUFFLE_TWO(" in compiled.report(x).kernels[0].source


def test_a_nan_stays_in_its_own_row_of_a_square(monkeypatch):
    schedules.force(monkeypatch, squares)
    x = kernels.normal(32, 64)
    x[[3, 20], [63, 0]] = np.nan
    np.testing.assert_array_equal(lm.compile(lambda x: lm.max(x, axis=1))(x), x.max(axis=1))


@pytest.mark.parametrize("columns", [64, 67])
def test_an_epilogue_is_fused_also_in_a_partial_vector(monkeypatch, columns):
    schedules.force(monkeypatch, lambda space: space({}))
    x, w, y = kernels.normal(50, 40), kernels.normal(40, columns), kernels.normal(50, columns)
    compiled = lm.compile(lambda x, w, y: lm.where(x @ w < y, y, x @ w))
    np.testing.assert_allclose(compiled(x, w, y), np.maximum(x.astype(float) @ w, y), atol=1e-5)
    (kernel,) = compiled.report(x, w, y).kernels
    assert kernel.schedule["joined"]


@pytest.mark.parametrize(("rows", "kernel_count"), [(1, 1), (40, 2)])
def test_a_product_is_stored_before_a_scatter_whose_places_may_repeat(rows, kernel_count):
    """Such a scatter runs in order, which would keep the product's rows in one tile."""
    state, w = lm.State(np.zeros((64, 32), np.float32)), kernels.normal(48, 32)
    x, places = kernels.normal(rows, 48), np.arange(rows, dtype=np.int32)[::-1].copy()

    def write(x, places):
        state.value = state.value.at[places].set(x @ w)

    compiled = lm.compile(write)
    compiled(x, places)
    np.testing.assert_allclose(state.array[places], x.astype(float) @ w, atol=1e-5)
    # One more kernel checks the indices before the state is written.
    assert len(compiled.report(x, places).kernels) == kernel_count + 1


def test_short_rows_that_are_packed_into_panels(monkeypatch):
    """Such rows are adjacent in the copy too, but its index cannot run from one into the next."""
    packed = {"sum1 operand1 packed": True, "sum1 operand2 packed": True, "block1 size": 32}
    schedule = {"sum1 vector": "r1'", "sum1 registers": "2x1", "tile a0": 25, **packed}
    schedules.force(monkeypatch, lambda space: space(schedule))
    q, k = np.random.default_rng(0).standard_normal((2, 600, 4), np.float32)
    compiled = lm.compile(lambda q, k: lm.sum(lm.tanh(q @ k.mT), axis=1))
    np.testing.assert_allclose(compiled(q, k), np.tanh(q @ k.T).sum(1), atol=1e-3)


@pytest.mark.parametrize("length", [7, 64, 1003])
@pytest.mark.parametrize("dynamic", [None, [{1: lm.Dim("length", 2000)}]])
def test_a_softmax_may_sum_its_row_as_it_stores_it(length, dynamic):
    x = kernels.normal(5, length)
    schedule = {"form": "as written", "tile a1": length if not dynamic else 2000}
    compiled = steered(lambda _, x: lm.softmax(x, axis=1), x, schedule=schedule, dynamic=dynamic)
    weights = np.exp(x.astype(float))
    np.testing.assert_allclose(compiled(x), weights / weights.sum(1, keepdims=True), rtol=1e-5)
    assert dynamic or ":= exp2" in compiled.report(x).kernels[0].tiles
