"""Bad candidates are dropped, and a search that cannot check says so."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from support.random_graphs import RandomProgram

import lumora as lm
from lumora.backends.cpu import CpuBackend
from lumora.compiler.search import region_tuner

A = np.random.default_rng(0).standard_normal((96, 96), np.float32)
FAULTS = {
    "crashes": "__builtin_trap();",
    "hangs": "for (volatile int spin = 1; spin;) {}",
    "is wrong": "return;",
    "does not compile": "this is not C;",
}


def product(search):
    return lm.compile(lambda a, b: a @ b, search=search, threads=2)


def sabotage(monkeypatch, fault, is_chosen):
    """Start `lumora_tile` with `fault`, in the sources that are chosen."""
    original = CpuBackend.print

    def print_(backend, kernel):
        source = original(backend, kernel)
        brace = source.index("{", source.index("void lumora_tile")) + 1
        return source[:brace] + fault + source[brace:] if is_chosen(source) else source

    monkeypatch.setattr(CpuBackend, "print", print_)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_challenger_is_dropped(clock, monkeypatch, fault):
    good = product(0).report(A, A).kernels[0].source
    sabotage(monkeypatch, FAULTS[fault], lambda source: source != good)
    challenge = region_tuner.RegionTuner.challenge

    def impatient(self, candidates):
        with monkeypatch.context() as patch:
            patch.setattr(region_tuner, "TIMEOUT_SECONDS", 1 if fault == "hangs" else 60)
            patch.setattr(region_tuner, "TIMEOUT_FACTOR", 0)
            times = challenge(self, candidates)
        clock.now += 100 * (np.inf in times)  # One such is enough.
        return times

    monkeypatch.setattr(region_tuner, "MAX_BATCH", 2 if fault == "does not compile" else 1)
    monkeypatch.setattr(region_tuner.RegionTuner, "challenge", impatient)
    compiled = product(10)
    (kernel,) = compiled.report(A, A).kernels
    assert kernel.source == good
    assert kernel.tried[-1] is None
    np.testing.assert_allclose(compiled(A, A), A @ A, atol=1e-4)


def test_a_bad_first_choice_gives_way_to_the_plain_one(clock, monkeypatch):
    monkeypatch.setattr(region_tuner, "descend", lambda space, *_: space({"tile a0": 8}))
    first = product(0).report(A, A).kernels[0].source
    sabotage(monkeypatch, FAULTS["is wrong"], lambda source: source == first)
    compiled = product(1)
    (kernel,) = compiled.report(A, A).kernels
    assert kernel.tried[0] is None
    assert kernel.measured
    np.testing.assert_allclose(compiled(A, A), A @ A, atol=1e-4)


def test_it_warns_if_no_candidate_passes(clock, monkeypatch):
    sabotage(monkeypatch, FAULTS["is wrong"], lambda source: True)
    with pytest.warns(RuntimeWarning, match="1 of 1 kernels run unchecked: no candidate passed"):
        assert not product(3).report(A, A).kernels[0].measured


@pytest.mark.parametrize("python", ["/no/such/python", "false"])
def test_it_warns_if_the_sandbox_cannot_start_and_searches_next_time(clock, monkeypatch, python):
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="measuring process"):
        patch.setattr(sys, "executable", python)
        np.testing.assert_allclose(product(1)(A, A), A @ A, atol=1e-4)
    (kernel,) = product(1).report(A, A).kernels
    assert kernel.measured
    assert None not in kernel.tried


HANGING = """
import sys
import numpy as np, lumora as lm
from lumora.backends.cpu import CpuBackend

original = CpuBackend.print
def hang(backend, kernel):
    source = original(backend, kernel)
    brace = source.index("{", source.index("void lumora_tile")) + 1
    fault = 'extern int puts(const char *), fflush(void *), pause(void);'
    return source[:brace] + fault + 'puts("hung"); fflush(0); for (;;) pause();' + source[brace:]
CpuBackend.print = hang
lm.compile(lambda x: x + 1, search=5, threads=1)(np.ones(4))
"""


def test_a_hung_sandbox_ends_with_its_parent():
    with subprocess.Popen([sys.executable, "-c", HANGING], stdout=subprocess.PIPE) as parent:
        try:
            assert parent.stdout.readline() == b"hung\n"
            (sandbox,) = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
        os.set_blocking(parent.stdout.fileno(), False)
        deadline = time.monotonic() + 30
        # The pipe ends when its last writer, the sandbox, has gone.
        while (rest := parent.stdout.read()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        if rest is None:
            sandbox.kill()
    assert rest == b""


@pytest.mark.filterwarnings("error::RuntimeWarning:lumora.compiler.search.autotune")
@pytest.mark.parametrize("seed", [5, 13])  # Gathers, scatters, a scan, halves, dynamic sizes.
def test_every_region_of_a_random_program_survives_a_search(clock, monkeypatch, seed):
    program = RandomProgram(seed)
    monkeypatch.setattr("lumora.compiler.search.autotune.search_regions", search_each)
    compiled = lm.compile(program, search=1, dynamic=program.dynamic)
    for kernel in compiled.report(program.inputs).kernels:
        assert kernel.measured
        assert None not in kernel.tried
    for result, expected in zip(compiled(program.inputs), program.expected, strict=True):
        expected.assert_matches(result, f"seed {seed}")


@pytest.mark.filterwarnings("error::RuntimeWarning:lumora.compiler.search.autotune")
def test_empty_arrays_survive_a_search(clock, monkeypatch):
    monkeypatch.setattr("lumora.compiler.search.autotune.search_regions", search_each)
    a, b = np.zeros((4, 0), np.float32), np.zeros((0, 4), np.float32)
    results = lm.compile(lambda a, b: (a @ b, b @ a, a + 1), search=1)(a, b)
    for found, expected in zip(results, (a @ b, b @ a, a + 1), strict=True):
        np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


@pytest.mark.filterwarnings("error::RuntimeWarning:lumora.compiler.search.autotune")
def test_an_index_that_random_inputs_put_outside_its_axis_survives_a_search(clock, monkeypatch):
    monkeypatch.setattr("lumora.compiler.search.autotune.search_regions", search_each)
    ids = np.arange(1000, 1096, dtype=np.int32)[::-1].copy()
    compiled = lm.compile(lambda table, ids: lm.take(table, ids - 1000, axis=0), search=1)
    (kernel,) = compiled.report(A, ids).kernels
    assert kernel.measured
    assert None not in kernel.tried
    np.testing.assert_array_equal(compiled(A, ids), A[::-1])


@pytest.mark.filterwarnings("error::RuntimeWarning:lumora.compiler.search.autotune")
@pytest.mark.parametrize("mode", ["set", "add"])
def test_a_scatter_outside_its_axis_on_random_inputs_survives_a_search(mode, clock, monkeypatch):
    monkeypatch.setattr("lumora.compiler.search.autotune.search_regions", search_each)
    ids = np.arange(1000, 1096, dtype=np.int32)[::-1].copy()

    def write(table, ids):
        return getattr(table.at[ids - 1000], mode)(table * 2)

    compiled = lm.compile(write, search=1)
    for kernel in compiled.report(A, ids).kernels:
        assert kernel.measured
        assert None not in kernel.tried
    np.testing.assert_array_equal(compiled(A, ids), 2 * A[::-1] + (A if mode == "add" else 0))


def search_each(candidate, deadline, limits):
    for region in candidate.runs:
        region.search(1.5 - region.spent)
