"""`lumora keys`: the keys of a server on this machine. A running one follows at once."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from lumora.cli import options
from lumora.cli.output import note, write, write_json, write_table
from lumora.cli.service_options import Data

app = typer.Typer(rich_markup_mode=None)
_Name = Annotated[str, typer.Argument(metavar="NAME", help="What its usage is listed under.")]


@contextmanager
def _keys(data: Path | None) -> Iterator[Any]:
    from lumora.serve.database import connect, data_folder
    from lumora.serve.keys import Keys

    with closing(connect(data_folder(data))) as database:
        yield Keys(database)


@app.callback(invoke_without_command=True)
def show(invocation: typer.Context, data: Data = None, as_json: options.Json = False) -> None:
    """List the service's keys, or add or revoke one."""
    if invocation.invoked_subcommand:
        invocation.default_map = {invocation.invoked_subcommand: {"data": data}}
        return
    with _keys(data) as keys:
        listed = keys.listed()
    if as_json:
        return write_json({"keys": listed})
    rows = [[x["name"], "revoked" if x["revoked"] else x["right"]] for x in listed]
    write_table([["name", "right"], *rows], "<<")


@app.command()
def add(
    name: _Name,
    deploy: Annotated[bool, typer.Option("--deploy", help="Let it deploy as well.")] = False,
    data: Data = None,
) -> None:
    """Make a key, and print it. From then on, the server needs a key."""
    with _keys(data) as keys:
        write(keys.add(name, deploy) + "\n")
    note("[only its hash is stored, so it cannot be shown again]")


@app.command()
def revoke(name: _Name, data: Data = None) -> None:
    """End a key. Its usage stays on record."""
    with _keys(data) as keys:
        keys.revoke(name)
    write(f"Revoked {name}\n")
