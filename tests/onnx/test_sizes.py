"""Symbolic sizes, folded shape arithmetic, and inputs that decide shapes."""

import numpy as np
import pytest
from support.onnx_text import interpreted, model, normal

import lumora as lm
from lumora.onnx import UnsupportedError, load

# As torch.onnx writes `(x.view(b, n, 2, d // 2) + arange(n)[:, None, None])[:, 1:].expand(...)`.
HEADS = """(float[b, n, 6] x) => (float[] y)
<int64 zero = {0}, int64 one = {1}, int64[1] i0 = {0}, int64[1] i1 = {1}, int64[1] i2 = {2},
 int64[1] i4 = {4}, int64[1] open = {-1}, int64[2] last = {1, 2},
 int64[1] end = {9223372036854775807}>
{
    shape = Shape(x)
    leading = Slice(shape, i0, i2)
    width = Gather(shape, i2)
    half = Div(width, i2)
    split = Concat<axis = 0>(leading, open, half)
    heads = Reshape(x, split)
    length = Gather(shape, one)
    steps = Range(zero, length, one)
    column = Unsqueeze(steps, last)
    ones = ConstantOfShape<value = int64[1] {1}>(i4)
    is_open = Equal(split, open)
    wanted = Where(is_open, ones, split)
    spread = Expand(column, wanted)
    positions = Cast<to = 1>(spread)
    moved = Add(heads, positions)
    y = Slice(moved, i1, end, i1)
}"""


def graphs(f, *inputs):
    return len({f.report(x).graph for x in inputs})


def heads(x):
    batch, length, _ = x.shape
    return (x.reshape(batch, length, 2, 3) + np.arange(length, dtype="f")[:, None, None])[:, 1:]


def test_one_program_serves_bounded_sizes(device):
    dims = {"b": 4, "n": lm.Dim("n", 40, buckets=())}
    f = load(model(HEADS), dims=dims, device=device)
    inputs = [normal(2, 3, 6), normal(4, 40, 6), normal(3, 1, 6)]
    for x in inputs:
        np.testing.assert_array_equal(f(x)["y"], heads(x))
    assert graphs(f, *inputs) == 1


def test_a_size_with_no_bound_or_of_zero_is_specialised():
    f = interpreted(HEADS, dims={"b": 4})
    assert graphs(f, normal(2, 3, 6), normal(3, 3, 6)) == 1
    assert graphs(f, normal(2, 3, 6), normal(2, 4, 6)) == 2
    twice = interpreted("(float[n] x) => (float[] y) { y = Concat<axis = 0>(x, x) }", dims={"n": 4})
    assert twice([])["y"].shape == (0,)


def test_only_the_size_that_cannot_stay_symbolic_is_specialised():
    graph = """(float[b, n] x) => (float[] y) {
        n = Shape<start = 1>(x)
        real = Cast<to = 1>(n)
        root = Sqrt(real)
        side = Cast<to = 7>(root)
        b = Shape<end = 1>(x)
        shape = Concat<axis = 0>(b, side, side)
        y = Reshape(x, shape)
    }"""
    f = interpreted(graph, dims={"b": 8, "n": 16})
    assert [f(normal(2, n))["y"].shape for n in (4, 9)] == [(2, 2, 2), (2, 3, 3)]
    assert graphs(f, normal(2, 9), normal(5, 9)) == 1


@pytest.mark.parametrize("operands", ["n, most", "most, n"])
def test_a_minimum_with_the_bound_stays_symbolic(operands):
    body = f"n = Shape(x) least = Min({operands}) y = ConstantOfShape(least)"
    f = interpreted(f"(float[n] x) => (y) <int64[1] most = {{16}}> {{ {body} }}", dims={"n": 16})
    assert f(normal(5))["y"].shape == (5,)
    assert graphs(f, normal(5), normal(16)) == 1


def test_a_slice_is_clamped_whatever_the_size():
    graph = (
        "(float[n] x) => (float[] y) <int64[1] a = {0}, int64[1] b = {5}> { y = Slice(x, a, b) }"
    )
    f = interpreted(graph, dims={"n": 16})
    for length in (9, 3, 5, 3, 12):
        np.testing.assert_array_equal(f(normal(length))["y"], normal(length)[:5])
    assert graphs(f, normal(9), normal(12)) == 1


def test_an_input_that_decides_a_shape_is_specialised():
    f = interpreted("(float[12] x, int64[2] shape) => (float[] y) { y = Reshape(x, shape) }")
    for shape in ([3, 4], [2, -1], [3, 4]):
        np.testing.assert_array_equal(f(normal(12), shape)["y"], normal(12).reshape(shape))
    assert f.report(normal(12), [3, 4]).graph is f.report(-normal(12), [3, 4]).graph
    with pytest.raises(lm.LumoraError, match=r"Reshape: .*cannot make \(12,\) into \(5, 5\)"):
        f(normal(12), [5, 5])


def test_a_setting_that_depends_on_bulk_data_is_refused():
    f = interpreted("(float[n] x) => (float[] y) { s = ArgMax(x) y = Unsqueeze(x, s) }")
    with pytest.raises(UnsupportedError, match=r"Unsqueeze: .* data in 'x'"):
        f(normal(2000))


def test_wrong_dims_are_named():
    with pytest.raises(lm.LumoraError, match="no symbolic size 'batch': they have 'b', 'n'"):
        interpreted(HEADS, dims={"batch": 4})
    f = interpreted("(float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }", dims={"n": 4})
    with pytest.raises(lm.LumoraError, match="'n' is both 2 and 3"):
        f(normal(2), normal(3))
