"""The stored deployments: a row and a folder for each version.

A folder that holds no version, because it is being uploaded or has been deleted, is listed in the
table `unused_folders`. Only a listed folder is ever removed, so neither a lost database nor a
folder that someone else put here costs any files.
"""

import json
import shutil
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from lumora.serve.database import durably
from lumora.storage import flush

FILE = "model.lumora"
# A search discards the plan that it improves on, so it works in a cache of its own.
PLAIN_CACHE, TUNED_CACHE = "plain", "tuned"


class Version(NamedTuple):
    name: str
    number: int
    folder: Path
    bytes: int
    created: float
    description: dict[str, Any]
    is_tuned: bool


class Catalog:
    def __init__(self, database: sqlite3.Connection, data: Path) -> None:
        self._database, self._root = database, data / "deployments"
        self._root.mkdir(exist_ok=True)
        for (name,) in database.execute("SELECT folder FROM unused_folders").fetchall():
            self.remove_if_unused(self._root / name)

    def live(self) -> list[Version]:
        return self._select("NATURAL JOIN deployments ORDER BY name")

    def versions(self, name: str) -> list[Version]:
        return self._select("WHERE name = ? ORDER BY version", name)

    def history(self, name: str) -> list[Version]:
        """The kept versions that were live earlier, in the order in which rollbacks reach them."""
        return self._select("NATURAL JOIN history WHERE name = ? ORDER BY position DESC", name)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """It is removed at the end, unless `add` has been given it."""
        folder = self._root / uuid.uuid4().hex
        with durably(self._database):
            self._database.execute("INSERT INTO unused_folders VALUES (?)", [folder.name])
        try:
            folder.mkdir()
            yield folder
        finally:
            self.remove_if_unused(folder)

    def add(self, name: str, folder: Path, description: dict[str, Any]) -> Version:
        """Store the next version, as the live one."""
        for directory in (folder, self._root):
            flush(directory)
        with durably(self._database):
            number = max((x.number for x in self.versions(name)), default=0) + 1
            facts = (folder / FILE).stat().st_size, time.time(), json.dumps(description)
            row = name, number, folder.name, *facts
            self._database.execute("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, 0)", row)
            self._database.execute("DELETE FROM unused_folders WHERE folder = ?", [folder.name])
            self._push_live_to_history(name)
            self._set_live(name, number)
        return self.versions(name)[-1]

    def activate(self, version: Version) -> None:
        """Make a version live, so that a rollback returns to the one that it replaces."""
        with durably(self._database):
            self._push_live_to_history(version.name)
            self._set_live(version.name, version.number)

    def roll_back_to(self, version: Version) -> None:
        """Make a version live. No later rollback returns to the one that it replaces."""
        with durably(self._database):
            self._set_live(version.name, version.number)

    def note_tuned(self, version: Version) -> Version:
        query = "UPDATE versions SET is_tuned = 1 WHERE folder = ?"
        with durably(self._database):
            self._database.execute(query, [version.folder.name])
        return version._replace(is_tuned=True)

    def forget(self, versions: list[Version]) -> None:
        """Their folders stay, for the requests that are under way, until `remove_if_unused`."""
        with durably(self._database):
            for version in versions:
                self._database.execute(
                    "INSERT INTO unused_folders VALUES (?)", [version.folder.name]
                )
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

    def _push_live_to_history(self, name: str) -> None:
        query = "REPLACE INTO history (name, version) SELECT * FROM deployments WHERE name = ?"
        self._database.execute(query, [name])

    def _set_live(self, name: str, number: int) -> None:
        self._database.execute("REPLACE INTO deployments VALUES (?, ?)", (name, number))
        self._database.execute("DELETE FROM history WHERE name = ? AND version = ?", (name, number))

    def _select(self, clause: str, *values: str) -> list[Version]:
        rows = self._database.execute(f"SELECT versions.* FROM versions {clause}", values)
        return [
            Version(name, number, self._root / folder, size, created, json.loads(text), bool(tuned))
            for name, number, folder, size, created, text, tuned in rows
        ]


def _remove_own_files(folder: Path) -> None:
    """The service makes no links, so it follows none. Anyone else's file keeps the folder there."""
    if folder.is_symlink() or not folder.is_dir():
        return
    (folder / FILE).unlink(missing_ok=True)
    for cache in (folder / PLAIN_CACHE, folder / TUNED_CACHE):
        if cache.is_dir() and not cache.is_symlink():
            shutil.rmtree(cache)
    if not any(folder.iterdir()):
        folder.rmdir()
