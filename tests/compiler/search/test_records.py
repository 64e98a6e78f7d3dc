"""Records: the database, and the file that carries them to other machines."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import lumora as lm
from lumora import records
from lumora.records.store import Records, Winner, connect
from lumora.storage import cache_folder

FIXTURES = Path(__file__).parents[2] / "fixtures"
VERSION_1 = json.loads((FIXTURES / "records-v1.json").read_text())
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


def test_a_tuned_program_gets_no_default_search(injected, monkeypatch):
    monkeypatch.delenv("LUMORA_SEARCH")
    monkeypatch.setattr("lumora.compiler.search.autotune.default_seconds", lambda _: 30)
    lm.compile(lambda a, b: a @ b, search=0, threads=2).tune(2, A, A)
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


def assert_holds_version_1():
    with closing(Records("machine-a")) as known:
        assert known.winner("region-a") == Winner({"tile a0": 48}, 2.5e-4, 1e-7, 2e-7, 3.0)
        assert known.tried("region-a") == {'{"tile a0": 48}': 2.5e-4, '{"tile a0": 4}': None}


def test_a_version_1_file_is_read_and_written(tmp_path):
    assert records.import_(FIXTURES / "records-v1.json") == (1, 2)
    assert_holds_version_1()
    assert records.export(tmp_path / "again.json") == (1, 2)
    assert json.loads((tmp_path / "again.json").read_text()) == VERSION_1


@pytest.fixture
def database():
    (cache_folder() / "records").mkdir()
    return shutil.copyfile(
        FIXTURES / "records-v1.sqlite", cache_folder() / "records" / "records.sqlite"
    )


def test_a_version_1_database_is_read(database):
    assert_holds_version_1()


def test_a_later_database_is_refused(database):
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version = 2")
    with pytest.raises(lm.LumoraError, match="from a later Lumora"):
        report(0)


def test_a_damaged_database_is_set_aside(database):
    database.write_bytes(database.read_bytes()[:5000])
    assert len(report(0).kernels) == 1
    assert database.with_suffix(".damaged").stat().st_size == 5000
    database.write_bytes(database.read_bytes()[:6000])
    connect().close()
    assert sorted(x.stat().st_size for x in database.parent.glob("*.damaged")) == [5000, 6000]


def changed(table, **fields):
    return json.dumps(VERSION_1 | {table: [*VERSION_1[table], VERSION_1[table][0] | fields]})


BAD_FILES = {
    "not valid JSON": "[" * 100_000,
    "not a records file": "[]",
    "it has version 2": json.dumps(VERSION_1 | {"version": 2}),
    "trials must be a list": json.dumps(VERSION_1 | {"trials": None}),
    r"trials\[0\] must be an object": json.dumps(VERSION_1 | {"trials": [3]}),
    r"winners\[1\].seconds": changed("winners", seconds=float("nan")),
    r"winners\[1\].spent": changed("winners", spent=10**400),
    r"winners\[1\].region": changed("winners", region="\ud800"),
    r"winners\[1\].schedule": changed("winners", schedule={"tile a0": [1]}),
    r"trials\[2\].schedule": changed("trials", schedule={"tile a0": 4.0}),
    r"trials\[2\].features": changed("trials", features={}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_whole(tmp_path, message):
    (tmp_path / "bad.json").write_text(BAD_FILES[message])
    with pytest.raises(lm.LumoraError, match=message):
        records.import_(tmp_path / "bad.json")
    assert records.export(tmp_path / "out.json") == (0, 0)


def test_files_keep_to_the_size_limit(tmp_path, monkeypatch):
    records.import_(FIXTURES / "records-v1.json")
    monkeypatch.setattr(records, "MOST_BYTES", len(json.dumps(VERSION_1)) - 1)
    with pytest.raises(lm.LumoraError, match="has at most"):
        records.import_(FIXTURES / "records-v1.json")
    assert records.export(tmp_path / "out.json") == records.import_(tmp_path / "out.json") == (1, 1)
