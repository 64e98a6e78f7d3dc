"""The messages between the server and a worker, and the server's handle on a worker.

A request is one message, and its reply is one or more. A message has JSON fields and a payload.
The payload is an HTTP body, or a chunk of one, which the server passes on unchanged. The final
message of a reply has the field `last`, and may have `usage` and `error`. A message with the field
`busy` only shows that the worker is alive, and does not extend the request's deadline.
"""

import asyncio
import itertools
import json
import struct
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, NamedTuple

from lumora.serve.errors import ApiError
from lumora.serve.limits import MAX_LOAD_SECONDS

FRAME_HEADER = struct.Struct("<QIQ")  # The request id, and the lengths of the fields and payload.


class WorkerMessage(NamedTuple):
    fields: dict[str, Any]
    payload: bytes = b""

    @classmethod
    def failure(cls, error: ApiError, **fields: Any) -> "WorkerMessage":
        """The final message of a request that failed."""
        arguments = dict(status=error.status, message=str(error), param=error.param)
        return cls({"last": True, "error": arguments | {"code": error.code}, **fields})

    @property
    def is_last(self) -> bool:
        return bool(self.fields.get("last"))

    def to_frame(self, request_id: int) -> bytes:
        text = json.dumps(self.fields).encode()
        header = FRAME_HEADER.pack(request_id, len(text), len(self.payload))
        return b"".join((header, text, self.payload))

    def raise_for_error(self) -> "WorkerMessage":
        if "error" in self.fields:
            raise ApiError(**self.fields["error"])
        return self


class WorkerSpec(NamedTuple):
    """What a worker should load. It is the worker's first message."""

    name: str
    source: str  # A `.lumora` file, or the folder, GGUF file or Hub name of a library model.
    device: str
    threads: int | None
    max_batch: int
    model_options: dict[str, Any]  # More arguments for loading a language model.
    version: int = 1
    cache: str | None = None  # The compile cache's folder, or None for the user's own.
    search: float | None = 0
    precompile: bool = False  # Compile every program now, and not when it is first needed.
    memory: int = 0  # The bytes that the model is expected to need.
    speculate: bool | None = None  # These two are as for `Model.generate`.
    draft: str | None = None

    @property
    def is_exported(self) -> bool:
        return Path(self.source).suffix.lower() == ".lumora"


class PendingRequest(NamedTuple):
    """A request that has been sent to a worker.

    `receive` gives the next message of the reply. If the worker dies, that is a failure.
    `cancel` asks for the final message to come early. It still reports the usage.
    """

    receive: Callable[[], Awaitable[WorkerMessage]]
    cancel: Callable[[], None]


class Worker(ABC):
    """Matches replies to requests. A subclass provides the transport: a socket, or Ray."""

    is_local = True  # Only a local worker counts against the memory budget.

    def __init__(self) -> None:
        self.is_alive, self._stop_reason = True, ""
        self.replicas, self.reserved_bytes = 1, 0
        self.last_message_time = time.monotonic()
        self._request_ids = itertools.count()
        self._replies: dict[int, asyncio.Queue[WorkerMessage]] = {}

    async def load(self, spec: WorkerSpec) -> dict[str, Any]:
        """Start the worker, wait for it to compile the model, and return the model's metadata."""
        try:
            async with asyncio.timeout(MAX_LOAD_SECONDS):
                reply = await self._start(spec)
        except TimeoutError:
            raise ApiError(504, f"compiling took over {MAX_LOAD_SECONDS:.0f} s") from None
        return reply.raise_for_error().fields["metadata"]

    def submit(self, message: WorkerMessage) -> PendingRequest:
        request_id = next(self._request_ids)
        replies = self._replies[request_id] = asyncio.Queue()

        def cancel() -> None:
            if request_id in self._replies:
                self._cancel(request_id)

        if self.is_alive:
            self._send(request_id, message)
        else:
            self._fail_pending()
        return PendingRequest(replies.get, cancel)

    def stop(self, reason: str) -> None:
        """End the worker at once. Its pending requests fail with "the worker `reason`"."""
        if self.is_alive:
            self.is_alive, self._stop_reason = False, reason
            self._terminate()
            self._fail_pending()

    def memory_bytes(self) -> int:
        """What the worker counts for against this machine's memory budget."""
        return 0

    def _deliver(self, request_id: int, message: WorkerMessage) -> None:
        self.last_message_time = time.monotonic()
        if request_id in self._replies:
            self._replies[request_id].put_nowait(message)
            if message.is_last:
                del self._replies[request_id]

    def _fail_pending(self) -> None:
        for replies in self._replies.values():
            replies.put_nowait(worker_lost(self._stop_reason))
        self._replies.clear()

    @abstractmethod
    async def _start(self, spec: WorkerSpec) -> WorkerMessage: ...

    @abstractmethod
    def _send(self, request_id: int, message: WorkerMessage) -> None: ...

    @abstractmethod
    def _cancel(self, request_id: int) -> None: ...

    @abstractmethod
    def _terminate(self) -> None: ...


def worker_lost(reason: str) -> WorkerMessage:
    return WorkerMessage.failure(ApiError(503, f"the worker {reason}: send the request again"))
