"""`lumora usage`: what each key has used of each deployment."""

from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from lumora.cli import options
from lumora.cli.output import write_json, write_table
from lumora.cli.service_options import DEFAULT_URL, Key, Url, ask
from lumora.errors import LumoraError

_FORMATS = {
    "requests": ",",
    "seconds": ",.3f",
    "input_tokens": ",",
    "output_tokens": ",",
    "cost": ",.6f",
}


def usage(
    since: Annotated[
        str | None, Option(metavar="DATE", help="As 2026-01-31 or 2026-01-31T09:00, in local time.")
    ] = None,
    url: Url = DEFAULT_URL,
    key: Key = None,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="Read a server's folder, in place of asking it.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show requests, seconds of execution, tokens and cost, by key and deployment."""
    try:
        start = 0 if since is None else max(0, datetime.fromisoformat(since).timestamp())
    except (ValueError, OverflowError):
        raise LumoraError(f"--since must be a date such as 2026-01-31, not {since!r}") from None
    if data:
        rows = _stored(data.expanduser(), start)
    else:
        rows = ask("GET", url, "usage", key, params={"since": start})["usage"]
    if as_json:
        return write_json({"usage": rows})
    total = {"key": "total", "deployment": ""} | {n: sum(x[n] for x in rows) for n in _FORMATS}
    table = [
        [x["key"], x["deployment"], *(format(x[n], how) for n, how in _FORMATS.items())]
        for x in [*rows, total]
    ]
    write_table(
        [["key", "deployment", *(n.replace("_", " ") for n in _FORMATS)], *table], "<<>>>>>"
    )


def _stored(folder: Path, since: float) -> list[dict[str, Any]]:
    from lumora.serve.database import connect
    from lumora.serve.usage import totals

    if not (folder / "service.db").exists():
        raise LumoraError(f"{folder} has no service.db: give the folder of `lumora serve --data`")
    with closing(connect(folder)) as database:
        return totals(database, since)
