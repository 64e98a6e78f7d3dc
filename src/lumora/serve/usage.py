"""Metering: records and sums what each API key has used of each deployment, by the minute."""

import sqlite3
import time
from typing import Any

from lumora.errors import LumoraError

_MAX_ROWS = 100_000  # In one report, which is built in memory.
_COUNTERS = ("requests", "seconds", "cost", "input_tokens", "output_tokens")
_RECORD_QUERY = f"""
    INSERT INTO usage VALUES (?, ?, ?, 1, ?, ?, ?, ?) ON CONFLICT (minute, key, deployment)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTERS)}
"""
_TOTALS_QUERY = f"""
    SELECT coalesce(minute / :step * :step, :since) AS time, key, deployment,
        {", ".join(f"sum({name})" for name in _COUNTERS)}
    FROM usage WHERE minute >= :since AND key = coalesce(:key, key)
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3 LIMIT {_MAX_ROWS + 1}
"""


def record(database: sqlite3.Connection, key: str, name: str, price: float, **usage: float) -> None:
    """Add one request. Its cost is stored, so that a later change of price does not affect it."""
    minute, seconds = int(time.time()) // 60 * 60, usage["seconds"]
    tokens = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    database.execute(_RECORD_QUERY, (minute, key, name, seconds, seconds * price, *tokens))


def totals(
    database: sqlite3.Connection, since: float = 0, step: int | None = None, key: str | None = None
) -> list[dict[str, Any]]:
    """Sums for each key and deployment: overall, or for each interval of `step` seconds."""
    if step is not None and step % 60:
        raise LumoraError(f"usage is kept by the minute: step must be a multiple of 60, not {step}")
    parameters = {"since": int(since) // 60 * 60, "step": step, "key": key}
    rows = database.execute(_TOTALS_QUERY, parameters).fetchall()
    if len(rows) > _MAX_ROWS:
        raise LumoraError(f"the report has over {_MAX_ROWS:,} rows: raise step or since")
    return [dict(zip(("time", "key", "deployment", *_COUNTERS), row, strict=True)) for row in rows]
