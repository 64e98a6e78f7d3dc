"""Stores deployments on disk: a database row and a folder for each version.

A folder that holds no version, because it is being uploaded or has been deleted, is listed in the
table `unused_folders`. Only a listed folder is ever removed, so neither a lost database nor a
folder that someone else put here costs any files.
"""

import json
import shutil
import sqlite3
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lumora.serve.database import durable_transaction
from lumora.storage import flush

MODEL_FILE = "model.lumora"
# Autotuning deletes the plans that it improves on, so it gets a compile cache of its own.
PLAIN_CACHE, TUNED_CACHE = "plain", "tuned"


class StoredVersion(NamedTuple):
    name: str
    number: int
    folder: Path
    bytes: int
    created: float
    metadata: dict[str, Any]
    is_tuned: bool


class Catalog:
    def __init__(self, database: sqlite3.Connection, data: Path) -> None:
        self._database, self._root = database, data / "deployments"
        self._root.mkdir(exist_ok=True)
        for (name,) in database.execute("SELECT folder FROM unused_folders").fetchall():
            self.remove_if_unused(self._root / name)

    def live(self) -> list[StoredVersion]:
        return self._select("NATURAL JOIN deployments ORDER BY name")

    def versions(self, name: str) -> list[StoredVersion]:
        return self._select("WHERE name = ? ORDER BY version", name)

    def history(self, name: str) -> list[StoredVersion]:
        """The kept versions that were live earlier, in the order in which rollbacks reach them."""
        return self._select("NATURAL JOIN history WHERE name = ? ORDER BY position DESC", name)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """A folder for an upload. It is removed on exit, unless it has been passed to `add`."""
        folder = self._root / uuid.uuid4().hex
        with durable_transaction(self._database):
            self._mark_unused(folder)
        try:
            folder.mkdir()
            yield folder
        finally:
            self.remove_if_unused(folder)

    def add(self, name: str, folder: Path, metadata: dict[str, Any]) -> StoredVersion:
        """Store the file in `folder` as the next version, and make that version live."""
        for directory in (folder, self._root):
            flush(directory)
        with durable_transaction(self._database):
            number = max((version.number for version in self.versions(name)), default=0) + 1
            size = (folder / MODEL_FILE).stat().st_size
            row = name, number, folder.name, size, time.time(), json.dumps(metadata)
            self._database.execute("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, 0)", row)
            self._database.execute("DELETE FROM unused_folders WHERE folder = ?", [folder.name])
            self._set_live(name, number, is_rollback=False)
        return self.versions(name)[-1]

    def make_live(self, version: StoredVersion, is_rollback: bool) -> None:
        with durable_transaction(self._database):
            self._set_live(version.name, version.number, is_rollback)

    def mark_tuned(self, version: StoredVersion) -> StoredVersion:
        query = "UPDATE versions SET is_tuned = 1 WHERE folder = ?"
        with durable_transaction(self._database):
            self._database.execute(query, [version.folder.name])
        return version._replace(is_tuned=True)

    def delete(self, versions: Sequence[StoredVersion]) -> None:
        """Delete their rows. Requests in flight still need the files: see `remove_if_unused`."""
        with durable_transaction(self._database):
            for version in versions:
                self._mark_unused(version.folder)
                for table in ("versions", "deployments", "history"):
                    query = f"DELETE FROM {table} WHERE name = ? AND version = ?"
                    self._database.execute(query, (version.name, version.number))

    def remove_if_unused(self, folder: Path) -> None:
        listed = "FROM unused_folders WHERE folder = ?"
        if not self._database.execute(f"SELECT 1 {listed}", [folder.name]).fetchone():
            return
        with suppress(OSError):  # The folder then stays listed, and the next start tries again.
            _remove_own_files(folder)
            self._database.execute(f"DELETE {listed}", [folder.name])

    def _mark_unused(self, folder: Path) -> None:
        self._database.execute("INSERT INTO unused_folders VALUES (?)", [folder.name])

    def _set_live(self, name: str, number: int, is_rollback: bool) -> None:
        if not is_rollback:  # A later rollback skips a version that was itself rolled back.
            query = "REPLACE INTO history (name, version) SELECT * FROM deployments WHERE name = ?"
            self._database.execute(query, [name])
        self._database.execute("REPLACE INTO deployments VALUES (?, ?)", (name, number))
        self._database.execute("DELETE FROM history WHERE name = ? AND version = ?", (name, number))

    def _select(self, clause: str, *values: str) -> list[StoredVersion]:
        rows = self._database.execute(f"SELECT versions.* FROM versions {clause}", values)
        return [
            StoredVersion(
                name, n, self._root / folder, size, created, json.loads(text), bool(tuned)
            )
            for name, n, folder, size, created, text, tuned in rows
        ]


def _remove_own_files(folder: Path) -> None:
    """Remove only what the server created. Follow no link, and keep a folder with other files."""
    if folder.is_symlink() or not folder.is_dir():
        return
    (folder / MODEL_FILE).unlink(missing_ok=True)
    for cache in (folder / PLAIN_CACHE, folder / TUNED_CACHE):
        if cache.is_dir() and not cache.is_symlink():
            shutil.rmtree(cache)
    if not any(folder.iterdir()):
        folder.rmdir()
