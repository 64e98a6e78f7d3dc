import numpy as np
import pytest
from support.onnx_text import interpreted, model, normal

import lumora as lm
from lumora.archive import Port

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
        (TWO, {"batch": "n"}, "a bound for the open sizes t: .* --dim t=128"),
        (TWO, {"dims": {"q": 3}}, "no open size 'q'"),
        (TWO, {"batch": True}, "give the name of a size"),
        ("(float[2] x) => (y) { y = Neg(x) }", {"batch": "n"}, "has an open axis 0"),
        ("(float[6] x, int64[2] s) => (y) { y = Reshape(x, s) }", {}, "the values in s"),
        ("(seq(float[2]) x) => (y) { y = SequenceLength(x) }", {}, "cannot take 'x'"),
    ],
)
def test_what_cannot_be_exported_is_named(again, graph, settings, message):
    with pytest.raises(lm.LumoraError, match=message):
        again(interpreted(graph, w=WEIGHT), **settings)
