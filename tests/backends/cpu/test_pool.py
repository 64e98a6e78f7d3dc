"""The thread pool, on plans with many small tiles."""

import os
from functools import cache
from itertools import groupby, pairwise

import numpy as np
import pytest
from support import plans
from support.kernels import normal
from support.plans import ROWS, WIDTH, A, B

import lumora as lm
from lumora.backends.cpu import backend, launcher
from lumora.backends.cpu.toolchain import Toolchain

every_count = pytest.mark.parametrize("threads", [1, 2, 3, 8])


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    plans.small_tiles(monkeypatch)


@every_count
@pytest.mark.parametrize("program", plans.PROGRAMS)
def test_one_plan_serves_every_length(program, threads):
    function = plans.compiled(program, threads)
    for seed, rows in enumerate([ROWS, 1, 2, 9, 64, 1, 149, 33] * 4):
        plans.check(function, program, rows, seed)


@every_count
def test_a_state_is_read_before_and_after_it_is_written(threads):
    expected = np.zeros((ROWS, WIDTH))
    state = lm.State(expected.astype(np.float32))

    @lm.compile(threads=threads)
    def step(x):
        before = state.value @ A
        state.value = lm.tanh(x @ B + before)
        return before + state.value @ B

    for x in normal(12, ROWS, WIDTH):
        before = expected @ A
        expected = np.tanh(x @ B + before)
        np.testing.assert_allclose(step(x), before + expected @ B, atol=1e-4)


@every_count
def test_a_loop_of_brief_iterations(threads):
    """Some iterations are shared, and the caller runs others alone."""
    xs = np.arange(1000 * 9).reshape(1000, 9) % 13
    function = lm.compile(lambda xs: lm.scan(lambda c, x: (c + x, c), xs[0], xs), threads=threads)
    last, ys = function(xs)
    np.testing.assert_array_equal(last, xs[0] + xs.sum(axis=0))
    np.testing.assert_array_equal(ys, xs[0] + xs.cumsum(axis=0) - xs)


def test_a_bad_index_in_any_share_ends_only_its_call():
    x, rows = normal(ROWS, WIDTH), np.arange(ROWS)
    function = lm.compile(lambda x, rows: (x @ A)[rows] @ B, threads=3)
    for bad in (0, ROWS // 2, ROWS - 1):
        with pytest.raises(IndexError):
            function(x, np.where(rows == bad, ROWS, rows))
        np.testing.assert_allclose(function(x, rows), x @ A @ B, atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_makes_its_own_pool():
    function = plans.compiled(plans.layers, 3)
    plans.check(function, plans.layers, ROWS)
    if not (child := os.fork()):
        try:
            plans.check(function, plans.layers, ROWS, seed=1)
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def assert_each_worker_fills_the_time(spans, threads):
    tracks = {worker: [*own] for worker, own in groupby(spans, lambda span: span.worker)}
    assert [*tracks] == [*range(threads)]
    assert len({(track[0].start, track[-1].end) for track in tracks.values()}) == 1
    for track in tracks.values():
        assert all(a.start <= a.end == b.start for a, b in pairwise(track))


@every_count
def test_a_timeline_has_every_phase_and_every_worker(monkeypatch, threads):
    plans.small_tiles(monkeypatch, split=1024)
    function, x = lm.compile(lambda x: (x.sum(), -x), threads=threads), normal(1 << 14)
    spans = function.timeline(x)
    assert sorted(kernel.phases for kernel in function.report(x).kernels) == [1, 2]
    assert {span.kernel for span in spans if not span.is_waiting} == {0, 1, 2}
    assert_each_worker_fills_the_time(spans, threads)


def test_a_timeline_ends_when_its_buffer_is_full(monkeypatch):
    monkeypatch.setattr(launcher, "MAX_EVENTS", 6)
    function = plans.compiled(plans.nested_scans, 2)
    spans = function.timeline(normal(ROWS, WIDTH))
    assert 3 <= sum(not span.is_waiting for span in spans) <= 6
    assert_each_worker_fills_the_time(spans, 2)
    plans.check(function, plans.nested_scans, ROWS)


def test_a_launch_goes_on_alone_when_memory_runs_out(monkeypatch):
    """To stop in the middle would leave states half written."""
    build, allocation = Toolchain.build, "aligned_alloc(LINE_PAIR, bytes);\n    if (!larger)"

    def without_task_graphs(toolchain, source):
        assert allocation in source or "lumora_pool" not in source
        return build(toolchain, source.replace(allocation, "NULL;\n    if (!larger)"))

    monkeypatch.setattr(Toolchain, "build", without_task_graphs)
    monkeypatch.setattr(backend, "thread_pool", cache(launcher._ThreadPool))
    plans.check(plans.compiled(plans.nested_scans, 2), plans.nested_scans, ROWS)
