"""The options of a register tile that only a timing can judge: each must keep the numbers."""

import numpy as np
import pytest
import torch
from support.kernels import nibbles_by_bytes, normal
from support.steering import steered

import lumora as lm
from lumora.compiler.choices import NO_DOTS
from lumora.compiler.lowering.strips import even_strips
from lumora.compiler.search import fusion_search


def only_kernel(formula, x, expected, schedule):
    compiled = steered(formula, x, schedule=schedule)
    np.testing.assert_allclose(compiled(x), expected, rtol=1e-4, atol=1e-3)
    (kernel,) = compiled.report(x).kernels
    assert kernel.schedule | schedule == kernel.schedule
    return kernel


@pytest.mark.parametrize("rows", [2, 5, 6, 12])
def test_strips_cover_their_rows_once_and_differ_by_at_most_one(rows):
    for extent in range(2 * rows, 100):
        strips = list(even_strips(extent, rows))
        covered = [x.start + i for x in strips for i in range(x.copies * x.iterations)]
        heights = [x.copies for x in strips]
        assert covered == list(range(extent)) and min(heights) + 1 >= max(heights) <= rows


@pytest.mark.parametrize("looks_ahead", [True, False])
@pytest.mark.parametrize("block", [64, 256])
def test_the_next_weights_are_prefetched(looks_ahead, block):
    x, weight = normal(38, 256), normal(256, 256)
    schedule = {"sum1 looks ahead": looks_ahead, "block1 size": block, "tile a0": 38}
    kernel = only_kernel(lambda _, x: x @ weight, x, x.astype(float) @ weight, schedule)
    assert ("FETCH(" in kernel.source) == looks_ahead


@pytest.mark.parametrize("prefetched", [True, False])
@pytest.mark.parametrize("block", [64, 256])
def test_the_next_part_of_a_packed_argument_is_prefetched(prefetched, block):
    x, w = normal(38, 256), normal(256, 256)
    schedule = {"sum1 operands prefetched": prefetched, "block1 size": block, "tile a1": 64}
    compiled = steered(lambda _, x, w: x @ w.T, x, w, schedule=schedule | {"sum1 vector": "a1'"})
    np.testing.assert_allclose(compiled(x, w), x.astype(float) @ w.T, rtol=1e-4, atol=1e-3)
    assert ("FETCH(" in compiled.report(x, w).kernels[0].source) == prefetched


@pytest.mark.parametrize("prefetched", [True, False])
def test_the_next_part_of_a_large_argument_is_prefetched_in_place(prefetched):
    a, b = normal(400, 64, 64), normal(400, 64, 64)
    schedule = {"sum1 streams prefetched": prefetched, "sum1 operands prefetched": False}
    compiled = steered(lambda _, a, b: a @ b, a, b, schedule=schedule)
    np.testing.assert_allclose(compiled(a, b), a.astype(float) @ b, rtol=1e-4, atol=1e-3)
    assert ("FETCH(" in compiled.report(a, b).kernels[0].source) == prefetched


@pytest.mark.parametrize("merges", [True, False])
@pytest.mark.parametrize("group", [3, 4])
def test_a_short_axis_may_merge_with_the_next_for_the_stores(merges, group):
    def formula(xp, x, scale, shift):
        return (x.reshape(50, 11, group) * scale[:, None]).reshape(50, -1) + shift

    arrays = normal(50, 11 * group), normal(11), normal(11 * group)
    compiled = steered(formula, *arrays, schedule={"out0 merges a short axis": merges})
    np.testing.assert_array_equal(compiled(*arrays), formula(np, *arrays))
    assert compiled.report(*arrays).kernels[0].schedule["out0 merges a short axis"] == merges


def test_a_batch_norm_of_arguments_is_an_epilogue_whose_scale_is_computed_once():
    def formula(xp, x, w, mean, variance):
        return xp.maximum((x @ w - mean) * (1 / xp.sqrt(variance * variance + 1)), 0)

    arrays = normal(96, 40), normal(40, 64), normal(64), normal(64)
    compiled = steered(formula, *arrays, schedule={})
    np.testing.assert_allclose(compiled(*arrays), formula(np, *arrays), rtol=1e-4, atol=1e-4)
    *before, last = compiled.report(*arrays).kernels[0].tiles.splitlines()
    assert last.endswith("# epilogue") and "sqrt" not in last and "sqrt" in "".join(before)


@pytest.mark.parametrize("reloads", [True, False])
def test_taps_may_load_again_what_their_neighbours_had(reloads):
    x, weight = normal(1, 3, 20, 62), normal(64, 3, 3, 3)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weight)).relu()
    schedule = {"sum1 reloads": reloads, "sum1 vector": "a1'", "tile a1": 64, "tile a3": 60}
    kernel = only_kernel(lambda _, x: lm.relu(lm.conv(x, weight)), x, expected, schedule)
    assert ("FORGET_LOADS" in kernel.source) == reloads


def test_an_axis_that_ends_within_a_vector_may_take_narrower_ones():
    x, weight = normal(30, 40), normal(40, 21)
    formula, expected = lambda _, x: x @ weight, x.astype(float) @ weight
    schedule = {"sum1 vector": "a1'", "tile a1": 21}
    if lanes := only_kernel(formula, x, expected, schedule).schedule.get("sum1 lanes"):
        kernel = only_kernel(formula, x, expected, schedule | {"sum1 lanes": lanes // 2})
        assert f"x {lanes // 2} lanes" in kernel.tiles


def test_each_dot_instruction_that_fits_is_exact_and_so_is_none(monkeypatch):
    product, (x,), expected = nibbles_by_bytes()

    def source(schedule):
        compiled = steered(lambda _, x: product(x), x, schedule=schedule)
        np.testing.assert_array_equal(compiled(x), expected)
        return compiled.report(x).kernels[0].source

    assert "dot_" in source({}) and "dot_i8(" in source({"dot instruction": "dot_i8"})
    monkeypatch.setattr(fusion_search, "choose_for_graph", lambda *_: {NO_DOTS: True})
    assert "dot_" not in source({NO_DOTS: True})


def test_a_polynomial_is_contracted_but_a_lone_product_and_sum_is_not():
    x = normal(1000)
    affine, cubic = lm.compile(lambda x: x * 0.1 + 0.3), lambda x: ((x * 0.1 + 2) * x + 3) * x + 4
    np.testing.assert_array_equal(affine(x), x * np.float32(0.1) + np.float32(0.3))
    np.testing.assert_allclose(lm.compile(cubic)(x), cubic(x.astype(float)), atol=1e-5)
    assert "horner" in lm.compile(cubic).report(x).kernels[0].source


@pytest.mark.parametrize("block", [7, 23])
def test_filters_that_are_computed_are_packed_along_their_channels_and_taps(block):
    x, weight = normal(1, 23, 9, 9), normal(40, 23, 3, 3)
    expected = torch.conv2d(torch.tensor(x), torch.tensor(weight).exp()).relu()

    def layer(_, x, weight):
        filters = lm.exp(weight)
        return lm.relu(lm.conv(x, filters)), filters

    schedule = {"sum1 vector": "a1'", "tile a1": 40, "tile a2": 7, "tile a3": 7}
    compiled = steered(layer, x, weight, schedule=schedule | {"block1 size": block})
    np.testing.assert_allclose(compiled(x, weight)[0], expected, rtol=1e-4, atol=1e-3)
    assert "r1'r2' <" in compiled.report(x, weight).kernels[-1].tiles
