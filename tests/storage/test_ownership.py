"""Clearing and eviction delete what Lumora wrote, and leave the user's files as they are."""

import hashlib
import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest

import lumora as lm
from lumora import records
from lumora.storage import (
    atomic_write,
    cache_entry,
    cache_usage,
    cleanup,
    clear_cache,
    derived_weights,
    unproven_weights,
)
from lumora.storage.cache import write_cached_json

FIXTURES = Path(__file__).parents[1] / "fixtures"
KINDS = ("kernels", "plans", "weights", "quantized", "checksums", "records")
HASH = hashlib.md5(b"a user's").hexdigest()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LUMORA_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def age(path, hours):
    os.utime(path, (time.time() - 3600 * hours,) * 2)


def evict(monkeypatch, gigabytes):
    """As the first write of a new process does. Gives the entry that it wrote."""
    monkeypatch.setenv("LUMORA_CACHE_LIMIT", str(gigabytes))
    monkeypatch.setattr(cleanup, "_written", {})
    write_cached_json(path := cache_entry("plans", "new", ".json"), 1)
    return path


@pytest.fixture
def users_files(folder, tmp_path):
    names = ["model.safetensors", "import.json", "records.lock", "records.damaged", f".{HASH}"]
    names += [HASH + suffix for suffix in ("", ".json", ".so", ".sum", ".lumora")]
    names += [f"{HASH}-lumora-{HASH[:16]}", cache_entry("weights", HASH).name + ".bak"]
    (tmp_path / "elsewhere").mkdir()
    (folder / "weights").symlink_to(tmp_path / "elsewhere")
    for kind in KINDS:
        (folder / kind / "run").mkdir(parents=True)
        for name in [*names, f"run/{HASH}"]:
            (folder / kind / name).write_text(json.dumps([HASH, name]))
        (folder / kind / f"{HASH}.sum").write_bytes(bytes(20))
        cache_entry(kind, "link").symlink_to(folder / kind / HASH)
    return contents(tmp_path)


@pytest.mark.parametrize("is_database", [False, True])
def test_a_users_files_are_not_counted_changed_or_deleted(
    users_files, folder, tmp_path, monkeypatch, is_database
):
    theirs = folder / "records" / "records.sqlite"
    if is_database:
        with closing(sqlite3.connect(theirs)) as database:
            database.execute("CREATE TABLE winners (year, name)")
    else:
        theirs.write_text("not a database")
    users_files[theirs] = theirs.read_bytes()
    assert sum(cache_usage().values()) == 0

    records.import_(FIXTURES / "records-v1.json")
    before = {*folder.glob("quantized/*")}
    derived_weights("quantized", "key", [], lambda file: file.write(b"ab"))
    (derived,) = {*folder.glob("quantized/*")} - before
    own = [cache_entry("weights", HASH), derived]
    own[0].write_bytes(b"damaged")
    for path in contents(tmp_path):
        age(path, 9)
    evict(monkeypatch, 0)
    assert not any(path.exists() for path in own)
    clear_cache()
    assert records.export(tmp_path / "out.json") == (1, 2)
    (tmp_path / "out.json").unlink()
    clear_cache(records=True)
    assert contents(tmp_path) == users_files


def test_the_least_recently_used_entries_go_first(monkeypatch):
    ages = {"weights": 9, "quantized": 8, "kernels": 2, "records": 99, "plans": 0}
    for kind, hours in ages.items():
        (path := cache_entry(kind, "key")).parent.mkdir()
        path.write_bytes(bytes(1_000_000))
        age(path, hours)

    def left():
        return [kind for kind in ages if cache_entry(kind, "key").exists()]

    evict(monkeypatch, 0.0025)
    assert left() == ["kernels", "records", "plans"]
    evict(monkeypatch, 0)
    assert left() == ["records", "plans"]


@pytest.mark.parametrize("by_eviction", [False, True])
def test_an_earlier_releases_cache(folder, tmp_path, monkeypatch, by_eviction):
    shutil.copytree(FIXTURES / "cache-v1", folder, dirs_exist_ok=True)
    shutil.copyfile(FIXTURES / "records-v1.sqlite", folder / "records" / "records.sqlite")
    unproven = set(folder.glob("weights/*"))
    if by_eviction:
        evict(monkeypatch, 0).unlink()
    else:
        clear_cache()
    assert set(contents(folder)) == unproven | set(folder.glob("records/*"))
    assert records.export(tmp_path / "out.json") == (1, 2)
    clear_cache(records=True)
    assert set(contents(folder)) == unproven != set()
    assert unproven_weights() == {folder / "weights": sum(x.stat().st_size for x in unproven)}


def test_clearing_spares_a_file_that_is_being_written_but_not_an_abandoned_one(folder):
    with atomic_write(path := cache_entry("weights", "key")) as temporary:
        clear_cache()
        temporary.write_bytes(b"whole")
    assert path.read_bytes() == b"whole"
    path.rename(temporary)
    age(temporary, 2)
    clear_cache()
    assert contents(folder) == {}


def test_an_output_never_replaces_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(lm.LumoraError, match="name a regular file"):
        records.export(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()
