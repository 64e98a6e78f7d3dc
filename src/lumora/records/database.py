"""The SQLite database of tuning records: its schema, and opening it safely.

`trials` has every schedule that was measured, and `winners` the best one, by region and machine.
"""

import os
import sqlite3
import uuid
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError
from lumora.storage import records_file
from lumora.storage.atomic import write_errors_explained
from lumora.storage.cache import cache_entry, read_cached_json, write_cached_json
from lumora.storage.ownership import RECORDS

_VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS trials (
    region TEXT, machine TEXT, schedule TEXT, features TEXT, seconds REAL,
    PRIMARY KEY (region, machine, schedule));
CREATE TABLE IF NOT EXISTS winners (
    region TEXT, machine TEXT, schedule TEXT, seconds REAL, error REAL, as_written REAL, spent REAL,
    PRIMARY KEY (region, machine));
PRAGMA user_version = {_VERSION};
"""


def connect() -> sqlite3.Connection:
    """Open the database, or create it. A damaged one is renamed, and a new one takes its place."""
    from filelock import FileLock  # It imports asyncio, which a warm start does without.

    lock = cache_entry(RECORDS, "records", ".lock")
    with write_errors_explained(lock), FileLock(lock):
        path = _path()
        try:
            with records_file.sqlite_errors_explained():
                return _open(path)
        except sqlite3.DatabaseError:
            renamed = path.with_suffix(".damaged")
            if path != records_file.default_path() or os.path.lexists(renamed):
                renamed = cache_entry(RECORDS, uuid.uuid4().hex, ".damaged")
            path.rename(renamed)
            return _open(path)


def _path() -> Path:
    """The default path. If a foreign file is ever found there, a signed name is used instead."""
    default, fallback = records_file.default_path(), cache_entry(RECORDS, "records", ".sqlite")
    if fallback.exists() or (default.exists() and not records_file.holds_records(default)):
        return fallback
    return default


def _open(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=records_file.BUSY_SECONDS, isolation_level=None)
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > _VERSION:
        raise LumoraError(f"{path} is from a later Lumora: upgrade, or set LUMORA_CACHE elsewhere")
    if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError
    database.execute("PRAGMA synchronous = NORMAL")
    if version < _VERSION:
        database.executescript(_SCHEMA)
    return database


def last_import() -> Any:
    """A token that changes whenever records are imported, which invalidates cached plans."""
    return read_cached_json(cache_entry(RECORDS, "import", ".json"))


def note_import() -> None:
    write_cached_json(cache_entry(RECORDS, "import", ".json"), uuid.uuid4().hex)
