"""The autotuner uses the records of earlier searches, from this machine or another."""

import json

import numpy as np
import pytest

import lumora as lm
from lumora import records

A = np.random.default_rng(0).standard_normal((96, 96), np.float32)


def report(search):
    return lm.compile(lambda a, b: a @ b, search=search, threads=2).report(A, A)


@pytest.fixture
def exported(injected, new_cache, tmp_path):
    """A file whose winner is not the cost model's choice, that winner, and an empty cache."""
    times = {}
    injected.seconds = lambda _, trial: times.setdefault(
        trial.binaries[0].name, 1e-5 if times else 2e-5
    )
    (winner,) = report(3).kernels
    records.export(tmp_path / "records.json")
    new_cache("elsewhere")
    injected.timings = 0
    return tmp_path / "records.json", winner


def test_the_same_hardware_needs_no_search(injected, exported):
    path, winner = exported
    assert report(0).kernels[0].schedule != winner.schedule  # And that plan is cached now.
    records.import_(path)
    assert report(0).kernels == report(3).kernels == [winner]
    assert injected.timings == 0


def test_a_default_run_measures_nothing_and_uses_what_tuning_found(injected, monkeypatch):
    monkeypatch.delenv("LUMORA_SEARCH")
    large = np.zeros((1024, 1024), np.float32)
    assert not lm.compile(lambda a: a @ a).report(large).kernels[0].measured
    assert not report(None).kernels[0].measured
    assert injected.timings == 0
    lm.compile(lambda a, b: a @ b, threads=2).tune(2, A, A)
    assert report(None).kernels[0].measured
    assert report(None).search_seconds == injected.timings == 2


def test_other_hardware_takes_winners_as_guesses(injected, exported):
    path, winner = exported
    content = json.loads(path.read_text())
    for record in content["winners"] + content["trials"]:
        record["machine"] = "another"
    path.write_text(json.dumps(content))
    records.import_(path)
    (guessed,) = report(0).kernels
    assert (guessed.schedule, guessed.measured) == (winner.schedule, False)
    assert report(2).kernels[0].tried == [1e-5, 2e-5]  # The guess, and then the model's choice.
