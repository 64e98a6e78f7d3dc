"""Moving tuning records between machines, in a JSON file or inside a `.lumora` file."""

import json
import os
from collections.abc import Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.records.database import connect, note_import
from lumora.records.validation import COLUMNS, record_problem
from lumora.storage.atomic import atomic_write
from lumora.storage.records_file import sqlite_errors_explained

_FORMAT, _VERSION = "lumora-records", 1
MAX_FILE_BYTES = 64 << 20  # A file is parsed whole, in memory.
_JSON_COLUMNS = {"schedule", "features"}


class RecordCounts(NamedTuple):
    winners: int
    trials: int


def export(path: str | os.PathLike[str]) -> RecordCounts:
    """Write all of the cache's records to a JSON file. They hold no weights and no source."""
    tables = {table: select(table) for table in COLUMNS}
    header = {"format": _FORMAT, "version": _VERSION}
    # Trials only train the cost model, so the oldest are dropped to keep the file importable.
    while len(text := json.dumps(header | tables)) > MAX_FILE_BYTES:
        if not tables["trials"]:
            raise LumoraError("there are too many records for one file: tune in an empty cache")
        del tables["trials"][: len(tables["trials"]) // 4 + 1]
    with atomic_write(Path(path).absolute()) as new:
        new.write_text(text, encoding="utf-8")
    return RecordCounts(len(tables["winners"]), len(tables["trials"]))


def import_(path: str | os.PathLike[str]) -> RecordCounts:
    """Add a file's records to the cache, in place of its own for the same region and machine.

    Either all of them are taken or none. Functions compiled from now on use them.
    """
    tables = _read(Path(path))
    insert(tables, replace=True)
    note_import()
    return RecordCounts(len(tables["winners"]), len(tables["trials"]))


def select(table: str, regions: Collection[str] | None = None) -> list[dict[str, Any]]:
    """A table's valid records, from every machine: all of them, or those of some regions."""
    with closing(connect()) as database:
        rows = database.execute(f"SELECT * FROM {table} ORDER BY rowid")
        wanted = (row for row in rows if regions is None or row[0] in regions)
        records = [dict(zip(COLUMNS[table], row, strict=True)) for row in wanted]
    for record in records:
        record.update({name: json.loads(record[name]) for name in record.keys() & _JSON_COLUMNS})
    return [record for record in records if not record_problem(table, record)]


def insert(tables: Mapping[str, Any], *, replace: bool) -> None:
    """Add valid records to each table in one transaction. Only `replace` overwrites any."""
    verb = "REPLACE" if replace else "INSERT OR IGNORE"
    with sqlite_errors_explained(), closing(connect()) as database, database:
        database.execute("BEGIN IMMEDIATE")
        for table, records in tables.items():
            rows = ([_sql_value(record[name]) for name in COLUMNS[table]] for record in records)
            placeholders = ", ".join("?" * len(COLUMNS[table]))
            database.executemany(f"{verb} INTO {table} VALUES ({placeholders})", rows)


def _sql_value(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else value


def _read(path: Path) -> dict[str, list[Any]]:
    """The records in a file, by table, once all of them are checked."""

    def refusal(reason: str, remedy: str = "make one with `lumora tune --export`") -> LumoraError:
        return LumoraError(f"cannot import {path}: {reason}: {remedy}")

    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise refusal(str(error.strerror), "give the path of a records file") from error
    if len(data) > MAX_FILE_BYTES:
        raise refusal(f"a records file has at most {MAX_FILE_BYTES:,} bytes")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise refusal("it is not valid JSON") from error
    if not isinstance(content, dict) or content.get("format") != _FORMAT:
        raise refusal("it is not a records file")
    if content.get("version") != _VERSION:
        found = f"it has version {content.get('version')!r:.20}, and this Lumora reads {_VERSION}"
        raise refusal(found, "upgrade Lumora, or export it again")
    for table in COLUMNS:
        if not isinstance(content.get(table), list):
            raise refusal(f"{table} must be a list")
        for number, record in enumerate(content[table]):
            if problem := record_problem(table, record, f"{table}[{number}]"):
                raise refusal(problem)
    return {table: content[table] for table in COLUMNS}
