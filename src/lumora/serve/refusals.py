"""An error with the HTTP status that it is answered with."""

import math

from lumora.errors import LumoraError


class RefusalError(LumoraError):
    """`param` and `code` are the fields of those names in OpenAI's errors."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        retry: float = 1,
        param: str | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
        if status in (429, 503):
            self.headers["Retry-After"] = str(max(1, math.ceil(retry)))

    @classmethod
    def of(cls, error: LumoraError) -> "RefusalError":
        return error if isinstance(error, cls) else cls(400, str(error))

    def body(self, path: str) -> dict[str, object]:
        """In the shape of the protocol that the path belongs to."""
        message = str(self)[:1000].encode(errors="replace").decode()
        if not path.startswith("/v1/"):
            return {"error": message}
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}
