"""What the search has measured, in SQLite, by region and machine."""

import json
import sqlite3
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from lumora import _store
from lumora.cache import folder
from lumora.errors import LumoraError
from lumora.kernel.schedule import Schedule

VERSION = 1
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS trials (
    region TEXT, machine TEXT, schedule TEXT, features TEXT, seconds REAL,
    PRIMARY KEY (region, machine, schedule));
CREATE TABLE IF NOT EXISTS winners (
    region TEXT, machine TEXT, schedule TEXT, seconds REAL, error REAL, as_written REAL, spent REAL,
    PRIMARY KEY (region, machine));
PRAGMA user_version = {VERSION};
"""
_TRAINING_ROWS = 4000


class Winner(NamedTuple):
    """The best schedule so far, its errors (see `Accuracy`), and the seconds spent searching."""

    schedule: Schedule
    seconds: float
    error: float = 0.0
    as_written: float = 0.0
    spent: float = 0.0


def connect() -> sqlite3.Connection:
    """The cache's database. A damaged one is set aside, and a new one begun."""
    path = folder() / "records" / "records.sqlite"
    with _store.reporting(path), FileLock(path.with_suffix(".lock")):
        try:
            return _open(path)
        except sqlite3.OperationalError as error:
            raise LumoraError(
                f"cannot use {path} ({error}): set LUMORA_CACHE to a writable folder"
            ) from error
        except sqlite3.DatabaseError:
            path.replace(path.with_suffix(".damaged"))
            return _open(path)


def _open(path: Path) -> sqlite3.Connection:
    database = sqlite3.connect(path, timeout=60, isolation_level=None)
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if version > VERSION:
        raise LumoraError(f"{path} is from a later Lumora: upgrade, or set LUMORA_CACHE elsewhere")
    if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError
    database.execute("PRAGMA synchronous = NORMAL")
    database.executescript(_SCHEMA if version < VERSION else "")
    return database


class Records:
    def __init__(self, machine: str) -> None:
        self.machine, self.database = machine, connect()

    def _select(self, query: str, *values: Any) -> list[Any]:
        with closing(self.database.execute(query, (*values, self.machine))) as cursor:
            return cursor.fetchall()

    def winner(self, region: str) -> Winner | None:
        rows = self._select("SELECT * FROM winners WHERE region = ? AND machine = ?", region)
        return Winner(json.loads(rows[0][2]), *rows[0][3:]) if rows else None

    def guesses(self, region: str) -> list[Schedule]:
        """What won on other machines."""
        query = "SELECT DISTINCT schedule FROM winners WHERE region = ? AND machine != ? LIMIT 3"
        return [json.loads(schedule) for (schedule,) in self._select(query, region)]

    def tried(self, region: str) -> dict[str, float | None]:
        """Each schedule in the order of trying, with its seconds, or None if it failed."""
        query = (
            "SELECT schedule, seconds FROM trials WHERE region = ? AND machine = ? ORDER BY rowid"
        )
        return dict(self._select(query, region))

    def timings(self) -> list[tuple[str, Mapping[str, float], float]]:
        query = "SELECT region, features, seconds FROM trials WHERE seconds > 0 AND machine = ?"
        rows = self._select(f"{query} ORDER BY rowid DESC LIMIT {_TRAINING_ROWS}")
        return [(region, json.loads(features), seconds) for region, features, seconds in rows]

    def add(
        self, region: str, schedule: str, features: Mapping[str, float], seconds: float | None
    ) -> None:
        row = region, self.machine, schedule, json.dumps(features), seconds
        self.database.execute("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", row)

    def keep(self, region: str, winner: Winner) -> None:
        row = region, self.machine, json.dumps(winner.schedule), *winner[1:]
        self.database.execute("REPLACE INTO winners VALUES (?, ?, ?, ?, ?, ?, ?)", row)
