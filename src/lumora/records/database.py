"""Opening the versioned SQLite file of tuning records."""

import os
import sqlite3
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock

from lumora.errors import LumoraError
from lumora.storage import (
    cache_entry,
    read_cached_json,
    write_cached_json,
    write_errors_explained,
)
from lumora.storage.ownership import RECORDS
from lumora.storage.records_file import (
    BUSY_SECONDS,
    holds_records,
    sqlite_errors_explained,
    usual_path,
)


def connect(schema: str, version: int) -> sqlite3.Connection:
    """A damaged file is set aside, and a new one begun."""
    lock = cache_entry(RECORDS, "records", ".lock")
    with write_errors_explained(lock), FileLock(lock):
        path = _path()
        try:
            with sqlite_errors_explained():
                return _open(path, schema, version)
        except sqlite3.DatabaseError:
            aside = path.with_suffix(".damaged")
            if path != usual_path() or os.path.lexists(aside):
                aside = cache_entry(RECORDS, uuid.uuid4().hex, ".damaged")
            path.rename(aside)
            return _open(path, schema, version)


def _path() -> Path:
    """A file that has the usual name but may be the user's is left alone."""
    usual, other = usual_path(), cache_entry(RECORDS, "records", ".sqlite")
    if other.exists():
        return other
    return usual if not usual.exists() or holds_records(usual) else other


def _open(path: Path, schema: str, version: int) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None)
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > version:
        raise LumoraError(f"{path} is from a later Lumora: upgrade, or set LUMORA_CACHE elsewhere")
    if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError
    database.execute("PRAGMA synchronous = NORMAL")
    database.executescript(schema if found < version else "")
    return database


def last_import() -> Any:
    """Changes whenever records are imported, which outdates the plans made before."""
    return read_cached_json(cache_entry(RECORDS, "import", ".json"))


def note_import() -> None:
    write_cached_json(cache_entry(RECORDS, "import", ".json"), uuid.uuid4().hex)
