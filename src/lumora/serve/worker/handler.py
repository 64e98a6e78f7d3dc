"""A request as a worker sees it, and the interface of the objects that serve requests."""

import time
from collections.abc import Callable
from typing import Any, Protocol

from lumora.errors import LumoraError
from lumora.serve.errors import ApiError
from lumora.serve.protocol import WorkerMessage

JSON_HEADERS = {"content-type": "application/json"}


class WorkerRequest:
    def __init__(self, message: WorkerMessage, send: Callable[[WorkerMessage], None]) -> None:
        self.fields, self.body, self._send = message.fields, message.payload, send
        # The time that it waited in the server counts towards the time to the first token.
        self.arrival_time = time.monotonic() - self.fields.get("waited", 0)
        self.is_cancelled = False

    def send(self, payload: bytes = b"", **fields: Any) -> None:
        """Send a chunk of the response. An empty one is a heartbeat."""
        self._send(WorkerMessage(fields, payload))

    def finish(self, payload: bytes = b"", **fields: Any) -> None:
        self.send(payload, last=True, **fields)

    def fail(self, error: LumoraError, **fields: Any) -> None:
        self._send(WorkerMessage.failure(ApiError.wrap(error), **fields))

    def abort(self, **fields: Any) -> None:
        """End a cancelled request. If its client is still there, the deadline was the cause."""
        self.fail(ApiError(429, "the request was still queued at its deadline"), **fields)


class RequestHandler(Protocol):
    """Queues the requests for the routes in its `metadata`, and runs them in batches."""

    metadata: dict[str, Any]

    def submit(self, request: WorkerRequest) -> None:
        """Validate and queue a request. It must get a final message, even if it is cancelled."""

    def max_wait(self) -> float | None:
        """Seconds to wait for more requests before the next `step`. None if there is no work."""

    def step(self) -> None:
        """Run one batch."""
