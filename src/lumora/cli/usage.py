"""`lumora usage`: reports what each API key has used of each deployment."""

from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lumora.cli import options
from lumora.cli.client import ServerClient
from lumora.cli.output import write_json, write_table
from lumora.errors import LumoraError

_COLUMN_FORMATS = dict(
    requests=",", seconds=",.3f", input_tokens=",", output_tokens=",", cost=",.6f"
)


def usage(
    server: ServerClient,
    since: Annotated[
        str | None, Option(metavar="DATE", help="A local time: 2026-01-31 or 2026-01-31T09:00.")
    ] = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Read a server's data folder instead of asking it.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show requests, seconds of execution, tokens and cost, by key and deployment."""
    try:
        start = 0 if since is None else max(0, datetime.fromisoformat(since).timestamp())
    except (ValueError, OverflowError):
        raise LumoraError(f"--since must be a date such as 2026-01-31, not {since!r}") from None
    if data:
        rows = _read_database(data.expanduser(), start)
    else:
        rows = server.request("GET", "usage", params={"since": start})["usage"]
    if as_json:
        return write_json({"usage": rows})
    total = {column: sum(row[column] for row in rows) for column in _COLUMN_FORMATS}
    table = [["key", "deployment", *(column.replace("_", " ") for column in _COLUMN_FORMATS)]]
    for row in [*rows, {"key": "total", "deployment": "", **total}]:
        numbers = [format(row[column], spec) for column, spec in _COLUMN_FORMATS.items()]
        table.append([row["key"], row["deployment"], *numbers])
    write_table(table, "<<>>>>>")


def _read_database(folder: Path, since: float) -> list[dict[str, Any]]:
    from lumora.serve.database import connect
    from lumora.serve.usage import totals

    if not (folder / "service.db").exists():
        raise LumoraError(f"{folder} has no service.db: give the folder of `lumora serve --data`")
    with closing(connect(folder)) as database:
        return totals(database, since)
