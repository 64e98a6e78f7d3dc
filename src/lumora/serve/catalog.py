"""The stored deployments: a row and a folder for each version.

A folder that may lack its row, because it is coming or going, holds a mark. Only such a folder
is ever swept away, so a lost database does not take the files with it.
"""

import json
import shutil
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from lumora import _store
from lumora.serve.database import durably

FILE, _MARK = "model.lumora", "unsettled"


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
        for mark in list(self._root.glob(f"*/{_MARK}")):
            self.settle(mark.parent)

    def live(self) -> list[Version]:
        return self._select("NATURAL JOIN deployments ORDER BY name")

    def versions(self, name: str) -> list[Version]:
        return self._select("WHERE name = ? ORDER BY version", name)

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """It is removed at the end, unless `add` has been given it."""
        folder = self._root / uuid.uuid4().hex
        folder.mkdir()
        try:
            (folder / _MARK).touch()
            yield folder
        finally:
            self.settle(folder)

    def add(self, name: str, folder: Path, description: dict[str, Any]) -> Version:
        """Store the next version, as the live one."""
        for directory in (folder, self._root):
            _store.flush(directory)
        with durably(self._database):
            number = max((x.number for x in self.versions(name)), default=0) + 1
            facts = (folder / FILE).stat().st_size, time.time(), json.dumps(description)
            row = name, number, folder.name, *facts
            self._database.execute("INSERT INTO versions VALUES (?, ?, ?, ?, ?, ?, 0)", row)
            self._database.execute("REPLACE INTO deployments VALUES (?, ?)", (name, number))
        return self.versions(name)[-1]

    def make_live(self, version: Version) -> None:
        with durably(self._database):
            self._database.execute("REPLACE INTO deployments VALUES (?, ?)", version[:2])

    def note_tuned(self, version: Version) -> Version:
        query = "UPDATE versions SET is_tuned = 1 WHERE folder = ?"
        with durably(self._database):
            self._database.execute(query, [version.folder.name])
        return version._replace(is_tuned=True)

    def forget(self, versions: list[Version]) -> None:
        """Their folders stay, for the requests that are under way, until they are settled."""
        with durably(self._database):
            for version in versions:
                if version.folder.exists():
                    (version.folder / _MARK).touch()
                for table in ("versions", "deployments"):
                    query = f"DELETE FROM {table} WHERE name = ? AND version = ?"
                    self._database.execute(query, version[:2])

    def settle(self, folder: Path) -> None:
        if self._select("WHERE folder = ?", folder.name):
            (folder / _MARK).unlink(missing_ok=True)
        else:
            shutil.rmtree(folder, ignore_errors=True)

    def _select(self, clause: str, *values: str) -> list[Version]:
        rows = self._database.execute(f"SELECT * FROM versions {clause}", values)
        return [
            Version(name, number, self._root / folder, size, created, json.loads(text), bool(tuned))
            for name, number, folder, size, created, text, tuned in rows
        ]
