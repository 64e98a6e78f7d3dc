"""What ONNX's node tests leave out: older opsets, control flow, and every value of a float8."""

import ml_dtypes
import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.onnx_text import interpreted, model, normal

from lumora.onnx import UnsupportedError, load

X = normal(2, 3, 4)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Softmax(x)", np.exp(X) / np.exp(X).sum((1, 2), keepdims=True)),
        ("y = Hardmax(x)", X.max((1, 2), keepdims=True) == X),
        ("y = ReduceSum<axes = [-1, 0], keepdims = 0>(x)", X.sum((0, 2))),
        ("a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)", X[..., None]),
        ("a, y = Split<axis = 2, split = [1, 3]>(x)", X[..., 1:]),
        ("y = Dropout<ratio = 0.5>(x)", X),
    ],
)
def test_opset_11_has_its_own_meanings(body, expected):
    (y,) = interpreted(f"(float[2, 3, 4] x) => (float[] y) {{ {body} }}", opset=11)(X)
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_layer_norm_keeps_a_small_variance_on_a_large_mean():
    graph = "(float[1, 2] x) => (float[] y) { y = LayerNormalization<epsilon = 0.0>(x, w) }"
    assert interpreted(graph, w=np.float32([1, 1]))([[9999, 10001]])[0].tolist() == [[-1, 1]]


@pytest.mark.parametrize("name", ["e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"])
def test_casts_to_float8_round_as_ml_dtypes_does(name):
    dtype = np.dtype(getattr(ml_dtypes, f"float8_{name}"))
    cast = f"Cast<to = {helper.np_dtype_to_tensor_dtype(dtype)}, saturate = 0>"
    f = interpreted(f"(float[n] x) => (y, z) {{ y = {cast}(x) z = Cast<to = 1>(y) }}", opset=19)
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    y, z = f(x)
    assert y.dtype == dtype
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(z, x.astype(dtype).astype(np.float32))


def loops(f, *inputs):
    return sum(node.op == "scan" for node in f.report(*inputs).graph.nodes())


def test_data_chooses_a_branch_within_one_program():
    f = interpreted("""(float[3] x) => (float[3] y) <float zero = {0}> {
        total = ReduceSum(x)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = t () => (a) { a = Relu(x) },
                          else_branch = e () => (b) { b = Neg(x) }>
    }""")
    assert [f(x)[0].tolist() for x in ([-1, 2, 3], [1, -2, -3])] == [[0, 2, 3], [-1, 2, 3]]
    assert f.report([1, 1, 1]).graph is f.report([-1, 0, 0]).graph


def test_a_loop_that_may_end_early_is_still_a_scan():
    f = interpreted("""(float x) => (float y) <int64 most = {5}, bool go = {1}, float top = {20}> {
        y = Loop(most, go, x) <body = b (i, going, a) => (more, doubled) {
            doubled = Add(a, a)
            more = Less(doubled, top)
        }>
    }""")
    assert [f(x)[0].item() for x in (3, 0.25, 50)] == [24, 8, 100]
    assert loops(f, 1) == 1


def test_a_loop_whose_shapes_grow_is_unrolled_up_to_a_limit():
    f = interpreted("""(float[1] x, int64 turns) => (float[] y, int64[] counts) {
        y, counts = Loop(turns, "", x) <body = b (i, going, a) => (going, longer, i) {
            longer = Concat<axis = 0>(a, x)
        }>
    }""")
    assert [y.tolist() for y in f([7], 3)] == [[7, 7, 7, 7], [0, 1, 2]]
    with pytest.raises(UnsupportedError, match=r"Loop: .* beyond 1,024 iterations"):
        f([7], 10**9)


