"""The GPU check goes on after a failure, a crash or a hang, names each, and ends on time."""

import json
import os
import sys
import time
import tomllib
import zipfile
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[3]
CHECK = ROOT / ".ci/gpu_check"

TESTS = """
import os, time, pytest

def test_fails(): assert 1 + 1 == 3
def test_crashes(): os.abort()
def test_hangs(): time.sleep(600)
def test_faults(): os.environ["HAS_FAULTED"] = "1"
def test_skips(): pytest.skip("for a reason")
def test_passes(): assert "HAS_FAULTED" not in os.environ
"""
# The real plug-in, on those tests, with a device that the tests can break.
PYTEST_WORKER = """
import os, resource, sys, pytest, worker

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
worker.has_faulted = lambda device: "HAS_FAULTED" in os.environ
os.chdir(sys.argv[1])
runner = worker.TestRunner(worker.Connection(int(sys.argv[2])), "", "A machine")
pytest.main(["--assert=plain"], plugins=[runner])
"""
SLOW_WORKER = """
import os, sys, time
from multiprocessing.connection import Connection

pipe = Connection(int(sys.argv[1]))
pipe.send({"machine": "A machine", "jobs": ["quick", "slow", "last"]})
while name := pipe.recv():
    time.sleep(600 * (name == "slow" and "IS_SLOW" in os.environ))
    pipe.send({"outcome": "passed"})
"""


@pytest.fixture
def check(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(CHECK)
    results = import_module("results").Results(tmp_path / "results", time.monotonic())
    paths = os.pathsep.join(map(str, [CHECK, ROOT / "src"]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def suite(*program, job_seconds=600, name="tests"):
        command = [sys.executable, "-c", *map(str, program)]
        return import_module("supervisor").Suite(name, command, environment, results, job_seconds)

    def read(name):
        return (results.folder / name).read_text()

    def run(*suites, workers=1, seconds=600):
        import_module("supervisor").run_together(suites, workers, time.monotonic() + seconds)

    return SimpleNamespace(
        suite=suite, run=run, read=read, results=results, environment=environment
    )


def test_every_kind_of_failure_is_named_and_the_rest_still_run(check, tmp_path):
    (tmp_path / "test_all.py").write_text(TESTS)
    (tmp_path / "test_broken.py").write_text("import an_absent_package")
    check.run(check.suite(PYTEST_WORKER, tmp_path, job_seconds=3))
    saved = map(json.loads, check.read("tests.jsonl").splitlines())
    assert {row["name"].removeprefix("test_all.py::"): row["outcome"] for row in saved} == {
        "test_broken.py": "failed",
        "test_fails": "failed",
        "test_crashes": "crashed",
        "test_hangs": "hung",
        "test_faults": "failed",
        "test_skips": "skipped",
        "test_passes": "passed",
    }
    summary, failures = check.read("summary.txt"), check.read("failures.txt")
    assert "FAILED test_all.py::test_fails" in summary and "an_absent_package" in summary
    assert "CRASHED test_all.py::test_crashes" in summary
    assert "line 6 in test_hangs" in failures
    assert not check.results.is_success()


def test_what_time_cuts_short_is_named_and_can_go_on_later(check):
    suite = check.suite(SLOW_WORKER)
    check.environment["IS_SLOW"] = "1"
    while "UNFINISHED slow" not in check.read("summary.txt"):  # Once, unless a start is slow.
        check.run(suite, seconds=1)
    assert "NOT RUN last" in check.read("summary.txt") and not check.results.is_success()
    del check.environment["IS_SLOW"]
    check.run(suite, workers=2)
    assert "tests: 3 passed\n" in check.read("summary.txt") and check.results.is_success()


def test_a_suite_that_cannot_start_says_why_and_leaves_its_workers_to_another(check):
    check.run(check.suite("raise SystemExit('no driver')"), check.suite(SLOW_WORKER, name="other"))
    assert "other: 3 passed\n  on A machine" in check.read("summary.txt")
    assert "FAILED starting the tests: no driver" in check.read("summary.txt")
    assert not check.results.is_success()


@pytest.mark.parametrize("kind", ["CPU", "Unknown", "DiscreteGPU"])
def test_a_software_adapter_does_not_count_as_a_gpu(check, monkeypatch, kind):
    worker = import_module("worker")
    monkeypatch.setitem(worker.open_adapter().device.adapter_info, "adapter_type", kind)
    with nullcontext() if kind == "DiscreteGPU" else pytest.raises(SystemExit, match="not a GPU"):
        worker.require_hardware_adapter()


def test_only_the_wheels_that_the_machine_lacks_are_unpacked(check, tmp_path):
    for name in ("numpy", "an_absent_package"):
        with zipfile.ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            wheel.writestr("egglog/visualizer.js", "")
        import_module("shrink_wheels").shrink(Path(wheel.filename))
    import_module("environment").unpack_missing(tmp_path, tmp_path / "packages")
    assert os.listdir(tmp_path / "packages") == ["an_absent_package.py"]


def test_the_wheels_are_versions_that_lumora_supports():
    lines = (line.partition("#")[0] for line in (CHECK / "wheels.txt").read_text().splitlines())
    pinned = dict(line.strip().split("==") for line in lines if line)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    carried = [x for x in map(Requirement, project["dependencies"]) if x.name in pinned]
    assert carried and [x for x in carried if pinned[x.name] not in x.specifier] == []
