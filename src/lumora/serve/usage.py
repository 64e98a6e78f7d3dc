"""The meter: what each key has used of each deployment, minute by minute."""

import sqlite3
import time
from typing import Any, NamedTuple

from lumora.errors import LumoraError

MOST_ROWS = 100_000
_SUMS = ("requests", "seconds", "cost", "input_tokens", "output_tokens")
_ADD = f"""
    INSERT INTO usage VALUES (?, ?, ?, 1, ?, ?, ?, ?) ON CONFLICT (minute, key, deployment)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _SUMS)}
"""
_TOTALS = f"""
    SELECT coalesce(minute / :step * :step, :since) AS time, key, deployment,
        {", ".join(f"sum({name})" for name in _SUMS)}
    FROM usage WHERE minute >= :since AND key = coalesce(:key, key)
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 LIMIT {MOST_ROWS + 1}
"""


class Used(NamedTuple):
    """One request's share of the time for which the graph ran."""

    seconds: float
    input_tokens: int = 0
    output_tokens: int = 0


def record(
    database: sqlite3.Connection, key: str, deployment: str, used: Used, price: float
) -> None:
    """The cost is stored, so that a new price leaves the past as it was."""
    row = int(time.time()) // 60 * 60, key, deployment, used.seconds, used.seconds * price
    database.execute(_ADD, (*row, used.input_tokens, used.output_tokens))


def totals(
    database: sqlite3.Connection, since: float = 0, step: int | None = None, key: str | None = None
) -> list[dict[str, Any]]:
    """Sums for each key and deployment: in all, or for each `step` of seconds."""
    if step is not None and step % 60:
        raise LumoraError(f"usage is kept by the minute: step must be a multiple of 60, not {step}")
    wanted = {"since": int(since) // 60 * 60, "step": step, "key": key}
    if len(rows := database.execute(_TOTALS, wanted).fetchall()) > MOST_ROWS:
        raise LumoraError(f"that is over {MOST_ROWS:,} rows: give a longer step or a later since")
    return [dict(zip(("time", "key", "deployment", *_SUMS), row, strict=True)) for row in rows]
