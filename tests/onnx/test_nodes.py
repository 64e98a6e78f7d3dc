"""ONNX's own node tests. `benchmarks/onnx_nodes.py` runs all of them on any device."""

import random
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx.backend import base

from lumora.onnx import Backend
from lumora.onnx.operators import support

NODES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/onnx_nodes.py"))


@pytest.fixture(scope="module")
def cases():
    return NODES["cases"]()


@pytest.mark.parametrize(("target", "count"), [("reference", 200), ("cpu", 5)])
def test_a_sample_passes_or_is_refused(cases, target, count):
    passed, _, wrong = NODES["outcomes"](random.Random(count).sample(cases, count), target)
    assert wrong == {}
    assert passed >= 0.8 * count


def test_the_list_of_operators_tells_the_three_kinds_apart():
    kinds = [support()[name] for name in ("Conv", "Attention", "Bernoulli", "NonZero")]
    assert kinds == ["translated", "expanded", "refused", "refused"]


def test_the_back_end_runs_a_node_in_the_opset_asked_for():
    assert issubclass(Backend, base.Backend)
    x, node = np.zeros((1, 2, 2), np.float32), helper.make_node("Softmax", ["x"], ["y"])
    for opset, share in ((11, 0.25), (13, 0.5)):
        (y,) = Backend.run_node(node, [x], "reference", opset_version=opset)
        assert isinstance(y, np.ndarray)
        np.testing.assert_array_equal(y, np.full_like(x, share))


def test_the_back_end_knows_its_devices_and_its_limits(cases):
    assert Backend.supports_device("CPU")
    assert not Backend.supports_device("TPU")
    by_name = {case.name: case for case in cases}
    assert not Backend.is_compatible(by_name["test_nonzero_example"].model)
    assert not Backend.is_compatible(by_name["test_upsample_nearest"].model)
    case = by_name["test_matmulinteger"]  # It bears opset 10.
    ((inputs, expected),) = case.data_sets
    np.testing.assert_array_equal(Backend.run_model(case.model, inputs, "reference"), expected)
