"""Middleware that authenticates every request, and turns expected errors into responses."""

import ipaddress
import sqlite3
from contextlib import suppress
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from lumora.errors import LumoraError
from lumora.serve.errors import ApiError, log
from lumora.serve.keys import ANONYMOUS, Caller
from lumora.serve.service import Service

_PUBLIC_PATHS = ("/", "/health", "/v2/health/live", "/v2/health/ready")
# Any other exception is a bug, and gives a 500 with a traceback in the log.
EXPECTED_ERRORS = (LumoraError, ClientDisconnect, OSError, sqlite3.OperationalError)


@lru_cache
def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def as_api_error(error: Exception) -> ApiError:
    """Choose the HTTP status for one of `EXPECTED_ERRORS`."""
    if isinstance(error, LumoraError):
        return ApiError.wrap(error)
    if isinstance(error, ClientDisconnect):
        return ApiError(499, "the client disconnected")  # This status is nginx's convention.
    message = f"the server cannot use its data folder: {getattr(error, 'strerror', error)}"
    log.error(message)
    return ApiError(507, message)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    error = as_api_error(error)
    return JSONResponse(error.body(request.scope["path"]), error.status, error.headers)


async def require_admin(request: Request) -> None:
    """Only a key that may deploy can change deployments, or see what other keys have used."""
    if not request.scope["caller"].may_deploy:
        remedy = "use the server's --admin-key, or a key from `lumora keys add NAME --deploy`"
        raise ApiError(403, f"this key may only call models: {remedy}")


class AuthMiddleware:
    """Sets `scope["caller"]` for every request except those for public paths."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._keys, self._origins = app, service.keys, service.settings.origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] not in _PUBLIC_PATHS and not scope["path"].startswith("/page/"):
                scope["caller"] = self._authenticate(Headers(scope=scope))
            await self._app(scope, receive, send)
        except EXPECTED_ERRORS as error:
            response = await error_response(Request(scope), error)
            await response(scope, receive, send)

    def _authenticate(self, headers: Headers) -> Caller:
        if not self._keys.are_required():
            self._require_local_origin(headers)
            return ANONYMOUS
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise ApiError(401, "this server needs a key: send `Authorization: Bearer KEY`")
        if (caller := self._keys.look_up(key.strip())) is None:
            raise ApiError(401, "this server does not know that key", code="invalid_api_key")
        return caller

    def _require_local_origin(self, headers: Headers) -> None:
        """Protect a server that has no keys from other sites' pages in the user's browser."""
        host, origin = headers.get("host", ""), headers.get("origin")
        hostname = ""
        with suppress(ValueError):
            hostname = urlsplit(f"//{host}").hostname or ""
        # DNS rebinding can make another site's name resolve to this machine.
        if not is_loopback(hostname):
            remedy = "use localhost, or start the server with --api-key"
            raise ApiError(403, f"with no key, the host {host[:80]!r} is refused: {remedy}")
        is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        is_cross_origin = origin not in (None, f"http://{host}")
        if (is_cross_site or is_cross_origin) and origin not in self._origins:
            raise ApiError(403, "a request from another site's page needs --allow-origin")
