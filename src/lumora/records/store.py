"""What the search has measured, in SQLite, by region and machine."""

import json
import sqlite3
from collections.abc import Mapping
from math import inf
from typing import Any, NamedTuple

from lumora.compiler.choices import Schedule
from lumora.graph.index import Sizes
from lumora.graph.node import Graph, structure
from lumora.records import database
from lumora.storage import digest
from lumora.storage.records_file import sqlite_errors_explained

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


def program_key(traced: Graph, sizes: Sizes, memory_limit: float) -> str:
    """Names the records of a whole program, by its graph before any pass has changed it."""
    return digest(structure(traced, sizes), *[memory_limit] * (memory_limit < inf))


def connect() -> sqlite3.Connection:
    return database.connect(_SCHEMA, VERSION)


class Records:
    def __init__(self, machine: str) -> None:
        self.machine, self.database = machine, connect()

    def close(self) -> None:
        self.database.close()

    def _run(self, statement: str, *values: Any) -> list[Any]:
        """The statement's first parameter is the machine."""
        with sqlite_errors_explained():
            return self.database.execute(statement, (self.machine, *values)).fetchall()

    def winner(self, region: str) -> Winner | None:
        rows = self._run("SELECT * FROM winners WHERE machine = ? AND region = ?", region)
        return Winner(json.loads(rows[0][2]), *rows[0][3:]) if rows else None

    def guesses(self, region: str) -> list[Schedule]:
        """What won on other machines, the latest first."""
        query = "SELECT schedule FROM winners WHERE machine != ? AND region = ? ORDER BY rowid DESC"
        return [json.loads(schedule) for (schedule,) in self._run(f"{query} LIMIT 3", region)]

    def tried(self, region: str) -> dict[str, float | None]:
        """Each schedule in the order of trying, with its seconds, or None if it failed."""
        query = "SELECT schedule, seconds FROM trials WHERE machine = ? AND region = ?"
        return dict(self._run(f"{query} ORDER BY rowid", region))

    def timings(self) -> list[tuple[str, Mapping[str, float], float]]:
        query = "SELECT region, features, seconds FROM trials WHERE machine = ? AND seconds > 0"
        rows = self._run(f"{query} ORDER BY rowid DESC LIMIT {_TRAINING_ROWS}")
        return [(region, json.loads(features), seconds) for region, features, seconds in rows]

    def add(
        self, region: str, schedule: str, features: Mapping[str, float], seconds: float | None
    ) -> None:
        row = region, schedule, json.dumps(features), seconds
        self._run("REPLACE INTO trials VALUES (?2, ?1, ?3, ?4, ?5)", *row)

    def keep(self, region: str, winner: Winner) -> None:
        row = region, json.dumps(winner.schedule), *winner[1:]
        self._run("REPLACE INTO winners VALUES (?2, ?1, ?3, ?4, ?5, ?6, ?7)", *row)
