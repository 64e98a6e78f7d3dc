"""The server's log, and the error that it and its workers turn into an HTTP error response."""

import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike

from lumora.errors import LumoraError

log = logging.getLogger("lumora.serve")
_MAX_MESSAGE_CHARACTERS = 1000  # A message may quote the request, which can be of any length.
_OPENAI_PATHS = ("/v1/", "/classify", "/rerank", "/v2/rerank")
_PYDANTIC_REWORDINGS = {
    r"^(Value error|Assertion failed), ": "",
    r"^Input should ": "must ",
    r"(?<=^must be a )valid dictionary( or instance of \w+)?$": "JSON object",
    r", unable to (parse string as an? \w+|interpret input)$": "",
}


class ApiError(LumoraError):
    """An error with an HTTP status. `param` and `code` are as in OpenAI's error objects."""

    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        code: str | None = None,
        retry_after: float = 1,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if status in (429, 503):
            self.headers["Retry-After"] = str(max(1, math.ceil(retry_after)))

    @classmethod
    def wrap(cls, error: LumoraError) -> "ApiError":
        """Treat an error that has no status as a bad request."""
        return error if isinstance(error, cls) else cls(400, str(error))

    def body(self, path: str) -> dict[str, object]:
        """The response body: OpenAI's error object on the routes of its API, or else a message."""
        message = str(self)[:_MAX_MESSAGE_CHARACTERS].encode(errors="replace").decode()
        if not path.startswith(_OPENAI_PATHS):
            return {"error": message}
        client_error = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else client_error
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}


def without_pydantic_wording(message: str) -> str:
    """Reword a validation error for the user. FastAPI and Typer also validate with pydantic."""
    for pattern, replacement in _PYDANTIC_REWORDINGS.items():
        message = re.sub(pattern, replacement, message)
    return message


def check_finite(values: ArrayLike, what: str) -> None:
    """JSON has no NaN or infinity, and the fault is the model's, so it is a server error."""
    if not np.isfinite(values).all():
        raise ApiError(500, f"the model gave {what} that are not finite: check its weight files")


@contextmanager
def errors_attributed_to(param: str, prefix: str = "") -> Iterator[None]:
    """Turn the model library's error into a 400 that names the request's field."""
    try:
        yield
    except LumoraError as error:
        raise ApiError(400, f"{prefix}{error}", param=param) from error


def without_paths(message: str) -> str:
    """`message`, with only the last part of each absolute path."""
    return re.sub(r"(?<![\w:/.])/(?:[^/'\":,]+/)+", "", message)
