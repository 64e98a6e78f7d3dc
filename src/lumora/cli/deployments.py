"""`lumora deploy` and `lumora deployments`: upload and manage a running server's models."""

from datetime import datetime
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option, Typer

from lumora.cli import options
from lumora.cli.client import ServerClient
from lumora.cli.output import note, write, write_json, write_table
from lumora.errors import LumoraError
from lumora.serve.limits import check_deployment_name

app = Typer(rich_markup_mode=None)
_Name = Annotated[str, Argument(metavar="NAME", help="The deployment's name.")]


def deploy(
    file: Annotated[Path, Argument(metavar="FILE", help="A file from `lumora export`.")],
    server: ServerClient,
    name: Annotated[str | None, Option(help="A new or existing name. Default: FILE's.")] = None,
) -> None:
    """Upload a .lumora file to a server, and print its URL."""
    path, file = _path(file.stem if name is None else name), file.expanduser()
    if not file.is_file():
        problem = "is a folder, which cannot be deployed" if file.is_dir() else "does not exist"
        raise LumoraError(f"{file} {problem}: give a .lumora file, from `lumora export`")
    # Asking first avoids an upload that the server would reject.
    service = server.request("GET", "service")
    size, limit = file.stat().st_size, service["most_upload_bytes"]
    if size > limit:
        remedy = "give `lumora serve` a larger --max-upload"
        raise LumoraError(f"{file} has {size:,} bytes, and the server takes {limit:,}: {remedy}")
    with file.open("rb") as content:
        # With a key that may not deploy, an empty body is enough to get the server's error.
        body = content if service["right"] == "deploy" else b""
        deployed = server.request("PUT", path, content=body)
    note(f"[{deployed['name']} is at version {deployed['version']}]")
    write(deployed["url"] + "\n")


@app.callback(invoke_without_command=True)
@options.expand_groups
def show(invocation: Context, server: ServerClient, as_json: options.Json = False) -> None:
    """List a server's deployments, change which version of one is live, or delete one."""
    if invocation.invoked_subcommand:  # Options that came before the subcommand apply to it.
        invocation.default_map = {invocation.invoked_subcommand: vars(server)}
        return
    listing = server.request("GET", "deployments")
    if as_json:
        return write_json(listing)
    columns = ("name", "version", "state", "tuning", "url")
    rows = [[str(deployment[key]) for key in columns] for deployment in listing["deployments"]]
    write_table([columns, *rows], "<><<<")


def versions(name: _Name, server: ServerClient) -> None:
    """List a deployment's kept versions."""
    deployment = server.request("GET", _path(name))
    roles = {deployment.get("previous_version"): "previous", deployment["version"]: "live"}
    rows = [["version", "uploaded", "bytes", "role"]]
    for kept in deployment["versions"]:
        number, uploaded = (
            kept["version"],
            f"{datetime.fromtimestamp(kept['created']):%Y-%m-%d %H:%M}",
        )
        rows.append([str(number), uploaded, f"{kept['bytes']:,}", roles.get(number, "")])
    write_table(rows, "><><")


def rollback(name: _Name, server: ServerClient) -> None:
    """Return to the version that was live before this one."""
    deployment = server.request("POST", f"{_path(name)}/rollback")
    write(f"{name} is at version {deployment['version']}\n")


def activate(
    name: _Name,
    version: Annotated[int, Argument(metavar="VERSION", help="A kept version's number.")],
    server: ServerClient,
) -> None:
    """Make any kept version live."""
    deployment = server.request("POST", f"{_path(name)}/versions/{version}/activate")
    write(f"{name} is at version {deployment['version']}\n")


def delete(name: _Name, server: ServerClient) -> None:
    """Remove a deployment with all of its versions. Its usage stays on record."""
    server.request("DELETE", _path(name))
    write(f"Deleted {name}\n")


def _path(name: str) -> str:
    return f"deployments/{check_deployment_name(name)}"


for _command in (versions, rollback, activate, delete):
    app.command()(options.expand_groups(_command))
