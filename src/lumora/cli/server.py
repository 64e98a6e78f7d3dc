"""`lumora serve` starts the server, and `lumora keys` manages the API keys in its data folder.

The server's options are the fields of `ServerSettings`. A change of keys applies at once.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from lumora.cli import options
from lumora.cli.output import note, write, write_json, write_table
from lumora.errors import LumoraError
from lumora.serve.settings import DataFolder, ServerSettings

# Each of these names is both the module's and, to pip, the package's.
_REQUIRED_PACKAGES = ["fastapi", "llguidance", "prometheus_client", "python_multipart"]
_REQUIRED_PACKAGES += ["uvicorn", "uvloop"]
keys_app = typer.Typer(rich_markup_mode=None)
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The name in usage reports.")]


def serve(settings: ServerSettings) -> None:
    """Serve models over HTTP, with a web page to manage them."""
    if missing := [name for name in _REQUIRED_PACKAGES if not find_spec(name)]:
        raise LumoraError(f"the server needs more packages: pip install {' '.join(missing)}")
    if settings.ray and not find_spec("ray"):
        raise LumoraError("--ray needs more packages: pip install 'ray[serve]'")
    from lumora.serve import server

    server.serve(settings)


@contextmanager
def _open_keys(data: Path | None) -> Iterator[Any]:
    from lumora.serve.database import connect, data_folder
    from lumora.serve.keys import KeyStore

    with closing(connect(data_folder(data))) as database:
        yield KeyStore(database)


@keys_app.callback(invoke_without_command=True)
def show(invocation: typer.Context, data: DataFolder = None, as_json: options.Json = False) -> None:
    """List the server's API keys, or add or revoke one."""
    if invocation.invoked_subcommand:  # An option that came before the subcommand applies to it.
        invocation.default_map = {invocation.invoked_subcommand: {"data": data}}
        return
    with _open_keys(data) as keys:
        listed = keys.rows()
    if as_json:
        return write_json({"keys": listed})
    rows = [[key["name"], "revoked" if key["revoked"] else key["right"]] for key in listed]
    write_table([["name", "right"], *rows], "<<")


@keys_app.command()
def add(
    name: _Name,
    deploy: Annotated[bool, typer.Option("--deploy", help="The key may also deploy.")] = False,
    data: DataFolder = None,
) -> None:
    """Create a key, and print it. From then on, the server needs a key."""
    with _open_keys(data) as keys:
        write(keys.add(name, deploy) + "\n")
    note("[only its hash is stored, so it cannot be shown again]")


@keys_app.command()
def revoke(name: _Name, data: DataFolder = None) -> None:
    """Revoke a key. Its usage stays on record."""
    with _open_keys(data) as keys:
        keys.revoke(name)
    write(f"Revoked {name}\n")
