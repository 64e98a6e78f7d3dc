"""Quantised products are exact, and use the dot instructions."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support.kernels import whole_range
from support.onnx_text import interpreted, model, normal

from lumora.onnx import load


def centred(codes, zero):
    return codes.astype(np.int64) - zero


def with_dots(graph, x, **weights):
    f = load(model(graph, **weights))
    assert any("dot_i8" in kernel.source for kernel in f.report(x).kernels)
    return np.asarray(f(x)[0])


@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["uint8", "int8"])
@pytest.mark.parametrize(
    ("a_shape", "b_shape", "zero_shape"),
    [((3, 70), (70, 5), (5,)), ((2, 3, 4), (2, 4, 5), (2, 1, 5)), ((40,), (40,), ())],
)
def test_zero_points_leave_the_product_exactly(left, right, a_shape, b_shape, zero_shape):
    a, b = whole_range(np.dtype(left), *a_shape), whole_range(np.dtype(right), *b_shape)
    p, q = np.array(77, left), np.resize(b, zero_shape)
    f = interpreted(
        f"({left}[] a) => (int32[] y) {{ y = MatMulInteger(a, b, p, q) }}", b=b, p=p, q=q
    )
    expected = (centred(a, p) @ centred(b, q)).astype(np.int32)
    np.testing.assert_array_equal(np.asarray(f(a)[0]), expected, strict=True)


def test_a_dynamically_quantised_product():
    graph = """(float[5, 50] x) => (int32[] y) {
        codes, scale, zero = DynamicQuantizeLinear(x)
        y = MatMulInteger(codes, w, zero, q)
    }"""
    whole, w = whole_range(np.uint8, 5, 50), whole_range(np.uint8, 50, 40)
    whole[0, :2] = 0, 255
    x = (centred(whole, 100) / 4).astype(np.float32)
    y = with_dots(graph, x, w=w, q=np.uint8(9))
    np.testing.assert_array_equal(y, centred(whole, 100) @ centred(w, 9))


def test_a_gemm_of_dequantised_operands():
    graph = """(float[5, 64] x) => (float[] y) {
        codes = QuantizeLinear(x, s, p)
        a = DequantizeLinear(codes, s, p)
        b = DequantizeLinear<axis = 0>(w, scales)
        y = Gemm<transB = 1>(a, b, bias)
    }"""
    x, w, scales = normal(5, 64), whole_range(np.int8, 40, 64), np.abs(normal(40)) / 100
    y = with_dots(graph, x, w=w, scales=scales, s=np.float32(1 / 64), p=np.uint8(120), bias=scales)
    a = (np.clip(np.round(x * 64) + 120, 0, 255) - 120) / 64
    np.testing.assert_allclose(y, a @ (w * scales[:, None].astype(float)).T + scales, atol=1e-5)


def test_a_convolution_of_dequantised_operands_pads_with_the_zero_point():
    graph = """(uint8[1, 8, 6, 6] x) => (float[] y) {
        a = DequantizeLinear(x, s, p)
        b = DequantizeLinear(w, s, q)
        y = Conv<pads = [1, 1, 1, 1]>(a, b)
    }"""
    x, w = whole_range(np.uint8, 8, 6, 6)[None], whole_range(np.int8, 32, 8, 3, 3)
    y = with_dots(graph, x, w=w, s=np.float32(0.5), p=np.uint8(100), q=np.int8(-3))
    windows = sliding_window_view(
        np.pad(centred(x[0], 100), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2)
    )
    np.testing.assert_array_equal(y[0], np.einsum("chwij,ocij->ohw", windows, centred(w, -3)) / 4)


def test_a_scale_that_varies_along_the_sum_stays_inside_it():
    graph = """(int8[2, 6] x) => (float[] y) {
        a = DequantizeLinear(x, scales)
        b = DequantizeLinear<axis = 0>(w, scales)
        y = MatMul(a, b)
    }"""
    x, w, scales = whole_range(np.int8, 2, 6), whole_range(np.int8, 6, 6), normal(6)
    (y,) = interpreted(graph, w=w, scales=scales)(x)
    np.testing.assert_allclose(y, (x * scales) @ (w * scales[:, None]), rtol=1e-4)
