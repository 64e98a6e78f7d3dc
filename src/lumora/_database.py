"""Opening a versioned SQLite file in the cache."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from lumora import _store
from lumora.cache import folder
from lumora.errors import LumoraError


@contextmanager
def reporting() -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        remedy = "set LUMORA_CACHE to a writable folder"
        raise LumoraError(f"cannot use the records in {folder()} ({error}): {remedy}") from error


def connect(path: Path, schema: str, version: int) -> sqlite3.Connection:
    """A damaged file is set aside, and a new one begun."""
    with _store.reporting(path), FileLock(path.with_suffix(".lock")):
        try:
            with reporting():
                return _open(path, schema, version)
        except sqlite3.DatabaseError:
            path.replace(path.with_suffix(".damaged"))
            return _open(path, schema, version)


def _open(path: Path, schema: str, version: int) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60, isolation_level=None)
    (found,) = database.execute("PRAGMA user_version").fetchone()
    if found > version:
        raise LumoraError(f"{path} is from a later Lumora: upgrade, or set LUMORA_CACHE elsewhere")
    if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError
    database.execute("PRAGMA synchronous = NORMAL")
    database.executescript(schema if found < version else "")
    return database
