"""The cache, the toolchain and the environment. Most of these need a process of their own."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.files import alter

import lumora as lm
from lumora.backends.cpu import machine
from lumora.compiler.pipeline import Pipeline
from lumora.runtime.plan_cache import CachedPlan
from lumora.storage import cache_folder, code_version

X = np.full(5, 11, np.float32)
SCRIPT = """
import sys
import numpy as np, lumora as lm
weighted = lm.compile(lambda x: lm.sum(x * lm.exp(x - lm.max(x))), device=sys.argv[1])
print(float(weighted(np.full(5, 11, np.float32))))
slow = "lumora.compiler.algebra.saturate", "filelock", "lumora.compiler.lowering.lower"
print(*[x.split(".")[-1] for x in slow if x in sys.modules])
"""
COLD, WARM = "55.0\nsaturate filelock lower\n", "55.0\n\n"


def start(cache, device="cpu"):
    environment = os.environ | {"LUMORA_CACHE": str(cache)}
    command = [sys.executable, "-c", SCRIPT, device]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def run(cache, device="cpu"):
    return start(cache, device).communicate()[0]


def weighted(x):
    """The same graph as the script's."""
    return lm.sum(x * lm.exp(x - lm.max(x)))


def total(**options):
    return float(lm.compile(weighted, **options)(X))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A cache, on a path with spaces, that two processes filled at once."""
    cache = tmp_path_factory.mktemp("a cache's folder")
    outputs = [process.communicate()[0] for process in [start(cache), start(cache)]]
    assert COLD in outputs
    assert set(outputs) <= {COLD, WARM}
    return cache


@pytest.fixture
def cache(filled, tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "my cache"))
    return shutil.copytree(filled, tmp_path / "my cache")


@pytest.fixture
def compiles(monkeypatch):
    """Grows whenever a plan is made rather than found."""
    calls, compile_graph = [], Pipeline.compile

    def counted(*args):
        calls.append(args)
        return compile_graph(*args)

    monkeypatch.setattr(Pipeline, "compile", counted)
    return calls


def test_a_warm_start_neither_rewrites_nor_lowers(cache):
    assert run(cache) == WARM


def test_files_that_are_cut_short_are_rebuilt(cache):
    for path in cache.glob("*/*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert run(cache) == COLD


def test_cuda_builds_at_once_and_again_after_damage(tmp_path, cuda):
    """The cache starts with what all programs share, such as the emulator's slow build."""
    lm.compile(lambda x: x + 1, device=cuda)(X)
    cache = tmp_path / "a cache's folder"
    (cache / "kernels").mkdir(parents=True)
    for path in (cache_folder() / "kernels").iterdir():
        (cache / "kernels" / path.name).symlink_to(path)
    outputs = [process.communicate()[0] for process in [start(cache, cuda), start(cache, cuda)]]
    built = [path for path in cache.glob("*/*") if not path.is_symlink()]
    assert {"kernels", "plans"} <= {path.parent.name for path in built}
    for path in built:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert [text.split()[0] for text in [*outputs, run(cache, cuda)]] == ["55.0"] * 3


def without_steps(content):
    plan = CachedPlan(*content[1]).executable[0]
    assert plan[0]
    plan[0].clear()
    return content


@pytest.mark.parametrize("damage", [without_steps, lambda _: {}, lambda _: 7, lambda c: c[1]])
def test_a_damaged_plan_that_is_valid_json_is_rebuilt(cache, compiles, damage):
    (plan,) = cache.glob("plans/*.json")
    plan.write_text(json.dumps(damage(json.loads(plan.read_text()))))
    assert (total(), total(), len(compiles)) == (55, 55, 1)


def test_a_change_to_the_shared_printer_is_a_miss(cache, compiles, monkeypatch):
    assert code_version("backends/printing.py") != code_version()
    monkeypatch.setattr(
        "lumora.runtime.plan_cache.code_version",
        lambda *names: code_version(*(x for x in names if x != "backends/printing.py")),
    )
    assert (total(), len(compiles)) == (55, 1)


def test_another_compiler_rule_processor_or_thread_count_is_a_miss(cache, compiles, monkeypatch):
    assert (total(), len(compiles)) == (55, 0)
    assert (total(threads=67), len(compiles)) == (55, 1)
    version = code_version
    monkeypatch.setattr(
        "lumora.compiler.backend.code_version",
        lambda *names: (version(*names), "compiler/algebra" in names),
    )
    assert (total(), len(compiles)) == (55, 2)
    monkeypatch.setenv("CC", f"{os.environ.get('CC') or 'cc'} -DANOTHER_COMPILER")
    assert (total(), len(compiles)) == (55, 3)
    monkeypatch.setattr(machine, "processor_name", lambda: "another processor")
    assert (total(), len(compiles)) == (55, 4)


def test_weights_are_no_part_of_a_plan(cache, compiles):
    for weight in (X + 1, X + 2):
        assert_array_equal(lm.compile(lambda x, w=weight: x * w)(X), X * weight)
    assert len(compiles) == 1


def test_no_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(lm.LumoraError, match=r"no C compiler.*apt install gcc"):
        total()


def test_a_read_only_cache_serves_what_it_has_and_names_the_cause(cache, monkeypatch):
    def refuse(*args, **kwargs):  # Permissions would not stop root.
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "touch", refuse)
    assert total() == 55
    with pytest.raises(lm.LumoraError, match=r"Read-only file system.*set LUMORA_CACHE"):
        lm.compile(lambda x: x - 1)(X)


def test_a_cache_that_is_no_folder_names_the_cause(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "file"))
    with pytest.raises(lm.LumoraError, match="set LUMORA_CACHE to a writable folder"):
        total()


@pytest.mark.parametrize("level", range(4))
def test_debug_levels_print_the_stages(cache, monkeypatch, capsys, level):
    shutil.rmtree(cache / "plans")
    monkeypatch.setenv("LUMORA_DEBUG", str(level))
    total()
    out, err = capsys.readouterr()
    shown = [f"== {stage}\n" in err for stage in ("graph", "plan", "loops", "source")]
    assert shown == [level >= 1, level >= 1, level >= 2, level >= 3]
    assert not out


def test_the_environment_sets_the_default_search(cache, monkeypatch):
    def searched(**options):
        return lm.compile(weighted, **options).report(X).search_seconds

    monkeypatch.setenv("LUMORA_SEARCH", "soon")
    with pytest.raises(lm.LumoraError, match="LUMORA_SEARCH must be a number"):
        searched()
    monkeypatch.setenv("LUMORA_SEARCH", "0.1")
    assert searched(search=0) == 0
    assert searched() == 0.1


def test_a_kernel_with_an_altered_byte_is_rebuilt(cache):
    kernels = {path: path.read_bytes() for path in cache.glob("kernels/*.so")}
    for path in kernels:
        alter(path)
    assert run(cache) == WARM
    assert kernels
    assert {path: path.read_bytes() for path in kernels} == kernels
