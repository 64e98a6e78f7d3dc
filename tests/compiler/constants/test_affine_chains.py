"""Batch norms and other affine chains collapse, but never at the cost of a right answer."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import lumora as lm


def statistics(normal, channels):
    return normal(channels), normal(channels) ** 2 + 0.1, normal(channels), normal(channels)


def torch_batch_norm(x, *parameters):
    return functional.batch_norm(x, *(torch.tensor(p).double() for p in parameters)).numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "image", "kernel", "settings"),
    [
        ("conv", (2, 4, 9), (6, 4, 3), {"dilation": 2}),
        ("conv", (1, 4, 6, 6), (6, 4, 3, 3), {"padding": 1, "stride": 2}),
        ("conv", (6, 6, 6, 6), (6, 6, 1, 1), {}),
        ("conv", (1, 4, 5, 5), (6, 2, 3, 3), {"groups": 2}),
        ("conv", (1, 6, 5, 5), (6, 1, 3, 3), {"groups": 6}),
        ("conv", (1, 2, 4, 4, 4), (6, 2, 2, 3, 2), {}),
        ("conv_transpose", (1, 4, 5, 5), (4, 6, 2, 2), {"stride": 2}),
        ("conv_transpose", (2, 4, 5, 5), (4, 6, 3, 3), {"stride": 2, "padding": 1}),
        ("conv_transpose", (1, 4, 5, 5), (4, 3, 4, 4), {"stride": 2, "groups": 2}),
        ("conv_transpose", (1, 4, 5, 5), (4, 6, 3, 3), {"stride": 2, "output_padding": 1}),
        ("conv_transpose", (1, 4, 5), (4, 6, 3), {"stride": 3, "dilation": 2}),
        ("conv_transpose", (1, 2, 3, 3, 3), (2, 6, 3, 3, 3), {"stride": 2}),
    ],
)
def test_a_batch_norm_goes_into_its_convolution(fold, normal, name, image, kernel, settings):
    x, weight, bias, norm = normal(*image), normal(*kernel), normal(6), statistics(normal, 6)
    folded = fold(lambda x: lm.batch_norm(getattr(lm, name)(x, weight, bias, **settings), *norm), x)
    reference = getattr(functional, f"{name}{x.ndim - 2}d")
    convolved = reference(*(torch.tensor(a).double() for a in (x, weight, bias)), **settings)
    assert_close(folded.result, torch_batch_norm(convolved, *norm))
    # All that is left is the products and one shift.
    floats = [node.op for node in folded.graph.nodes() if node.dtype == lm.float32]
    assert (floats.count("mul"), floats.count("add")) == (floats.count("reduce"), 1)
    assert sum(node.attr.array.size for node in folded.weights) == weight.size + 6


@pytest.mark.parametrize("rows", [1, 5])
def test_a_linear_layer_keeps_the_order_of_its_weight(fold, normal, rows):
    x, weight, norm = normal(rows, 7), normal(5, 7), statistics(normal, 5)
    folded = fold(lambda x: lm.batch_norm(x @ lm.asarray(weight).T, *norm), x)
    assert_close(folded.result, torch_batch_norm(torch.tensor(x @ weight.T).double(), *norm))
    assert sorted(node.shape for node in folded.weights) == [(5,), (5, 7)]


def test_a_chain_goes_through_reshapes_and_permutations(fold, normal):
    x, weight, bias, scale = normal(3, 8), normal(8, 12), normal(12), normal(4, 1, 1)

    def function(x):
        return ((x @ weight + bias).reshape(3, 4, 3).transpose(1, 0, 2) * 0.5) / scale

    folded = fold(function, x)
    assert_close(folded.result, function(x.astype(np.float64)))
    assert folded.count("mul", "div", "add") == 2


@pytest.mark.parametrize("case", ["narrow", "shared weight", "shared result", "along the rows"])
def test_a_weight_is_not_scaled_where_that_would_need_a_second_copy(fold, normal, case):
    x, weight = normal(5, 7), normal(7, 5).astype(np.float16 if case == "narrow" else np.float32)
    a, b, c, d = (normal(5, 1) if case == "along the rows" else normal(5) for _ in range(4))

    def function(x):
        total = x @ weight
        other = {"shared weight": (x * x) @ weight, "shared result": total}.get(case, x[:, :5])
        return ((total + a) * b + c) * d * other

    folded = fold(function, x)
    assert_close(folded.result, function(x.astype(np.float64)))
    (kept,) = (node for node in folded.weights if node.shape == (7, 5))
    assert np.shares_memory(kept.attr.array, weight)
    assert len(folded.weights) == 3


def test_a_shift_of_a_plain_input_still_cancels_exactly(fold):
    x = np.float32([[1e7 + 1, 1e7 - 3]])
    big, k, tiny = np.float32([1e7, 1e7]), np.float32([0.1, 0.3]), np.float32([1e-3, 1e-3])
    folded = fold(lambda x: (x - big) * k * k + tiny, x)
    np.testing.assert_allclose(folded.result, [[0.011, -0.269]], rtol=1e-6)
    assert folded.count("mul") == 1
    np.testing.assert_allclose(fold(lambda x: x - big + tiny, x).result, [[1.001, -2.999]], 1e-6)


def test_the_literals_inside_a_function_are_not_merged(fold, normal):
    x, weight, scale = normal(4, 3), normal(3, 5), normal(5) * 10
    folded = fold(lambda x: ((x @ weight) * scale + 1.5 * 2**23 - 1.5 * 2**23) * scale, x)
    assert_close(folded.result, np.round(x @ weight * scale) * scale)


@pytest.mark.parametrize(
    ("x", "weight", "bias", "first", "second"),
    [
        (1e-30, 1e30, 0, 1e10, 1),  # The scaled weight would overflow.
        (1e30, 1e-30, 0, 1e-20, 1),  # It would vanish.
        (1e-30, 1, 0, 1e30, 1e30),  # So would the scale alone.
        (1e30, 1, 0, 1e-30, 1e-30),
        (1e30, 1, -1e30, 1e10, 1),  # The shift would overflow.
        (1, 1, -2, np.inf, 1),  # `inf - inf` would be NaN.
        (1, 1, -np.inf, 2, 3),
        (1, np.inf, 1, 2, 3),
        (1, 1, 1, np.nan, 1),
    ],
)
def test_extreme_coefficients_give_what_is_written(fold, x, weight, bias, first, second):
    x, weight = np.float32([[x, 0], [x, 0]]), np.float32([[weight, 1], [1, 1]])
    bias, first, second = (np.float32([value, 1]) for value in (bias, first, second))

    def function(x):
        return (x @ weight + bias) * first * second

    with np.errstate(all="ignore"):
        np.testing.assert_allclose(fold(function, x).result, function(x), rtol=1e-6)


def test_coefficients_are_merged_in_float64(fold):
    weight, big, small = np.eye(2, dtype=np.float32), np.float32([1e8, 1]), np.float32([1, 1])
    folded = fold(lambda x: x @ weight + big + small - big, np.zeros((3, 2), np.float32))
    assert folded.result.tolist() == [[1, 1]] * 3


def test_a_row_and_a_column_do_not_become_a_matrix(fold, normal):
    row, column = normal(9), normal(9, 1)
    assert fold(lambda x: x * row * column, normal(9, 9)).is_unchanged


def test_a_batch_norm_in_a_scan_goes_into_its_product(fold, normal):
    xs, weight, norm = normal(4, 3, 5), normal(5, 5), statistics(normal, 5)

    def step(h, x):
        return lm.tanh(lm.batch_norm((h + x) @ weight, *norm)), None

    folded = fold(lambda xs: lm.scan(step, xs[0], xs)[0], xs)
    expected = xs[0].astype(np.float64)
    for x in xs:
        expected = np.tanh(torch_batch_norm(torch.tensor((expected + x) @ weight), *norm))
    assert_close(folded.result, expected)
    assert sorted(node.shape for node in folded.weights) == [(5,), (5, 5)]


def test_a_scan_does_not_copy_a_weight_that_is_also_read_outside(fold, normal):
    xs, weight, scale = normal(4, 5), normal(5, 5), normal(5)

    def function(xs):
        return lm.scan(lambda h, x: ((h + x) @ weight * scale, None), xs[0], xs)[0] @ weight

    assert fold(function, xs).is_unchanged


def test_parameters_that_an_importer_made_literals_are_merged_too(fold, normal):
    x, weight, (mean, variance, _, _) = normal(3, 7), normal(7, 5), statistics(normal, 5)
    folded = fold(lambda x: lm.batch_norm(x @ weight, mean, variance, lm.ones(5), lm.zeros(5)), x)
    assert_close(folded.result, torch_batch_norm(torch.tensor(x @ weight).double(), mean, variance))
    assert folded.count("mul", "add") == 2


def test_a_literal_scale_alone_is_not_worth_a_copy_of_a_weight(fold, normal):
    weight, bias = normal(7, 5), normal(5)
    assert fold(lambda x: lm.sigmoid((x @ weight + bias) * 0.125), normal(3, 7)).is_unchanged


def test_a_large_shift_of_an_exact_sum_still_cancels_exactly(fold):
    x, weight = np.float32([[1e7, 1], [1e7, -3]]), np.ones((2, 2), np.float32)
    big, k = np.float32([1e7, 1e7]), np.float32([0.1, 0.3])
    folded = fold(lambda x: (x @ weight - big) * k, x)
    np.testing.assert_allclose(folded.result, [[0.1, 0.3], [-0.3, -0.9]], rtol=1e-6)
