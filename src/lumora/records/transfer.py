"""Tuning records as a file: search on one machine, and use the results on others."""

import json
import os
from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from lumora.errors import LumoraError
from lumora.records.database import note_import
from lumora.records.store import connect
from lumora.storage import atomic_write
from lumora.storage.records_file import sqlite_errors_explained

FORMAT, VERSION = "lumora-records", 1
MOST_BYTES = 64 << 20
_MOST_ENTRIES = 256  # In one schedule, or one set of features.
_LONGEST_NAME = 200


class Counts(NamedTuple):
    winners: int
    trials: int


def _is_name(x: Any) -> bool:
    return isinstance(x, str) and 0 < len(x) <= _LONGEST_NAME and x.isprintable()


def _is_amount(x: Any) -> bool:
    return type(x) in (int, float) and 0 <= x <= 1e18


def _is_time(x: Any) -> bool:
    return _is_amount(x) and x >= 1e-12


def _is_table(x: Any, is_value: Callable[[Any], bool]) -> bool:
    if not isinstance(x, dict) or len(x) > _MOST_ENTRIES:
        return False
    return all(_is_name(name) and is_value(value) for name, value in x.items())


def _is_option(x: Any) -> bool:
    return x is None or x == "" or _is_name(x) or (isinstance(x, int) and abs(x) < 2**63)


def _are_features(x: Any) -> bool:
    # Every kernel is at least one wave, so no prediction from these is zero.
    return _is_table(x, _is_amount) and x.get("waves", 0) >= 1


class _Field(NamedTuple):
    meaning: str
    accepts: Callable[[Any], bool]


_NAME = _Field("a short string", _is_name)
_AMOUNT = _Field("a finite number, 0 or more", _is_amount)
_COMMON = {
    "region": _NAME,
    "machine": _NAME,
    "schedule": _Field("an object of integers and strings", lambda x: _is_table(x, _is_option)),
}
# The fields of each table, in the order of its columns.
_TABLES = {
    "winners": _COMMON
    | {"seconds": _Field("a positive number", _is_time)}
    | dict.fromkeys(["error", "as_written", "spent"], _AMOUNT),
    "trials": _COMMON
    | {
        "features": _Field("an object of counts, with its waves", _are_features),
        "seconds": _Field("a positive number or null", lambda x: x is None or _is_time(x)),
    },
}
_NESTED = ("schedule", "features")


def _select(table: str, regions: Collection[str] | None = None) -> list[dict[str, Any]]:
    fields = _TABLES[table]
    with closing(connect()) as database:
        rows = database.execute(f"SELECT * FROM {table} ORDER BY rowid")
        wanted = (row for row in rows if regions is None or row[0] in regions)
        records = [dict(zip(fields, row, strict=True)) for row in wanted]
    for record in records:
        record.update({name: json.loads(record[name]) for name in fields.keys() & _NESTED})
    return [record for record in records if not _fault(record, fields)]


def _insert(tables: Mapping[str, Any], verb: str) -> None:
    with sqlite_errors_explained(), closing(connect()) as database, database:
        database.execute("BEGIN IMMEDIATE")
        for table, fields in _TABLES.items():
            rows = ([_column(record[name]) for name in fields] for record in tables[table])
            marks = ", ".join("?" * len(fields))
            database.executemany(f"{verb} INTO {table} VALUES ({marks})", rows)


def winners_of(regions: Collection[str]) -> list[dict[str, Any]]:
    """What won for these regions, on any machine, as a `.lumora` file carries it."""
    return _select("winners", regions)


def winner_fault(record: Any) -> str:
    """What is wrong with one of a `.lumora` file's winners, or nothing."""
    return _fault(record, _TABLES["winners"])


def adopt(winners: list[Any]) -> None:
    """Take in those of a file's checked winners for which the cache has none of its own."""
    if winners:
        _insert({"winners": winners, "trials": []}, "INSERT OR IGNORE")


def export(path: str | os.PathLike[str]) -> Counts:
    """Write all of the cache's records to a JSON file. They hold no weights and no source."""
    tables = {table: _select(table) for table in _TABLES}
    # Trials only teach the cost model, so the oldest give way to keep the file importable.
    while len(text := json.dumps({"format": FORMAT, "version": VERSION, **tables})) > MOST_BYTES:
        if not tables["trials"]:
            raise LumoraError("there are too many records for one file: tune in an empty cache")
        del tables["trials"][: len(tables["trials"]) // 4 + 1]
    with atomic_write(Path(path).absolute()) as new:
        new.write_text(text, encoding="utf-8")
    return Counts(len(tables["winners"]), len(tables["trials"]))


def import_(path: str | os.PathLike[str]) -> Counts:
    """Add a file's records to the cache, in place of its own for the same region and machine.

    Either all of them are taken or none. Functions compiled from now on use them.
    """
    tables = _read(Path(path))
    _insert(tables, "REPLACE")
    note_import()
    return Counts(len(tables["winners"]), len(tables["trials"]))


def _column(value: Any) -> Any:
    return json.dumps(value, sort_keys=True) if isinstance(value, dict) else value


def _read(path: Path) -> dict[str, Any]:
    def refusal(reason: str, remedy: str = "make one with `lumora tune --export`") -> LumoraError:
        return LumoraError(f"cannot import {path}: {reason}: {remedy}")

    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise refusal(str(error.strerror), "give the path of a records file") from error
    if len(data) > MOST_BYTES:
        raise refusal(f"a records file has at most {MOST_BYTES:,} bytes")
    try:
        content = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise refusal("it is not valid JSON") from error
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise refusal("it is not a records file")
    if content.get("version") != VERSION:
        found = f"it has version {content.get('version')!r:.20}, and this Lumora reads {VERSION}"
        raise refusal(found, "upgrade Lumora, or export it again")
    for table, fields in _TABLES.items():
        if not isinstance(content.get(table), list):
            raise refusal(f"{table} must be a list")
        for number, record in enumerate(content[table]):
            if fault := _fault(record, fields):
                raise refusal(f"{table}[{number}]{fault}")
    return content


def _fault(record: Any, fields: Mapping[str, _Field]) -> str:
    if not isinstance(record, dict):
        return " must be an object"
    for name, (meaning, accepts) in fields.items():
        if name not in record or not accepts(record[name]):
            return f".{name} must be {meaning}"
    return ""
