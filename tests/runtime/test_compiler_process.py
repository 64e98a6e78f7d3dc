"""Large models are compiled in a child process. Here every program counts as large."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lumora as lm
from lumora.errors import LumoraError
from lumora.graph.node import structure
from lumora.runtime import compiler_process
from lumora.runtime.compiled import dispatcher_of
from lumora.runtime.plan_cache import PlanRequest
from lumora.storage import map_file

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((256, 256), np.float32)
X = RANDOM.standard_normal((3, 256), np.float32)


@pytest.fixture(autouse=True)
def every_program_is_large(monkeypatch, tmp_path):
    monkeypatch.setattr("lumora.runtime.plan_cache.LARGE_MODEL_BYTES", 0)
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def parent_cannot_compile(monkeypatch):
    monkeypatch.delattr(PlanRequest, "compile")


def mapped(path, array):
    path.write_bytes(bytes(64) + array.tobytes())
    return map_file(path)[64:].view(array.dtype).reshape(array.shape)


def test_mapped_weights_a_state_and_a_dynamic_size(tmp_path, parent_cannot_compile):
    weight, total = mapped(tmp_path / "weight", WEIGHT), lm.State(np.ones(256, np.float32))

    def step(x):
        total.value += lm.sum(x @ weight.T, axis=0)
        return total.value

    compiled = lm.compile(step, dynamic={"x": {0: lm.Dim("rows", max=8, buckets=())}})
    compiled(X)
    expected = 1 + (np.concatenate([X, X[:2]]) @ WEIGHT.T).sum(0)
    assert_allclose(compiled(X[:2]), expected, atol=1e-4)


def test_a_path_object_in_sys_path(monkeypatch, tmp_path, parent_cannot_compile):
    monkeypatch.setattr("sys.path", [*sys.path, tmp_path])
    assert_allclose(lm.compile(lambda x: x + 1)(X), X + 1)


def test_the_child_reads_the_weights_that_a_law_depends_on(tmp_path, parent_cannot_compile):
    mask = mapped(tmp_path / "mask", np.tril(np.ones((256, 256), np.float32)))
    compiled = lm.compile(lambda x: mask @ x)
    assert_allclose(compiled(WEIGHT), np.cumsum(WEIGHT, axis=0), atol=1e-4)
    assert compiled.report(WEIGHT).laws


def test_a_long_graph_with_a_scan_is_pickled_whole_but_for_its_mapped_weights(tmp_path):
    weight = mapped(tmp_path / "weight", WEIGHT)

    def function(x):
        for _ in range(1000):
            x = x * x
        return lm.scan(lambda h, row: (weight @ h + row, h), x[0], x)

    graph = dispatcher_of(lm.compile(function, device="reference")).prepare([X], {})[0].graph
    data = compiler_process.pickled(graph)
    assert structure(pickle.loads(data)) == structure(graph)
    assert len(data) < WEIGHT.nbytes


def test_the_parent_compiles_if_the_weights_file_is_gone(tmp_path):
    weight = mapped(tmp_path / "weight", WEIGHT)
    os.remove(tmp_path / "weight")
    assert_allclose(lm.compile(lambda x: x @ weight)(X), X @ WEIGHT, atol=1e-4)


def test_weights_in_memory_are_not_copied_to_a_child(monkeypatch):
    monkeypatch.setattr(compiler_process, "MAX_COPIED_BYTES", WEIGHT.nbytes - 1)
    monkeypatch.delattr(compiler_process, "start_module")
    assert_allclose(lm.compile(lambda x: x @ WEIGHT)(X), X @ WEIGHT, atol=1e-4)


def test_an_error_is_raised_in_the_parent_alone(capfd):
    with pytest.raises(LumoraError, match="memory"):
        lm.compile(lambda x: lm.tanh(x @ x) @ x, memory=1)(WEIGHT)
    assert not capfd.readouterr().err


def test_ctrl_c_reaches_the_child_and_waits_for_it(monkeypatch):
    children = []

    def interrupted(child, job):
        children.append(child)
        raise KeyboardInterrupt

    compiled = lm.compile(lambda x: x + 1)
    lm.capabilities()  # It runs the C compiler, which `communicate` is needed for.
    monkeypatch.setattr(subprocess.Popen, "communicate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        compiled(X)
    children[0].stdin.close()
    assert children[0].returncode is not None
