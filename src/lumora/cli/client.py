"""`lumora deploy`, `deployments` and `usage`: clients of the `/api` routes of a running server."""

from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Argument, Context, Option, Typer

from lumora.cli import options
from lumora.cli.output import note, write, write_json, write_table
from lumora.errors import LumoraError
from lumora.serve.limits import check_deployment_name

_URL_OPTION = Option("--url", metavar="URL", envvar="LUMORA_URL", help="The server's address.")
_KEY_OPTION = Option(
    "--api-key",
    "--admin-key",
    metavar="KEY",
    envvar=["LUMORA_ADMIN_KEY", "LUMORA_API_KEY"],
    help="The key, if the server needs one.",
)
deployments_app = Typer(rich_markup_mode=None)
_Name = Annotated[str, Argument(metavar="NAME", help="The deployment's name.")]
_COLUMN_FORMATS = dict(
    requests=",", seconds=",.3f", input_tokens=",", output_tokens=",", cost=",.6f"
)


@dataclass
class ServerClient:
    """Its fields are options of each command that takes it."""

    url: Annotated[str, _URL_OPTION] = "http://127.0.0.1:8000"
    key: Annotated[str | None, _KEY_OPTION] = None

    def request(self, method: str, path: str, **arguments: Any) -> Any:
        """Send one request, and return its JSON response. Any failure is a `LumoraError`."""
        import httpx2

        from lumora.serve.keys import check_key

        url = (self.url if "://" in self.url else f"http://{self.url}").strip().rstrip("/")
        headers = {} if self.key is None else {"Authorization": f"Bearer {check_key(self.key)}"}
        timeout = httpx2.Timeout(None, connect=10)  # An upload waits for its model to compile.
        try:
            # A proxy from the environment could not reach this machine's loopback address.
            is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
            with httpx2.Client(trust_env=not is_local, timeout=timeout) as http:
                response = http.request(method, f"{url}/api/{path}", headers=headers, **arguments)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.UnsupportedProtocol) as error:
            remedy = "start one with `lumora serve`, or give --url"
            raise LumoraError(f"no server answers at {url} ({error}): {remedy}") from error
        except httpx2.TransportError as error:
            remedy = "once it is back, check `lumora deployments` and try again"
            raise LumoraError(f"the connection to {url} was lost: {remedy}") from error
        except (httpx2.InvalidURL, ValueError) as error:
            raise LumoraError(f"{url!r} is not a valid --url: {error}") from error
        try:
            if response.is_success:
                return None if response.status_code == 204 else response.json()
            problem = str(response.json()["error"])
        except (ValueError, LookupError, TypeError):
            problem = f"{url} answered {response.status_code}, but not as Lumora does: check --url"
        raise LumoraError(f"{problem} (use --api-key)" if response.status_code == 401 else problem)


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


@deployments_app.callback(invoke_without_command=True)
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
        number = kept["version"]
        uploaded = f"{datetime.fromtimestamp(kept['created']):%Y-%m-%d %H:%M}"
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
    from lumora.serve.database import DATABASE_FILE, connect
    from lumora.serve.usage import totals

    if not (folder / DATABASE_FILE).exists():
        remedy = "give the folder of `lumora serve --data`"
        raise LumoraError(f"{folder} has no {DATABASE_FILE}: {remedy}")
    with closing(connect(folder)) as database:
        return totals(database, since)


for _command in (versions, rollback, activate, delete):
    deployments_app.command()(options.expand_groups(_command))
