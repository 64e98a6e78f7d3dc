"""The database of tuning records, and the JSON file that carries them to other machines."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import lumora as lm
from lumora import records
from lumora.records import transfer
from lumora.records.database import connect
from lumora.records.store import TuningRecords, Winner
from lumora.storage import cache_folder

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_1 = json.loads((FIXTURES / "records-v1.json").read_text())


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path))


def assert_holds_version_1():
    with closing(TuningRecords("machine-a")) as known:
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
        TuningRecords("machine-a")


def test_a_damaged_database_is_set_aside(database):
    database.write_bytes(database.read_bytes()[:5000])
    with closing(TuningRecords("machine-a")) as known:
        assert known.winner("region-a") is None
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
    monkeypatch.setattr(transfer, "MAX_FILE_BYTES", len(json.dumps(VERSION_1)) - 1)
    with pytest.raises(lm.LumoraError, match="has at most"):
        records.import_(FIXTURES / "records-v1.json")
    assert records.export(tmp_path / "out.json") == records.import_(tmp_path / "out.json") == (1, 1)
