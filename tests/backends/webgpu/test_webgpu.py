"""What WebGPU asks for beyond the conformance suite: an adapter's limits and missing features."""

import numpy as np
import pytest
from support import kernels, schedules
from support.kernels import normal
from wgpu.backends import wgpu_native

import lumora as lm
from lumora.backends.webgpu.adapter import open_adapter


@pytest.fixture
def small_limits(monkeypatch):
    adapter = open_adapter()
    monkeypatch.setattr(
        adapter, "dialect", adapter.dialect._replace(binding_bytes=1 << 14, bindings=12)
    )
    monkeypatch.setattr(adapter, "fingerprint", "small limits")


def test_arrays_are_split_across_bindings(small_limits):
    table, rows = normal(300, 40), np.array([299, 0, 103, 102] * 30)
    compiled = lm.compile(lambda i: lm.asarray(table)[i] * 2, device="webgpu")
    np.testing.assert_array_equal(compiled(rows), table[rows] * 2)
    assert compiled.report(rows).kernels[0].source.count("var<storage, read> ") == 1 + 3
    with pytest.raises(lm.LumoraError, match="more than the 12 bindings"):
        lm.compile(lm.negative, device="webgpu")(normal(300, 300))


def test_more_operands_than_bindings(small_limits):
    arrays = [normal(20, 7)[i] for i in range(20)]
    compiled = lm.compile(lambda xs: lm.stack(xs).max(axis=0), device="webgpu")
    np.testing.assert_array_equal(compiled(arrays), np.max(arrays, axis=0))


def test_no_two_writable_bindings_overlap(monkeypatch):
    """The specification forbids it, though wgpu does not check."""
    adapter, groups = open_adapter(), []
    bind = adapter.bind_group
    monkeypatch.setattr(adapter, "bind_group", lambda *args: groups.append(args[1]) or bind(*args))
    total = lm.State(np.zeros(5, np.float32))

    def step(x, same):
        total.value = total.value + x
        return lm.scan(lambda carry, _: (carry * same + carry.sum(), None), x, length=2)[0]

    compiled, x = lm.compile(step, device="webgpu"), np.arange(5, dtype=np.float32)
    x_there = lm.compile(lambda x: x + 0, device="webgpu")(x)
    for _ in range(2):
        once = x * x + x.sum()
        np.testing.assert_array_equal(compiled(x_there, x_there), once * x + once.sum())
    np.testing.assert_array_equal(total.value, 2 * x)
    assert groups
    for ranges in groups:
        words = [(id(buffer), i) for buffer, at, size in ranges for i in range(at, at + size, 4)]
        assert len(set(words)) == len(words)


@pytest.mark.slow
def test_a_weight_larger_than_a_real_binding():
    table = np.zeros((40_000, 1024), np.float32)
    table[[0, 32_768, -1]] = normal(3, 1024)
    found = lm.compile(lambda x: table @ x, device="webgpu")(table[-1])
    np.testing.assert_allclose(found, table @ table[-1], rtol=1e-4)


def test_with_only_what_metal_offers(monkeypatch):
    monkeypatch.setenv("LUMORA_WEBGPU_WITHOUT", "shader-f64,subgroup")
    for case in (kernels.masked_attention, kernels.maths):
        assert "subgroup" not in kernels.check(case, device="webgpu")
    scaled = lm.compile(lambda x, by: x * by, device="webgpu")
    for by in (0.1, -3e38, 1e39, 1 + 2**-24, 1 + 3 * 2**-24, 1e-60, float("nan")):
        with np.errstate(over="ignore"):
            np.testing.assert_array_equal(scaled(np.ones(1, "f"), by), np.float32([by]))
    with pytest.raises(lm.LumoraError, match="cannot compute in float64: cast to float32"):
        scaled(np.ones(1), 0.5)


def test_a_pass_is_one_submission(monkeypatch):
    def repeated(x):
        return lm.scan(lambda x, _: (lm.flip(x) @ np.eye(4, dtype="f"), None), x, length=5)[0]

    compiled, events = lm.compile(repeated, device="webgpu"), []
    compiled.prepare(normal(4, 4))

    def note(kind, name):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *args: (events.append(name), method(*args))[1])

    note(wgpu_native.GPUQueue, "submit")
    note(wgpu_native.GPUComputePassEncoder, "dispatch_workgroups")
    result = compiled(normal(4, 4))
    assert events.index("submit") == events.count("dispatch_workgroups") >= 5
    np.testing.assert_array_equal(result, np.flip(normal(4, 4)))


def test_a_loop_that_the_driver_cuts_short_is_no_wrong_answer(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({}))
    count = lm.compile(lambda i: lm.zeros(2, dtype=lm.int32).at[i].add(1), device="webgpu")
    try:
        assert count(np.arange(100_000) % 2).tolist() == [50_000] * 2
    except lm.LumoraError as error:
        assert "ends loops after 65,535 iterations" in str(error)


def test_the_search_times_candidates():
    compiled, a = lm.compile(lm.matmul, device="webgpu", search=1), normal(96, 96)
    np.testing.assert_allclose(compiled(a, a), a @ a, atol=1e-4)
    assert compiled.report(a, a).kernels[0].measured
