import numpy as np
import pytest
from support.onnx_text import interpreted, model, normal

import lumora as lm
from lumora.formats.archive import Port

WEIGHT = normal(4, 3)
TWO = "(float[n, t, 4] x, float[n, 1, 1] s) => (y, z) { y = MatMul(x, w) z = Mul(x, s) }"


@pytest.fixture
def again(tmp_path):
    def run(source, *args, **kwargs):
        lm.export(source, tmp_path / "m.lumora", *args, **kwargs)
        return lm.load(tmp_path / "m.lumora", device="reference")

    return run


def test_names_and_bounds_are_kept(again):
    loaded = again(interpreted(TWO, dims={"t": 7}, w=WEIGHT), batch="n")
    assert (loaded.batch, loaded.dims["n"].max, loaded.dims["t"].max) == ("n", 64, 7)
    assert loaded.outputs["y"] == Port(lm.float32, ("n", "t", 3))
    for rows, length in ((1, 1), (20, 7)):
        found = loaded(x := normal(rows, length, 4), s=(s := normal(rows, 1, 1)))
        np.testing.assert_allclose(found["y"], x @ WEIGHT, atol=1e-5)
        np.testing.assert_array_equal(found["z"], x * s)


# How PyTorch's two exporters write `x[arange(n)[:, None], arange(t)]`, as Transformers' masks do.
GRID = """(float[n, t] x) => (y) {
    size = Shape(x)  n = Gather(size, zero)  t = Gather(size, one)
    rows = Range(zero, n, one)  row = Unsqueeze(rows, last)  column = Range(zero, t, one)  %s
}"""
FLAT = "start = Mul(row, t)  at = Add(start, column)  all = Reshape(x, last)  y = Gather(all, at)"
PAIRS = """a = Expand(row, size)  b = Expand(column, size)  c = Unsqueeze(a, last)
    d = Unsqueeze(b, last)  at = Concat<axis = -1>(c, d)  y = GatherND(x, at)"""


@pytest.mark.parametrize(
    ("steps", "most", "buckets"), [(FLAT, 64, (1, 16)), (PAIRS, 64, (1, 16)), (FLAT, 17, ())]
)
def test_each_row_may_gather_from_itself(again, steps, most, buckets):
    """Folding hides the rows in a bucket of exactly 17, so that model is traced once for all."""
    source = interpreted(GRID % steps, zero=np.int64(0), one=np.int64(1), last=np.int64([-1]))
    loaded = again(source, batch="n", dims={"n": most, "t": 4})
    assert (loaded.batch, loaded.dims["n"].buckets) == ("n", buckets)
    np.testing.assert_array_equal(loaded(x := normal(17, 3))["y"], x)


def test_a_loop_may_end_early_unless_the_rows_decide_when(again):
    graph = """(float[n, 4] x, float limit) => (y) {
        y = Loop(most, yes, x) <body = step (int64 i, bool runs, float[n, 4] a) => (more, b) {
            b = Add(a, a)  count = Cast<to = 1>(i)  top = ReduceMax<keepdims = 0>(a)
            more = Less(%s, limit)
        }>
    }"""
    constants = {"most": np.int64(50), "yes": np.True_}
    loaded = again(interpreted(graph % "count", **constants), batch="n")
    assert loaded.batch == "n"
    np.testing.assert_array_equal(loaded(x := normal(3, 4), np.float32(2))["y"], x * 8)
    with pytest.raises(lm.LumoraError, match="a reduce runs across them"):
        again(interpreted(graph % "top", **constants), batch="n")


def test_rows_that_meet_are_refused_with_the_name_of_the_node(again):
    proto = model("(float[n, 4] x) => (y) { t = Relu(x) u = Softmax<axis = 0>(t) y = Neg(u) }")
    proto.graph.node[1].name = "scores"
    with pytest.raises(lm.LumoraError, match=r"runs across them \(Softmax 'scores'\)"):
        again(lm.onnx.load(proto), batch="n")


def test_an_example_fixes_the_sizes_that_have_no_bound(again):
    loaded = again(interpreted(TWO, w=WEIGHT), normal(2, 5, 4), normal(2, 1, 1), dims={"n": 3})
    assert loaded.inputs["x"] == Port(lm.float32, ("n", 5, 4))


def test_sizes_with_odd_names_or_none_stay_apart(again):
    proto = model("(float[?, a, b] x) => (y) { y = Neg(x) }")
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    dims[1].dim_param, dims[2].dim_param = "past + 1", "past_1"
    loaded = again(lm.onnx.load(proto), dims={"x:0": 2, "past + 1": 3, "past_1": 4})
    assert loaded.inputs["x"].shape == ("x_0", "past_1_", "past_1")
    np.testing.assert_array_equal(loaded(x := normal(2, 3, 4))["y"], -x)


@pytest.mark.parametrize(
    ("graph", "settings", "message"),
    [
        (TWO, {"batch": "n"}, "a bound for the dynamic sizes t: .* --dim t=128"),
        (TWO, {"dims": {"q": 3}}, "no dynamic size 'q'"),
        (TWO, {"batch": True}, "give the name of a size"),
        ("(float[2] x) => (y) { y = Neg(x) }", {"batch": "n"}, "has an open axis 0"),
        ("(float[6] x, int64[2] s) => (y) { y = Unsqueeze(x, s) }", {}, "the values in s"),
        ("(seq(float[2]) x) => (y) { y = SequenceLength(x) }", {}, "cannot export the input 'x'"),
    ],
)
def test_what_cannot_be_exported_is_named(again, graph, settings, message):
    with pytest.raises(lm.LumoraError, match=message):
        again(interpreted(graph, w=WEIGHT), **settings)


def test_axes_that_must_be_equal_share_a_bound(tmp_path):
    f = interpreted("""(float[a, b] x, float[c, d] mask, float[e] other) => (y, z)
        { y = Mul(x, mask) z = Neg(other) }""")
    with pytest.raises(lm.LumoraError, match="dynamic sizes b, e: give"):
        lm.export(f, tmp_path / "f.lumora", dims={"a": 4})
    lm.export(f, tmp_path / "f.lumora", dims={"a": 4, "d": 9, "e": 5})
    loaded, x = lm.load(tmp_path / "f.lumora", device="reference"), normal(3, 7)
    assert set(loaded.dims) == {"a", "d", "e"}
    np.testing.assert_array_equal(loaded(x, x, normal(2))["y"], x * x)
