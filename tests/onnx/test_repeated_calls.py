"""A call that is like an earlier one skips the model's checks, and no other call does."""

import numpy as np
import onnx.parser
import pytest
from numpy.testing import assert_array_equal

import lumora.onnx
from lumora.errors import DTypeError, ShapeError

SUBTRACT = """<ir_version: 10, opset_import: ["": 18]>
subtract (float[n] a, float[n] b) => (float[n] c) { c = Sub(a, b) }"""
RESHAPE = """<ir_version: 10, opset_import: ["": 18]>
reshape (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }"""


def test_inputs_reach_their_places_and_bad_ones_are_refused():
    model = lumora.onnx.load(onnx.parser.parse_model(SUBTRACT), dims={"n": 8})
    for size in (3, 3, 5, 3):
        a, b = np.random.default_rng(size).random((2, size), np.float32)
        results = model(a, b), model(b=b, a=a), model(a, b=b), model({"b": b, "a": a})
        for outputs in (*results, model({"b": b}, a=a), model(a.astype(">f4"), b.tolist())):
            assert_array_equal(outputs["c"], a - b)
        with pytest.raises(DTypeError):
            model(a, b.astype(np.float64))
        with pytest.raises(ShapeError):
            model(a, b[1:])


def test_an_input_that_decides_a_shape_is_read_at_each_call():
    model = lumora.onnx.load(onnx.parser.parse_model(RESHAPE))
    x = np.arange(6, dtype=np.float32)
    for shape in [(2, 3), (3, 2), (2, 3)]:
        assert_array_equal(model(x, np.array(shape))[0], x.reshape(shape))
