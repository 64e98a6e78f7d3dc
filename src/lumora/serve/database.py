"""Opens and migrates the server's SQLite database. Unlike a cache, it is never discarded."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from lumora.errors import LumoraError

DATABASE_FILE = "service.db"
# A database's `user_version` is how many of these have been applied. Only ever append to the list.
_MIGRATIONS = [
    """
    CREATE TABLE keys (
        name TEXT PRIMARY KEY, hash TEXT UNIQUE, may_deploy INTEGER NOT NULL, created REAL NOT NULL
    );
    CREATE TABLE deployments (name TEXT PRIMARY KEY, version INTEGER NOT NULL);
    CREATE TABLE versions (
        name TEXT, version INTEGER, folder TEXT NOT NULL, bytes INTEGER NOT NULL,
        created REAL NOT NULL, description TEXT NOT NULL, is_tuned INTEGER NOT NULL,
        PRIMARY KEY (name, version)
    );
    CREATE TABLE usage (
        minute INTEGER, key TEXT, deployment TEXT, requests INTEGER, seconds REAL, cost REAL,
        input_tokens INTEGER, output_tokens INTEGER, PRIMARY KEY (minute, key, deployment)
    ) WITHOUT ROWID;
    """,
    # `history` is a stack of the versions that were live earlier. The first format did not record
    # them, and rolled back in order of number, so that order is where a migrated stack starts.
    """
    CREATE TABLE history (
        position INTEGER PRIMARY KEY, name TEXT NOT NULL, version INTEGER NOT NULL,
        UNIQUE (name, version)
    );
    INSERT INTO history (name, version)
        SELECT name, versions.version FROM versions JOIN deployments USING (name)
        WHERE versions.version < deployments.version ORDER BY name, versions.version;
    CREATE TABLE unused_folders (folder TEXT PRIMARY KEY);
    """,
]


def data_folder(folder: Path | None) -> Path:
    """The folder of `--data`, or by default the user's data folder."""
    return (folder or platformdirs.user_data_path("lumora")).expanduser().absolute()


def connect(folder: Path) -> sqlite3.Connection:
    path = folder / DATABASE_FILE
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        database = sqlite3.connect(path, timeout=10, isolation_level=None)
        if _schema_version(database) > len(_MIGRATIONS):
            raise LumoraError(f"{path} is from a later Lumora: upgrade, or choose another --data")
        # A commit then survives a crash of the process, and does not wait for the disk.
        database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
        while _schema_version(database) < len(_MIGRATIONS):
            _migrate(database)
    except (OSError, sqlite3.Error) as error:
        raise LumoraError(f"cannot use {path} ({error}): fix it, or change --data") from error
    return database


@contextmanager
def durable_transaction(database: sqlite3.Connection) -> Iterator[None]:
    """A transaction that is flushed to the disk, so that it also survives a loss of power."""
    database.execute("PRAGMA synchronous = FULL")
    try:
        with database:
            database.execute("BEGIN IMMEDIATE")
            yield
    finally:
        database.execute("PRAGMA synchronous = NORMAL")


def _schema_version(database: sqlite3.Connection) -> int:
    return database.execute("PRAGMA user_version").fetchone()[0]


def _migrate(database: sqlite3.Connection) -> None:
    with durable_transaction(database):
        # Read again under the lock: another process may have got here first.
        if (version := _schema_version(database)) < len(_MIGRATIONS):
            for statement in _MIGRATIONS[version].split(";"):
                database.execute(statement)
            database.execute(f"PRAGMA user_version = {version + 1}")