def test_a_scan_takes_axes_directions_and_a_symbolic_length():
    graph = """(float[2] start, float[2, n] x) => (float[2] total, float[2, n] sums) {
        total, sums = Scan(start, x) <num_scan_inputs = 1, scan_input_axes = [1],
            scan_input_directions = [1], scan_output_axes = [-1], scan_output_directions = [1],
            body = b (a, row) => (c, c) { c = Add(a, row) }>
    }"""
    f, x = interpreted(graph, dims={"n": 16}), normal(2, 5)
    np.testing.assert_allclose(f([0, 0], x)["sums"], x[:, ::-1].cumsum(1)[:, ::-1], rtol=1e-6)
    assert loops(f, [0, 0], x) == 1


@pytest.mark.parametrize(("name", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_each_sequence_of_a_batch_ends_at_its_length(name, gates):
    """A row with a length must give what ONNX's reference gives for that row alone."""
    weights = {
        "w": normal(2, 3 * gates, 2),
        "r": normal(2, 3 * gates, 3),
        "b": normal(2, 6 * gates),
    }
    graph = '(float[t, n, 2] x) => (y, h) {{ y, h = {}<hidden_size = 3, direction = "{}">({}) }}'
    x, lengths = normal(5, 2, 2), np.int32([5, 3])
    text = graph.format(name, "bidirectional", "x, w, r, b, lengths")
    y, h = map(np.asarray, interpreted(text, lengths=lengths, **weights)(x))
    assert not y[3:, :, 1].any()
    for side, step in enumerate((1, -1)):
        own = {key: weight[side : side + 1] for key, weight in weights.items()}
        alone = ReferenceEvaluator(model(graph.format(name, "forward", "x, w, r, b"), **own))
        rows, last = alone.run(None, {"x": x[:3, 1:][::step]})
        np.testing.assert_allclose(y[:3, side, 1], rows[::step, 0, 0], atol=1e-5)
        np.testing.assert_allclose(h[side, 1], last[0, 0], atol=1e-5)


@pytest.mark.parametrize("length", [10, 96])
def test_an_inverse_dft_is_numpys(length):
    x, graph = normal(2, length, 2), "(float[2,N,2] x) => (y) { y = DFT<inverse = 1>(x) }"
    expected = np.fft.ifft(x.astype(float) @ [1, 1j])
    found = interpreted(graph.replace("N", str(length)))(x)[0]
    np.testing.assert_allclose(np.asarray(found) @ [1, 1j], expected, atol=1e-6)


def test_an_index_outside_its_axis_is_an_error():
    graph = model("(int64[2] i) => (float[] y) { y = Gather(w, i) }", w=normal(5))
    with pytest.raises(IndexError, match=r"outside its axis at Gather \(axis size 5\)\. "):
        load(graph)([1, 5])


@pytest.mark.parametrize("name", ["uint8", "int8", "uint16", "int32", "int64", "uint64"])
@pytest.mark.parametrize("antialias", [0, 1])
def test_resize_saturates_integers(name, antialias):
    graph = (
        f'({name}[4] x) => (y) {{ y = Resize<mode = "cubic", antialias = {antialias}>(x,,, n) }}'
    )
    info = np.iinfo(name)
    x = np.array([info.min, info.min, info.max, info.max], name)
    y = interpreted(graph, n=np.int64([8]))(x)[0].tolist()
    assert y[1:3] == [info.min] * 2 and y[5:7] == [info.max] * 2
    if info.bits < 32:  # The reference itself wraps round at the ends of wider types.
        reference = ReferenceEvaluator(model(graph, n=np.int64([8])))
        assert y == reference.run(None, {"x": x})[0].tolist()


def test_reverse_sequence_refuses_a_length_outside_the_time_axis():
    f = interpreted("(float[3, 2] x, int64[2] n) => (float[3, 2] y) { y = ReverseSequence(x, n) }")
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert f(x, [0, 3])[0].tolist() == [[0, 5], [2, 3], [4, 1]]
    for length in (-1, 4):
        with pytest.raises(IndexError):
            f(x, [length, 3])
