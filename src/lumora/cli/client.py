"""The HTTP client with which commands reach the `/api` routes of a running server."""

from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Option

from lumora.errors import LumoraError

_URL_OPTION = Option("--url", metavar="URL", envvar="LUMORA_URL", help="The server's address.")
_KEY_OPTION = Option(
    "--api-key",
    "--admin-key",
    metavar="KEY",
    envvar=["LUMORA_ADMIN_KEY", "LUMORA_API_KEY"],
    help="The key, if the server needs one.",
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
