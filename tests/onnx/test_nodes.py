"""ONNX's own node tests. `benchmarks/onnx_nodes.py` runs all of them on any device."""

import random
import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from onnx import helper
from onnx.backend import base

from lumora.onnx import Backend
from lumora.onnx.operators import support

NODES = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/onnx_nodes.py"))

# The cases that docs/onnx.md says are refused. Refusing any other is a failure.
REFUSED = re.compile(
    r"""test_(
        image_decoder
        | equal_string | regex_full_match | string_ | strnormalizer  # Strings.
        | ai_onnx_ml | adagrad | adam | (nesterov_)?momentum  # Other domains.
        | scan9 | scan_sum$ | scatter_with(out)?_axis | upsample  # Opsets before 11.
        | dequantizepacked
        | averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True
    )""",
    re.VERBOSE,
)
# ONNX gives these cases' expected values to four or five digits, so only its tolerance applies.
ROUNDED = re.compile(r"test_(roialign|gridsample_bicubic|averagepool_2d_ceil_last_window)")
# Each case is a short computation, in which both sides round a few times. The largest difference is
# 8 ulps of the largest result, where ONNX's own tolerance would allow 8,000 in float32.
MAX_ULPS = 16


@pytest.fixture(scope="module")
def cases():
    return NODES["cases"]()


def check_within_ulps(case, device):
    for found, expected in NODES["check"](case, device):
        if np.asarray(expected).dtype in (np.float32, np.float64) and not ROUNDED.match(case.name):
            largest = np.abs(expected, where=np.isfinite(expected), out=np.zeros_like(expected))
            tolerance = MAX_ULPS * np.finfo(expected.dtype).eps * largest.max(initial=0)
            np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def test_every_operator_passes_unless_its_refusal_is_documented(cases):
    """An `_expanded` case repeats another, with the operator's definition written out."""
    chosen = [case for case in cases if "_expanded" not in case.name]
    passed, refused, wrong = NODES["outcomes"](chosen, "reference", check_within_ulps)
    assert wrong == {}
    documented = {case.name for case in chosen if REFUSED.match(case.name)}
    assert {name for names in refused.values() for name in names} == documented
    assert passed > 1000


@pytest.mark.parametrize(("target", "count"), [("reference", 50), ("cpu", 5)])
def test_a_sample_passes(cases, target, count):
    """On the interpreter it takes the cases that the test above leaves out."""
    supported = [case for case in cases if not REFUSED.match(case.name)]
    if target == "reference":
        supported = [case for case in supported if "_expanded" in case.name]
    sample = random.Random(count).sample(supported, count)
    assert NODES["outcomes"](sample, target, check_within_ulps) == (count, {}, {})


def test_the_list_of_operators_tells_the_three_kinds_apart():
    kinds = [support()[name] for name in ("Conv", "Attention", "ImageDecoder")]
    assert kinds == ["translated", "expanded", "refused"]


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
    assert not Backend.is_compatible(by_name["test_string_concat"].model)
    assert not Backend.is_compatible(by_name["test_upsample_nearest"].model)
    case = by_name["test_matmulinteger"]  # It declares opset 10.
    ((inputs, expected),) = case.data_sets
    np.testing.assert_array_equal(Backend.run_model(case.model, inputs, "reference"), expected)
