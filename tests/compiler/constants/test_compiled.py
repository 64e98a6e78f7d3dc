"""Folding changes nothing that a compiled function promises."""

import inspect

import numpy as np
import pytest

import lumora as lm


def test_a_folded_layer_runs_at_any_batch_and_reports_its_lines(normal):
    weight, mean, variance = normal(7, 5), normal(5), normal(5) ** 2 + 0.1
    first = inspect.currentframe().f_lineno

    @lm.compile(dynamic={"x": {0: lm.Dim("rows", max=8, buckets=())}})
    def layer(x):
        total = x @ weight
        return lm.batch_norm(total, mean, variance, eps=0.0)

    for x in (normal(3, 7), normal(8, 7)):
        expected = (x @ weight - mean) / np.sqrt(variance)
        np.testing.assert_allclose(layer(x), expected, rtol=1e-5, atol=1e-5)
    report = layer.report(x)
    assert not report.graph.leaves("sqrt")
    (kernel,) = report.kernels
    assert {f"test_compiled.py:{first + 4}", f"test_compiled.py:{first + 5}"} <= {*kernel.lines}


@pytest.mark.parametrize("size", [4, 1 << 17])
def test_weights_are_read_when_compiled_and_states_at_each_call(size):
    weight, state = np.ones(size, np.float32), lm.State(np.ones(size, np.float32))

    def function(x):
        return x + lm.asarray(weight) * 2 + state.value * 10

    x, first, second = np.zeros(size, np.float32), lm.compile(function), lm.compile(function)
    first.prepare(x)
    weight[:], state.value = 3, np.full(size, 2, np.float32)
    assert (np.asarray(first(x)) == 22).all()
    assert (np.asarray(second(x)) == 26).all()


def test_a_bad_index_into_a_table_fails_each_call_and_changes_no_state():
    table, state = np.float32([1, 2, 3]), lm.State(np.zeros(2, np.float32))

    @lm.compile
    def function(x):
        state.value = x + lm.exp(lm.asarray(table)[lm.asarray([0, 1]) * 3])

    function.prepare(np.ones(2, np.float32))
    for _ in range(2):
        with pytest.raises(IndexError, match=r"test_compiled\.py"):
            function(np.ones(2, np.float32))
    assert not np.asarray(state.value).any()


def test_a_built_folder_stores_the_folded_weight(tmp_path, normal):
    x, weight, scale = normal(3, 7), normal(7, 1), normal(1)
    lm.export(lm.compile(lambda x: x @ weight * scale), tmp_path / "layer.lumora", x)
    lm.built.build(tmp_path / "layer.lumora", tmp_path / "layer")
    assert (weight * scale).tobytes() in (tmp_path / "layer/weights.bin").read_bytes()
    result = lm.built.load(tmp_path / "layer")(x)
    np.testing.assert_allclose(result, x @ weight * scale, rtol=1e-5, atol=1e-6)
