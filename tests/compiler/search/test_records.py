"""The autotuner uses the records of earlier searches, from this machine or another."""

import json

import numpy as np
import pytest

import lumora as lm
from lumora import records
from lumora.compiler.search import region_tuner
from lumora.compiler.search.greedy import descend

A = np.random.default_rng(0).standard_normal((96, 96), np.float32)


def report(search, a=A):
    return lm.compile(lambda a, b: a @ b, search=search, threads=2).report(a, a)


@pytest.fixture
def exported(injected, new_cache, tmp_path):
    """A file whose winner is not the cost model's choice, that winner, and an empty cache."""

    def runner_up(space, model, max_candidates=None):
        own = descend(space, model)
        others = (space({**own.asked, name: x}) for name, x in own.changes() if "tile" in name)
        return min(others, key=lambda x: model.predict(x.features))

    times = {}
    injected.seconds = lambda _, trial: times.setdefault(trial.code, 2e-5 if times else 1e-5)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(region_tuner, "descend", runner_up)
        (winner,) = report(3).kernels
    records.export(tmp_path / "records.json")
    new_cache("elsewhere")
    injected.timings, injected.timed = 0, set()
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
    assert report(2).kernels[0].tried[:2] == [1e-5, 2e-5]  # The guess, and then the model's choice.


def imported_as(path, region):
    """Imports the file as another release would have written it, with `region(key)` for keys."""
    content = json.loads(path.read_text())
    for record in content["winners"] + content["trials"]:
        record.update(machine="another", region=region(record["region"]))
    path.write_text(json.dumps(content))
    records.import_(path)


def test_a_record_from_before_families_is_a_first_guess(injected, exported):
    path, winner = exported
    imported_as(path, lambda key: key.split(":")[-1])
    assert report(0).kernels[0].schedule == winner.schedule


def test_a_record_of_a_region_that_no_longer_exists_is_tried_first(injected, exported):
    path, winner = exported
    imported_as(path, lambda key: key[::-1].replace(":", ""))
    assert report(0).kernels[0].schedule != winner.schedule
    assert report(2).kernels[0].schedule == winner.schedule


def test_a_winner_is_tried_first_at_other_sizes(injected):
    tuned, larger = {"tile a0": 16, "tile a1": 32}, np.zeros((192, 192), np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(region_tuner, "descend", lambda space, *_: space(tuned))
        assert report(1).kernels[0].schedule.items() >= tuned.items()
    times = {}
    injected.seconds = lambda _, trial: times.setdefault(trial.code, 1e-5 if times else 2e-5)
    assert not report(0, larger).kernels[0].schedule.items() >= tuned.items()
    assert report(2, larger).kernels[0].schedule.items() >= tuned.items()
