"""Many kernels share a run of the C compiler, and each is still cached by its own source."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import lumora as lm
from lumora.backends.cpu.batches import BackgroundBuilder, build_kernels
from lumora.backends.cpu.toolchain import Toolchain, toolchain


def kernel(number, lanes=4):
    headers = f'#include "scalar.h"\n#define N {lanes}\n#include "lanes.h"\n'
    return f"{headers}i64 lumora_count(void) {{ return ((i32x{lanes}){{{number}}})[0]; }}\n"


def build(sources, workers=1):
    """What each kernel returns."""
    built = build_kernels(toolchain(), sources, workers)
    return [ctypes.CDLL(str(x.library))[x.symbol("lumora_count")]() for x in built]


@pytest.fixture
def runs(monkeypatch, tmp_path):
    """The files that the compiler is given, with an empty cache."""
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path))
    given, original = [], Toolchain.build
    monkeypatch.setattr(Toolchain, "build", lambda self, x: given.append(x) or original(self, x))
    return given


def test_each_core_runs_the_compiler_once(runs):
    sources = [kernel(i, lanes) for i, lanes in enumerate([4, 8, 4, 8, 1, 4])]
    assert build([*sources, sources[0]], workers=2) == [0, 1, 2, 3, 4, 5, 0]
    assert len(runs) == 2


def test_a_kernel_is_found_again_in_other_company(runs):
    build([kernel(1), kernel(2)])
    assert build([kernel(3), kernel(2)]) == [3, 2]
    assert [text.count("lumora_count(") for text in runs] == [2, 1]


def test_a_bad_kernel_fails_alone(runs):
    with pytest.raises(lm.LumoraError, match="undeclared"):
        build([kernel("undeclared"), kernel(1), kernel(2)])
    runs.clear()
    assert build([kernel(1), kernel(2)]) == [1, 2]
    assert not runs


def test_a_kernels_own_macro_reaches_no_other(runs):
    defines = kernel("VALUE").replace("i64 lumora", "#define VALUE 7\n/* Longer. */\ni64 lumora")
    tests = kernel("\n#ifdef VALUE\n1\n#else\n0\n#endif\n")
    assert build([defines + " " * 100, tests]) == [7, 0]


def test_kernels_whose_helpers_share_a_name_are_built_apart(runs):
    helper = "static int helper(void) {{ return {}; }}\ni64 lumora"
    sources = [kernel("helper()").replace("i64 lumora", helper.format(i)) for i in (5, 6)]
    assert build(sources) == [5, 6]


def test_a_library_that_was_evicted_is_built_again(runs, tmp_path):
    build([kernel(1), kernel(2)])
    (library,) = tmp_path.glob("kernels/*.so")
    library.unlink()
    assert build([kernel(2)]) == [2]
    assert len(runs) == 2


def test_builds_that_overlap_are_all_right(runs):
    numbers = [[1, 2, 3], [2, 3, 4], [1, 2, 3]]
    with ThreadPoolExecutor(3) as pool:
        assert [*pool.map(lambda xs: build([*map(kernel, xs)]), numbers)] == numbers


def test_what_was_built_in_the_background_is_not_built_again(runs):
    builder = BackgroundBuilder(toolchain())
    builder.add([kernel(1), kernel("undeclared")])
    while not any("undeclared" in source for source in runs):
        time.sleep(0.001)
    builder.finish([], workers=1)
    runs.clear()
    assert build([kernel(1)]) == [1]
    assert not runs


def test_a_compiler_that_is_interrupted_is_not_started_again(runs, monkeypatch, tmp_path):
    interrupted = tmp_path / "cc"
    interrupted.write_text('#!/bin/sh\ncase "$*" in *-dM*) exec cc "$@";; esac\nkill -INT $$\n')
    interrupted.chmod(0o755)
    monkeypatch.setenv("CC", str(interrupted))
    with pytest.raises(KeyboardInterrupt):
        build([kernel(1), kernel(2)])
    assert len(runs) == 1
