"""The same programs with other compilers, other instruction sets, and sanitizers."""

import platform
import shutil
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
from support import kernels, plans, schedules
from support.outside import launch_outside

import lumora as lm
from lumora.backends.cpu import CpuBackend, backend

WIDE_FLOATS = [kernels.gated_product, kernels.maths]
WIDE_DOTS = [*kernels.DOTS[:3], kernels.bfloat16_product]
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 compiler")


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"needs {programs}")


@pytest.fixture(autouse=True)
def default_schedules(monkeypatch):
    schedules.force(monkeypatch, lambda space: space({}))


@needs("clang")
def test_clang(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    kernels.check_together(kernels.ALL)


@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize(
    ("level", "cases"), [("8-a", kernels.ALL), ("8.2-a+dotprod", kernels.DOTS)]
)
def test_neon_under_emulation(monkeypatch, tmp_path, level, cases):
    runner = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
    launch_outside(monkeypatch, tmp_path, f"aarch64-linux-gnu-gcc -march=armv{level}", runner)
    assert "NEON" in lm.devices()["cpu"].description
    for case in cases:
        assert ("dot_" in kernels.check(case)) == (case in kernels.DOTS)


@on_x86
@pytest.mark.parametrize("vector_bytes", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_other_vector_widths_on_plain_instructions(monkeypatch, vector_bytes):
    monkeypatch.setenv("CC", "cc -march=x86-64")
    monkeypatch.setattr(backend, "instruction_set", lambda _: ("plain", vector_bytes, 16, ()))
    for case in [*kernels.FLOATS[:2], kernels.maths, kernels.nibbles_by_bytes]:
        assert f"x{vector_bytes // 4} " in kernels.check(case)


@on_x86
@needs("objdump", "clang")
@pytest.mark.parametrize(
    ("compiler", "cases", "instructions"),
    [
        ("cc -march=skylake-avx512", WIDE_FLOATS + WIDE_DOTS, ["zmm", "vpmaddubsw", "vpmaddwd"]),
        ("cc -march=cooperlake", WIDE_DOTS, ["zmm", "vpdpbusd", "vpdpwssd", "vdpbf16ps"]),
        (
            "clang -march=cooperlake",
            WIDE_FLOATS + WIDE_DOTS,
            ["vpdpbusd", "vpdpwssd", "vdpbf16ps", "zmm"],
        ),
        ("cc -march=alderlake", kernels.DOTS[:3], ["{vex} vpdpbusd", "{vex} vpdpwssd"]),
    ],
)
def test_wider_instruction_sets_build(monkeypatch, compiler, cases, instructions):
    """They run only where the host has them. VNNI changes nothing in the float kernels."""
    built = []
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(
        CpuBackend,
        "load",
        lambda _, plan, binaries, *a, **k: built.extend(binaries) or Mock(),
    )
    for case in cases:
        function, arguments, _ = case()
        lm.compile(lambda *arguments, function=function: function(*arguments)).prepare(*arguments)
    machine_code = subprocess.run(["objdump", "-d", *built], capture_output=True, text=True).stdout
    assert [name for name in instructions if name not in machine_code] == []


def test_no_access_strays_from_its_buffer(monkeypatch, tmp_path):
    launch_outside(monkeypatch, tmp_path, "cc -Og -fsanitize=address")
    for case in [*kernels.FLOATS[:3], kernels.nibbles_by_bytes]:
        kernels.check(case)


@pytest.fixture
def thread_sanitizer(monkeypatch, tmp_path):
    # ThreadSanitizer cannot place its memory under some kernels' address randomisation.
    launch_outside(monkeypatch, tmp_path, "cc -Og -fsanitize=thread", ["setarch", "-R"])


@pytest.mark.parametrize("threads", [2, 8])
def test_the_pool_has_no_data_race(thread_sanitizer, threads):
    weight, x = kernels.normal(200, 200) / 15, kernels.normal(200, 200)

    def repeat(x):
        return lm.scan(lambda x, _: (x.mT @ weight, None), x, length=6)[0]

    expected = x.astype(float)
    for _ in range(6):
        expected = expected.T @ weight
    np.testing.assert_allclose(lm.compile(repeat, threads=threads)(x), expected, atol=1e-5)


@pytest.mark.parametrize("threads", [3, 8])
def test_waits_leave_no_data_race(thread_sanitizer, monkeypatch, threads):
    plans.small_tiles(monkeypatch)
    for program in plans.PROGRAMS:
        function = plans.compiled(program, threads)
        for rows in (plans.ROWS, 1, 37):
            plans.check(function, program, rows)


@pytest.mark.parametrize("is_banded", [False, True])
def test_a_removed_wait_is_noticed(thread_sanitizer, monkeypatch, is_banded):
    def weaken(run):
        return run._replace(waits=[wait for wait in run.waits if bool(wait.width) != is_banded])

    plans.small_tiles(monkeypatch)
    plans.change_plans(monkeypatch, weaken)
    function = plans.compiled(plans.neighbours, 8)

    def call_often():
        for seed in range(10):  # Workers may happen to meet in the right order.
            plans.check(function, plans.neighbours, plans.ROWS, seed)

    with pytest.raises(AssertionError, match=r"data race|Not equal to tolerance"):
        call_often()
