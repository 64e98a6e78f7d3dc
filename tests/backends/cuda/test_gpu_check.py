"""The GPU check goes on after a failure, a crash or a hang, names each, and ends on time."""

import json
import os
import random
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
# Each job's name says what it does. The log has a line as each stage begins and ends.
STAGED_WORKER = """
import os, sys, time
from multiprocessing.connection import Connection
from pathlib import Path

log, *names, descriptor = sys.argv[1:]
pipe, prepared = Connection(int(descriptor)), set()
pipe.send({"machine": "A machine", "jobs": names, "slowest_first": names[::-1]})
while True:
    stage, name = pipe.recv()
    with open(log, "a", buffering=1) as file:
        print("begin", stage, name, file=file)
        while name.startswith("meets") and Path(log).read_text().count("begin prepare meets") < 2:
            time.sleep(0.01)
        if name == f"crashes in {stage}":
            os._exit(1)
        time.sleep(600 if name == f"hangs in {stage}" else 0.05)
        prepared.add(name) if stage == "prepare" else prepared.remove(name)
        print("end", stage, name, file=file)
    pipe.send({"outcome": "passed", "rows": [{"table": "Times", "case": name, "ms": 1.234567}]})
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


def run_staged(check, *names, workers, seconds=600, limit=600):
    log = check.results.folder / "log"
    command = [sys.executable, "-c", STAGED_WORKER, log, *names]
    suite = import_module("stages").StagedSuite(
        "benchmarks", command, check.environment, check.results, limit, prepare_seconds=limit
    )
    suite.run(workers, time.monotonic() + seconds)
    outcomes = {name: x["outcome"] for (_, name), x in check.results.jobs.items()}
    return outcomes, log.read_text().splitlines()


def test_benchmarks_are_prepared_together_and_then_measured_alone_in_order(check):
    names = ["quick", "meets a", "meets b"]
    outcomes, log = run_staged(check, *names, workers=2, limit=30)
    assert outcomes == dict.fromkeys(names, "passed")
    assert sorted(log[:2]) == ["begin prepare meets a", "begin prepare meets b"]
    assert log[6:] == [f"{x} measure {name}" for name in names for x in ("begin", "end")]
    assert "Times\n  quick: ms 1.235\n" in check.read("summary.txt")


@pytest.mark.parametrize("stage", ["prepare", "measure"])
@pytest.mark.parametrize(("fault", "outcome"), [("crashes", "crashed"), ("hangs", "hung")])
def test_what_a_lost_worker_had_prepared_is_prepared_again(check, stage, fault, outcome):
    faulty = f"{fault} in {stage}"
    outcomes, log = run_staged(check, "first", faulty, "last", workers=1, limit=2)
    assert outcomes == {"first": "passed", faulty: outcome, "last": "passed"}
    assert log.count("end prepare last") == 2


def test_what_is_ready_is_measured_if_another_takes_all_of_the_time(check):
    outcomes, _ = run_staged(check, "quick", "hangs in prepare", workers=2, seconds=4)
    assert outcomes == {"quick": "passed", "hangs in prepare": "unfinished"}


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


def test_the_fit_finds_weights_that_rank_programs_that_it_has_not_seen(
    monkeypatch, tmp_path, capsys
):
    rng, true_weights, path = (
        random.Random(0),
        {"issue": 5.0, "barriers": 6.0},
        tmp_path / "timings",
    )
    with path.open("w") as file:
        for program in "abcd" * 20:
            features = {name: rng.uniform(100, 1000) for name in true_weights}
            seconds = 1e-9 * sum(true_weights[name] * x for name, x in features.items())
            origin = {"device": "A GPU", "program": program, "region": program}
            print(json.dumps(origin | {"features": features, "seconds": seconds}), file=file)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["", "--json", "--gpu", str(path)])
    import_module("fit_cost_model").main()
    (prior, _, held_out), _, weights = json.loads(capsys.readouterr().out)["tables"].values()
    assert prior["pairs in order"] < 0.9 and held_out["pairs in order"] > 0.95
    fitted = {x["feature"]: x["fitted"] for x in weights if x["feature"] in true_weights}
    assert fitted == pytest.approx(true_weights, rel=0.3)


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
