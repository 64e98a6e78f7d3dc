"""What the commands of the service share: their options, and their way to a running server."""

import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from typer import Option

from lumora.errors import LumoraError

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, Option("--url", metavar="URL", envvar="LUMORA_URL", help="The server.")]
Key = Annotated[
    str | None,
    Option(
        "--api-key",
        "--admin-key",
        metavar="KEY",
        envvar=["LUMORA_ADMIN_KEY", "LUMORA_API_KEY"],
        help="The key, if the server needs one.",
    ),
]
Data = Annotated[
    Path | None,
    Option(metavar="DIR", envvar="LUMORA_DATA", help="The folder of deployments, keys and usage."),
]


def size(flag: str, text: str) -> int:
    if not (found := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.strip().lower())):
        raise LumoraError(f"{flag} must be a size such as 512MiB or 8GB, not {text!r}")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def ask(method: str, url: str, path: str, key: str | None, **more: Any) -> Any:
    """One request to a server's `/api`. Whatever goes wrong is one line."""
    import httpx2

    from lumora.serve.keys import check_key

    url = (url if "://" in url else f"http://{url}").strip().rstrip("/")
    headers = {} if key is None else {"Authorization": f"Bearer {check_key(key)}"}
    try:
        # A proxy of the environment's could not reach this machine's loopback.
        is_local = urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")
        with httpx2.Client(
            trust_env=not is_local, timeout=httpx2.Timeout(None, connect=10)
        ) as http:
            response = http.request(method, f"{url}/api/{path}", headers=headers, **more)
    except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.UnsupportedProtocol) as error:
        remedy = "start one with `lumora serve`, or give --url"
        raise LumoraError(f"no server answers at {url} ({error}): {remedy}") from error
    except httpx2.TransportError as error:
        remedy = "once it is back, see `lumora deployments` and try again"
        raise LumoraError(f"the server at {url} went away before it answered: {remedy}") from error
    except (httpx2.InvalidURL, ValueError) as error:
        raise LumoraError(f"{url!r} is not a valid --url: {error}") from error
    try:
        answer = response.json() if response.status_code != 204 else None
        problem = None if response.is_success else str(answer["error"])  # type: ignore[index]
    except (ValueError, LookupError, TypeError):
        problem = f"{url} answered {response.status_code}, and not as Lumora does: check --url"
    if problem:
        raise LumoraError(problem + " (here, with --api-key)" * (response.status_code == 401))
    return answer
