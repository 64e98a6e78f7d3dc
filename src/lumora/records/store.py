"""The autotuner's queries on the tuning records.

A record belongs to a machine and a region. `region` is the key of a fused kernel, or of a whole
program. A schedule maps the name of each decision to the option that was chosen.
"""

import json
from collections.abc import Mapping
from contextlib import closing
from math import inf
from typing import Any, NamedTuple

from lumora.graph.index import Sizes
from lumora.graph.node import Graph, structure
from lumora.records.database import connect
from lumora.storage.cache import digest
from lumora.storage.records_file import sqlite_errors_explained

_MAX_TRAINING_ROWS = 4000  # The cost model is fitted to the latest trials only, to stay quick.
_MAX_SIMILAR_WINNERS = 500  # Likewise, first guesses come from the latest winners.
_MAX_GUESSES = 3  # Winners for the same region from other machines or releases.


class Winner(NamedTuple):
    """The best schedule so far, with its time."""

    schedule: Mapping[str, Any]
    seconds: float
    error: float = 0.0  # Relative, against float64.
    as_written: float = 0.0  # The error to expect without algebraic rewrites.
    spent: float = 0.0  # The seconds of search so far.


def program_key(folded: Graph, sizes: Sizes, memory_limit: float) -> str:
    """The key of a whole program's records, from its graph with only the constants folded."""
    text = structure(folded, sizes)
    return digest(text, memory_limit) if memory_limit < inf else digest(text)


def region_key(family: str, exact: str) -> str:
    """A kernel's key. `family` identifies its expression at any sizes, and `exact` at these.

    Older records are keyed by `exact` alone.
    """
    return f"{family}:{exact}"


class TuningRecords:
    """The database as one machine sees it."""

    def __init__(self, machine: str) -> None:
        self.machine, self.database = machine, connect()
        self._new_trials: list[tuple[Any, ...]] = []

    def close(self) -> None:
        with closing(self.database), sqlite_errors_explained():
            self._write_new_trials()

    def winner(self, region: str) -> Winner | None:
        winners = self._winners("machine = :machine AND region = :region", 1, region=region)
        return winners[0] if winners else None

    def guesses(self, region: str) -> list[Mapping[str, Any]]:
        """The schedules that won on other machines or in earlier releases, the latest first."""
        condition = "region IN (:region, :exact) AND (machine != :machine OR region != :region)"
        winners = self._winners(condition, _MAX_GUESSES, region=region, exact=region.split(":")[-1])
        return [x.schedule for x in winners]

    def family_winners(self, region: str) -> list[Winner]:
        """This machine's winners for the same expression at other sizes."""
        family = region.split(":")[0]
        # A prefix search that can use the index: ";" is the character after ":".
        condition = "machine = :machine AND region != :region AND region > :low AND region < :high"
        bounds = {"low": f"{family}:", "high": f"{family};"}
        return self._winners(condition, _MAX_SIMILAR_WINNERS, region=region, **bounds)

    def other_winners(self, region: str) -> list[Winner]:
        """The winners of any other kernel, machine or release."""
        condition = "machine != :machine OR region != :region"
        return self._winners(condition, _MAX_SIMILAR_WINNERS, region=region)

    def _winners(self, condition: str, limit: int, **values: str) -> list[Winner]:
        query = f"SELECT * FROM winners WHERE {condition} ORDER BY rowid DESC LIMIT {limit}"
        return [Winner(json.loads(row[2]), *row[3:]) for row in self._run(query, **values)]

    def tried(self, region: str) -> dict[str, float | None]:
        """Each schedule that was tried, as JSON and in order, with its time. None if it failed."""
        query = "SELECT schedule, seconds FROM trials WHERE machine = :machine AND region = :region"
        return dict(self._run(f"{query} ORDER BY rowid", region=region))

    def timings(self) -> list[tuple[str, Mapping[str, float], float]]:
        """The cost model's training data: the region, features and time of the latest trials."""
        query = "SELECT region, features, seconds FROM trials WHERE machine = :machine"
        rows = self._run(f"{query} AND seconds > 0 ORDER BY rowid DESC LIMIT {_MAX_TRAINING_ROWS}")
        return [(region, json.loads(features), seconds) for region, features, seconds in rows]

    def add(
        self, region: str, schedule: str, features: Mapping[str, float], seconds: float | None
    ) -> None:
        """Record one trial. Commits are slow, so trials are buffered until the next query."""
        self._new_trials.append((region, self.machine, schedule, json.dumps(features), seconds))

    def _write_new_trials(self) -> None:
        if rows := self._new_trials:
            self._new_trials = []
            with self.database:
                self.database.execute("BEGIN IMMEDIATE")
                self.database.executemany("REPLACE INTO trials VALUES (?, ?, ?, ?, ?)", rows)

    def keep(self, region: str, winner: Winner) -> None:
        """Record the best schedule, in place of any earlier one."""
        fields = winner._asdict() | {"schedule": json.dumps(winner.schedule)}
        names = ", ".join(f":{name}" for name in ("region", "machine", *fields))
        self._run(f"REPLACE INTO winners VALUES ({names})", region=region, **fields)

    def _run(self, statement: str, **values: Any) -> list[Any]:
        """Run a statement whose named parameters are `machine` and `values`."""
        with sqlite_errors_explained():
            self._write_new_trials()
            return self.database.execute(statement, {"machine": self.machine, **values}).fetchall()
